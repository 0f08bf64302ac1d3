# After budgets.yaml. The speech team takes all four GPUs, and so borrows three.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {namespace: speech, name: whole-gpu}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly: {deviceClassName: gpu.nvidia.com}
---
apiVersion: apps/v1
kind: Deployment
metadata: {namespace: speech, name: transcribe}
spec:
  replicas: 4
  selector:
    matchLabels: {app: transcribe}
  template:
    metadata:
      labels: {app: transcribe}
      annotations:
        gpu.resource.nvidia.com/movable: "true"
    spec:
      terminationGracePeriodSeconds: 5
      resourceClaims:
      - {name: gpu, resourceClaimTemplateName: whole-gpu}
      containers:
      - name: main
        image: busybox:1.37
        command: [sleep, "86400"]
        resources:
          claims: [{name: gpu}]
