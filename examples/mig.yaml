# Two replicas, each in the smallest MIG instance that holds 8Gi. The instances are made on demand.
# Needs an H100 or later, or an A100 or A30 that is in MIG mode.
apiVersion: v1
kind: Namespace
metadata:
  name: mig
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {namespace: mig, name: instance}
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
              mig: {memory: 8Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata: {namespace: mig, name: inference}
spec:
  replicas: 2
  selector:
    matchLabels: {app: inference}
  template:
    metadata:
      labels: {app: inference}
    spec:
      containers:
      - name: main
        image: ubuntu:22.04
        command: [bash, -c, "nvidia-smi -L; trap 'exit 0' TERM; sleep 9999 & wait"]
        resources:
          claims: [{name: gpu}]
      resourceClaims:
      - {name: gpu, resourceClaimTemplateName: instance}
