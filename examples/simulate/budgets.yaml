apiVersion: gpu.resource.nvidia.com/v1alpha1
kind: GpuBudget
metadata: {name: research}
spec: {maxRuntime: 8h, userLabel: example.com/user}
---
apiVersion: gpu.resource.nvidia.com/v1alpha1
kind: GpuBudget
metadata: {name: vision}
spec: {parent: research, namespaces: [vision], guaranteed: {gpus: {nvidia-l4: 2}}}
---
apiVersion: gpu.resource.nvidia.com/v1alpha1
kind: GpuBudget
metadata: {name: speech}
spec: {parent: research, namespaces: [speech], guaranteed: {gpus: {nvidia-l4: 2}}}
