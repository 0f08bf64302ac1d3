# Two teams share one GPU through MPS, with unequal limits. Both say `scope: Cluster`, since
# clients of one MPS daemon must trust each other. Needs a GPU with 20Gi.
apiVersion: v1
kind: Namespace
metadata:
  name: team-a
---
apiVersion: gpu.resource.nvidia.com/v1alpha1
kind: GpuClaimParameters
metadata: {namespace: team-a, name: half-gpu}
spec:
  sharing:
    strategy: MPS
    scope: Cluster
    mpsConfig:
      defaultActiveThreadPercentage: 50
      defaultPinnedDeviceMemoryLimit: 10Gi
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {namespace: team-a, name: half-gpu}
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
            name: half-gpu
---
apiVersion: v1
kind: Pod
metadata: {namespace: team-a, name: trainer}
spec:
  containers:
  - name: main
    image: ubuntu:22.04
    command: [bash, -c, "nvidia-smi -L; trap 'exit 0' TERM; sleep 9999 & wait"]
    resources:
      claims: [{name: gpu}]
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: half-gpu}
---
apiVersion: v1
kind: Namespace
metadata:
  name: team-b
---
# Parameters can also stand in place.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {namespace: team-b, name: small-share}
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
                strategy: MPS
                scope: Cluster
                mpsConfig:
                  defaultActiveThreadPercentage: 20
                  defaultPinnedDeviceMemoryLimit: 4Gi
---
apiVersion: v1
kind: Pod
metadata: {namespace: team-b, name: notebook}
spec:
  containers:
  - name: main
    image: ubuntu:22.04
    command: [bash, -c, "nvidia-smi -L; trap 'exit 0' TERM; sleep 9999 & wait"]
    resources:
      claims: [{name: gpu}]
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: small-share}
