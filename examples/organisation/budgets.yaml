# Two departments on four H100s and four L4s. Research has paid for the H100s, and product for the L4s.
apiVersion: gpu.resource.nvidia.com/v1alpha1
kind: GpuBudget
metadata: {name: research}
spec:
  guaranteed: {gpus: {nvidia-h100-80gb: 4}}
  maxRuntime: 24h
---
apiVersion: gpu.resource.nvidia.com/v1alpha1
kind: GpuBudget
metadata: {name: vision}
spec:
  parent: research
  namespaceSelector: {matchLabels: {team: vision}}
  guaranteed: {gpus: {nvidia-h100-80gb: 3}}
  userLabel: example.com/user
---
apiVersion: gpu.resource.nvidia.com/v1alpha1
kind: GpuBudget
metadata: {name: speech}
spec:
  parent: research
  namespaceSelector: {matchLabels: {team: speech}}
  guaranteed: {gpus: {nvidia-h100-80gb: 1}}
---
apiVersion: gpu.resource.nvidia.com/v1alpha1
kind: GpuBudget
metadata: {name: product}
spec:
  guaranteed: {gpus: {nvidia-l4: 4}}
  limit: {gpus: {nvidia-h100-80gb: 2}}
---
apiVersion: gpu.resource.nvidia.com/v1alpha1
kind: GpuBudget
metadata: {name: search}
spec:
  parent: product
  namespaceSelector: {matchLabels: {team: search}}
