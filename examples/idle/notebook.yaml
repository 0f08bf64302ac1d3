# For a sandbox with one T4 and GPU driver R580. See docs/idle.md.
apiVersion: v1
kind: Namespace
metadata: {name: lab}
---
apiVersion: gpu.resource.nvidia.com/v1alpha1
kind: GpuBudget
metadata: {name: lab}
spec:
  namespaces: [lab]
  guaranteed: {memory: 15Gi}
  idle: {after: 10s}   # people need more, such as 2h
  suspend: true
---
apiVersion: v1
kind: Pod
metadata:
  namespace: lab
  name: notebook
  annotations:
    gpu.resource.nvidia.com/gpu: "1"
    gpu-sandbox/load: "8000,0"   # in the sandbox it holds 8,000 MiB, and computes nothing
spec:
  terminationGracePeriodSeconds: 1
  containers:
  - name: main
    image: busybox:1.37
    command: [sleep, "86400"]
    resources:
      requests: {memory: 64Mi}   # on real nodes, request room for the copy too
      limits: {memory: 20Gi}
