groups:
  - name: gpu-dra-driver
    rules:
      - alert: GpuWithdrawn
        # It leaves out the plugin pod's own labels, and outlasts the gap in which that pod is replaced.
        expr: >-
          min by (cluster, node, gpu, index, uuid) (gpu_dra_gpu_healthy) == 0
          or min by (cluster, node, gpu, index, uuid) (last_over_time(gpu_dra_gpu_healthy[5m])) == 0
          unless on (cluster, node) gpu_dra_plugin_info
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }}/{{ or $labels.index $labels.gpu }} is withdrawn; see kubectl gpu describe"
      - alert: GpuInstanceWithdrawn
        expr: max by (cluster, node, gpu, index) (last_over_time(gpu_dra_withdrawn_mig_instances[3m])) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A MIG instance of {{ $labels.node }}/{{ $labels.index }} is withdrawn; see kubectl gpu describe"
      - alert: GpuPluginDown
        expr: count by (cluster, node) (gpu_dra_capacity_memory_bytes) unless on (cluster, node) gpu_dra_gpu_healthy
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The plugin of {{ $labels.node }} does not answer, so no GPU pod starts there; see kubectl gpu doctor"
      - alert: GpuHealingPaused
        expr: gpu_dra_healing_paused == 1
        labels: {severity: critical}
        annotations:
          summary: So many GPUs seem dead that no pod is evicted from them; see kubectl get gpunodes
      - alert: GpuControllerDown
        expr: absent(gpu_dra_fragmentation_ratio)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No GPU controller is leading, so no claim is allocated
      - alert: GpuPrepareFailing
        expr: >-
          increase(gpu_dra_prepare_seconds_count{result="failed"}[10m])
          * on (cluster, job, instance) group_left (node) gpu_dra_plugin_info > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} cannot prepare claims; see kubectl gpu why -A"
      - alert: GpuMpsRestarting
        expr: >-
          increase(gpu_dra_mps_restarts_total[30m])
          * on (cluster, job, instance) group_left (node) gpu_dra_plugin_info > 2
        labels: {severity: warning}
        annotations:
          summary: "MPS daemons keep restarting on {{ $labels.node }}"
      - alert: GpuPodOverBudget
        expr: gpu_dra_over_budget == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} uses more GPU memory than it was granted"
      - alert: GpuPodsWaiting
        expr: sum by (reason) (gpu_dra_waiting_pods) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Pods wait for GPUs: {{ $labels.reason }}; see kubectl gpu why"
      - alert: GpuGuaranteeNotMet
        expr: gpu_dra_team_guarantee_met == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Team {{ $labels.team }} cannot have what it is guaranteed; see kubectl gpu budget"
      - alert: GpuBudgetInvalid
        expr: gpu_dra_team_budget_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "GpuBudget {{ $labels.team }} is wrong or overlaps another; see kubectl gpu budget"
      - alert: GpuEvictionBlocked
        expr: gpu_dra_waiting_pods{reason="EvictionBlocked"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Disruption budgets keep pods from making room; see kubectl gpu queue
      - alert: GpuEvictionsFrequent
        expr: sum(increase(gpu_dra_evictions_total[1h])) > 2 * count(gpu_dra_booked_ratio)
        labels: {severity: warning}
        annotations:
          summary: More than two pods for each GPU were evicted in an hour; consider a minRuntime
      - alert: GpuGangCannotStart
        expr: gpu_dra_waiting_gangs{reason=~"GangIncomplete|TooLarge|InvalidParameters"} > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "A gang can never be whole as it is: {{ $labels.reason }}; see kubectl gpu queue"
      - alert: GpuNodeRefused
        expr: gpu_dra_waiting_pods{reason=~"NodeRefused|NodeRequested"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The autoscaler adds no node for waiting pods; see kubectl gpu queue
      - alert: GpuHoldLasting
        expr: gpu_dra_holds{purpose="Starvation"} > 0
        for: 6h
        labels: {severity: info}
        annotations:
          summary: GPUs have been held idle for waiting workloads for hours; see kubectl gpu queue
