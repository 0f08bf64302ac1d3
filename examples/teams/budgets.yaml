# Two teams on four H100s. Each can always have its guarantee, and borrows whatever is idle.
apiVersion: v1
kind: Namespace
metadata: {name: vision}
---
apiVersion: v1
kind: Namespace
metadata: {name: speech}
---
apiVersion: gpu.resource.nvidia.com/v1alpha1
kind: GpuBudget
metadata: {name: vision}
spec:
  namespaces: [vision]
  guaranteed: {memory: 160Gi}
  limit: {memory: 320Gi}
  weight: 2
  minRuntime: 10m
---
apiVersion: gpu.resource.nvidia.com/v1alpha1
kind: GpuBudget
metadata: {name: speech}
spec:
  namespaces: [speech]
  guaranteed: {memory: 80Gi}
