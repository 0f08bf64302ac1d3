# Values for this driver's chart.
autoscaler:
  kind: cluster-autoscaler
  consolidate: true
  nodeShapes:
    l4x4:
      # The node group has these labels and this taint, and not k8s.amazonaws.com/accelerator.
      labels:
        nvidia.com/gpu.present: "true"
        node.kubernetes.io/instance-type: g6.12xlarge
      taints:
        - {key: nvidia.com/gpu, effect: NoSchedule}
      gpus: {count: 4, productName: NVIDIA L4, memory: 22Gi, computeCapability: "8.9"}
      resources: {cpu: 46, memory: 170Gi}
