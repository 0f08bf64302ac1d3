# Values for this driver's chart.
autoscaler:
  kind: karpenter
  consolidate: true
  nodeShapes:
    l4x1:
      labels:
        karpenter.sh/nodepool: gpu
        nvidia.com/gpu.present: "true"
        node.kubernetes.io/instance-type: g6.xlarge
      gpus: {count: 1, productName: NVIDIA L4, memory: 22Gi, computeCapability: "8.9"}
      resources: {cpu: 3, memory: 12Gi}
      price: 0.8
    l4x4:
      labels:
        karpenter.sh/nodepool: gpu
        nvidia.com/gpu.present: "true"
        node.kubernetes.io/instance-type: g6.12xlarge
      gpus: {count: 4, productName: NVIDIA L4, memory: 22Gi, computeCapability: "8.9"}
      resources: {cpu: 46, memory: 170Gi}
      price: 4.6
