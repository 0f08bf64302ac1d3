apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: gpu}
spec:
  template:
    metadata:
      # This label starts the plugin.
      labels: {nvidia.com/gpu.present: "true"}
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: gpu}
      requirements:
        - {key: node.kubernetes.io/instance-type, operator: In, values: [g6.xlarge, g6.12xlarge]}
      # The controller adds the toleration to each pod that it gives a GPU.
      taints:
        - {key: nvidia.com/gpu, effect: NoSchedule}
      # Karpenter replaces no drifted node that has pods with claims, but it does end an expired one.
      expireAfter: 168h
      terminationGracePeriod: 24h
  disruption:
    consolidationPolicy: WhenEmpty
    consolidateAfter: 5m
  limits: {cpu: 480}
