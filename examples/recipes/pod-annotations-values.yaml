# Values for any chart that offers podAnnotations.
podAnnotations:
  gpu.resource.nvidia.com/gpu: "25%,8Gi"
