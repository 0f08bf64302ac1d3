# After borrower.yaml. Two workers start together, on GPUs that the vision team takes back.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {namespace: vision, name: whole-gpu}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly: {deviceClassName: gpu.nvidia.com}
---
apiVersion: batch/v1
kind: Job
metadata: {namespace: vision, name: train}
spec:
  parallelism: 2
  completions: 2
  podFailurePolicy:  # for others' evictions, such as a node's drain; the GPU driver's never count
    rules:
    - action: Ignore
      onPodConditions: [{type: DisruptionTarget}]
  template:
    metadata:
      labels: {app: train}
      annotations:
        gpu.resource.nvidia.com/gang-size: "2"
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 5
      resourceClaims:
      - {name: gpu, resourceClaimTemplateName: whole-gpu}
      containers:
      - name: main
        image: busybox:1.37
        command: [sleep, "86400"]
        resources:
          claims: [{name: gpu}]
