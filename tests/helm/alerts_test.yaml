# Run by `promtool test rules`. Each alert is quiet while all is well, and fires when it is not.
rule_files: [../../deploy/helm/gpu-dra-driver/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'gpu_dra_gpu_healthy{node="n", gpu="g"}', values: 1x10 0x50}
      - {series: 'gpu_dra_plugin_info{node="n", instance="i"}', values: 1x60}
      - {series: 'gpu_dra_withdrawn_mig_instances{node="n", gpu="g"}', values: 0x10 1x50}
      - {series: 'gpu_dra_capacity_memory_bytes{node="m", gpu="g"}', values: 1x60}
      - {series: 'gpu_dra_gpu_healthy{node="m", gpu="g"}', values: 1x10 stale}
      - {series: gpu_dra_fragmentation_ratio, values: 0x10}
      - {series: gpu_dra_healing_paused, values: 0x10 1x50}
      - {series: 'gpu_dra_prepare_seconds_count{result="failed", instance="i"}', values: 0x10 1+1x50}
      - {series: 'gpu_dra_mps_restarts_total{instance="i"}', values: 0x10 1+1x50}
      - {series: 'gpu_dra_over_budget{namespace="a", pod="p"}', values: 0x10 1x50}
      - {series: 'gpu_dra_waiting_pods{reason="NoRoom"}', values: 3x60}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 10m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples:
          - {labels: '{alertname="GpuWithdrawn"}', value: 1}
          - {labels: '{alertname="GpuInstanceWithdrawn"}', value: 1}
          - {labels: '{alertname="GpuPluginDown"}', value: 1}
          - {labels: '{alertname="GpuHealingPaused"}', value: 1}
          - {labels: '{alertname="GpuControllerDown"}', value: 1}
          - {labels: '{alertname="GpuPrepareFailing"}', value: 1}
          - {labels: '{alertname="GpuMpsRestarting"}', value: 1}
          - {labels: '{alertname="GpuPodOverBudget"}', value: 1}
          - {labels: '{alertname="GpuPodsWaiting"}', value: 1}
    alert_rule_test:
      - alertname: GpuPodOverBudget
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, pod: p}
            exp_annotations: {summary: a/p uses more GPU memory than it was granted}
      - alertname: GpuMpsRestarting
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, node: "n", instance: i}
            exp_annotations: {summary: MPS daemons keep restarting on n}
  # The plugin's pod is replaced from the tenth minute to the twelfth, and the GPU is repaired in the twentieth.
  - interval: 1m
    input_series:
      - {series: 'gpu_dra_gpu_healthy{node="n", gpu="g", instance="old"}', values: 0x9 stale}
      - {series: 'gpu_dra_plugin_info{node="n", instance="old"}', values: 1x9 stale}
      - {series: 'gpu_dra_gpu_healthy{node="n", gpu="g", instance="new"}', values: _x12 0x7 1x10}
      - {series: 'gpu_dra_plugin_info{node="n", instance="new"}', values: _x12 1x18}
    promql_expr_test:
      - expr: count(count_over_time(ALERTS{alertname="GpuWithdrawn", alertstate="firing"}[15m]) >= 15)
        eval_time: 19m
        exp_samples: [{labels: '{}', value: 1}]
      - {expr: 'ALERTS{alertname="GpuWithdrawn"}', eval_time: 20m, exp_samples: []}
  - interval: 1m
    input_series:
      - {series: gpu_dra_fragmentation_ratio, values: 0x600}
      - {series: 'gpu_dra_booked_ratio{node="n", gpu="g"}', values: 1x600}
      - {series: 'gpu_dra_team_guarantee_met{team="a"}', values: 1x20 0x580}
      - {series: 'gpu_dra_team_budget_valid{team="a"}', values: 1x20 0x580}
      - {series: 'gpu_dra_waiting_pods{reason="EvictionBlocked"}', values: 0x20 1x580}
      - {series: 'gpu_dra_waiting_pods{reason="NodeRefused"}', values: 0x20 1x580}
      - {series: 'gpu_dra_evictions_total{reason="Reclaimed"}', values: 0x20 1+1x580}
      - {series: 'gpu_dra_waiting_gangs{reason="TooLarge"}', values: 0x20 1x580}
      - {series: 'gpu_dra_holds{purpose="Starvation"}', values: 1x600}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 20m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 7h
        exp_samples:
          - {labels: '{alertname="GpuGuaranteeNotMet"}', value: 1}
          - {labels: '{alertname="GpuBudgetInvalid"}', value: 1}
          - {labels: '{alertname="GpuEvictionBlocked"}', value: 1}
          - {labels: '{alertname="GpuEvictionsFrequent"}', value: 1}
          - {labels: '{alertname="GpuGangCannotStart"}', value: 1}
          - {labels: '{alertname="GpuHoldLasting"}', value: 1}
          - {labels: '{alertname="GpuNodeRefused"}', value: 1}
          - {labels: '{alertname="GpuPodsWaiting"}', value: 2}
