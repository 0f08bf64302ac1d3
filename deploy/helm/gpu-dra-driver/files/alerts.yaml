groups:
  - name: gpu-dra-driver
    rules:
      - alert: GpuWithdrawn
        expr: gpu_dra_gpu_healthy == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }}/{{ $labels.gpu }} is withdrawn; see kubectl gpu describe"
      - alert: GpuControllerDown
        expr: absent(gpu_dra_fragmentation_ratio)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No GPU controller is leading, so no claim is allocated
      - alert: GpuPrepareFailing
        expr: increase(gpu_dra_prepare_seconds_count{result="failed"}[10m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot prepare claims; see kubectl gpu doctor"
      - alert: GpuMpsRestarting
        expr: increase(gpu_dra_mps_restarts_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "MPS daemons keep restarting on {{ $labels.instance }}"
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
