# Three replicas take turns on one GPU, which has four seats. Memory is not limited.
apiVersion: v1
kind: Namespace
metadata:
  name: time-slicing
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {namespace: time-slicing, name: seat}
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
                strategy: TimeSlicing
                timeSlicingConfig: {timeSlice: Long, maxClients: 4}
---
apiVersion: apps/v1
kind: Deployment
metadata: {namespace: time-slicing, name: notebook}
spec:
  replicas: 3
  selector:
    matchLabels: {app: notebook}
  template:
    metadata:
      labels: {app: notebook}
    spec:
      containers:
      - name: main
        image: ubuntu:22.04
        command: [bash, -c, "nvidia-smi -L; trap 'exit 0' TERM; sleep 9999 & wait"]
        resources:
          claims: [{name: gpu}]
      resourceClaims:
      - {name: gpu, resourceClaimTemplateName: seat}
