# A service with a latency target: three replicas, each sure of 30 % of a GPU, and kept apart.
apiVersion: apps/v1
kind: Deployment
metadata: {name: ranker}
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}  # so that an update needs no spare GPU
  selector:
    matchLabels: {app: ranker}
  template:
    metadata:
      labels: {app: ranker}
      annotations:
        gpu.resource.nvidia.com/gpu: "30%,4Gi"
        gpu.resource.nvidia.com/neighbours: capped  # no neighbour may use every thread
        gpu.resource.nvidia.com/placement: Spread   # the emptiest GPU of the chosen nodes
    spec:
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {app: ranker}
        matchLabelKeys: [pod-template-hash]  # so that an update's old pods do not count
      containers:
      - name: server
        image: registry.example.com/ranker:1.0
        ports: [{containerPort: 8000}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: ranker}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: ranker}
