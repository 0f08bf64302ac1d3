# A GPU of one type. The pod is given the toleration accelerator=nvidia-tesla-a100:NoSchedule.
apiVersion: v1
kind: Namespace
metadata:
  name: gpu-type
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {namespace: gpu-type, name: a100}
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
              gpuType: nvidia-tesla-a100
---
apiVersion: v1
kind: Pod
metadata: {namespace: gpu-type, name: trainer}
spec:
  containers:
  - name: main
    image: ubuntu:22.04
    command: [bash, -c, "nvidia-smi -L; trap 'exit 0' TERM; sleep 9999 & wait"]
    resources:
      claims: [{name: gpu}]
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: a100}
