# One pod with a GPU to itself.
apiVersion: v1
kind: Namespace
metadata:
  name: whole-gpu
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {namespace: whole-gpu, name: gpu}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly: {deviceClassName: gpu.nvidia.com}
---
apiVersion: v1
kind: Pod
metadata: {namespace: whole-gpu, name: trainer}
spec:
  containers:
  - name: main
    image: ubuntu:22.04
    command: [bash, -c, "nvidia-smi -L; trap 'exit 0' TERM; sleep 9999 & wait"]
    resources:
      claims: [{name: gpu}]
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: gpu}
