# After budgets.yaml. Search asks for three H100s, and speech for two.
apiVersion: batch/v1
kind: Job
metadata: {namespace: search-prod, name: index}
spec:
  parallelism: 3
  completions: 3
  template:
    metadata:
      labels: {app: index}
      annotations:
        gpu.resource.nvidia.com/gpu: "1"
        gpu.resource.nvidia.com/gpu-type: nvidia-h100-80gb
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 5
      containers:
      - {name: main, image: "busybox:1.37", command: [sleep, "86400"]}
---
apiVersion: batch/v1
kind: Job
metadata: {namespace: speech-lab, name: transcribe}
spec:
  parallelism: 2
  completions: 2
  template:
    metadata:
      labels: {app: transcribe}
      annotations:
        gpu.resource.nvidia.com/gpu: "1"
        gpu.resource.nvidia.com/gpu-type: nvidia-h100-80gb
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 5
      containers:
      - {name: main, image: "busybox:1.37", command: [sleep, "86400"]}
