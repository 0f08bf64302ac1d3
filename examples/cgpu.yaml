# A 4Gi quota with 30 % of the compute, enforced by the kernel.
# Needs Alibaba's cGPU module with policy 2 or 3.
apiVersion: v1
kind: Namespace
metadata:
  name: cgpu
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {namespace: cgpu, name: quota}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly: {deviceClassName: gpu.nvidia.com}
      config:
      - opaque:
          driver: gpu.nvidia.com
          parameters:
            apiVersion: gpu.resource.nvidia.com/v1alpha1
            kind: GpuClaimParameters
            spec:
              sharing:
                strategy: CGPU
                cgpuConfig: {memory: 4Gi, computePercentage: 30}
---
apiVersion: v1
kind: Pod
metadata: {namespace: cgpu, name: inference}
spec:
  containers:
  - name: main
    image: ubuntu:22.04
    command: [bash, -c, "nvidia-smi -L; trap 'exit 0' TERM; sleep 9999 & wait"]
    resources:
      claims: [{name: gpu}]
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: quota}
