# After owner.yaml. Bob is in Alice's team, and asks for one H100.
apiVersion: v1
kind: Pod
metadata:
  namespace: vision-lab
  name: notebook
  labels: {example.com/user: bob}
  annotations:
    gpu.resource.nvidia.com/gpu: "1"
    gpu.resource.nvidia.com/gpu-type: nvidia-h100-80gb
spec:
  terminationGracePeriodSeconds: 5
  containers:
  - {name: main, image: "busybox:1.37", command: [sleep, "86400"]}
