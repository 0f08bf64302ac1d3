# After borrowers.yaml. Alice asks for two H100s at a time, each for four hours at the most.
apiVersion: batch/v1
kind: Job
metadata: {namespace: vision-lab, name: train}
spec:
  parallelism: 2
  completions: 4
  template:
    metadata:
      labels: {app: train, example.com/user: alice}
      annotations:
        gpu.resource.nvidia.com/gpu: "1"
        gpu.resource.nvidia.com/gpu-type: nvidia-h100-80gb
        gpu.resource.nvidia.com/max-runtime: 4h
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 5
      containers:
      - {name: main, image: "busybox:1.37", command: [sleep, "86400"]}
