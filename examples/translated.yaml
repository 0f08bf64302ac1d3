# A pod written for HAMi, as it is. The namespace's label turns its resources into an MPS claim.
apiVersion: v1
kind: Namespace
metadata:
  name: translated
  labels:
    gpu.resource.nvidia.com/translate: "true"
---
apiVersion: v1
kind: Pod
metadata: {namespace: translated, name: inference}
spec:
  containers:
  - name: main
    image: ubuntu:22.04
    command: [bash, -c, "nvidia-smi -L; trap 'exit 0' TERM; sleep 9999 & wait"]
    resources:
      limits:
        nvidia.com/gpu: 1
        nvidia.com/gpumem: 3000
        nvidia.com/gpucores: 25
