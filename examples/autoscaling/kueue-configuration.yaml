# To be merged into Kueue's own configuration.
apiVersion: config.kueue.x-k8s.io/v1beta2
kind: Configuration
featureGates: {DynamicResourceAllocation: true}
resources:
  deviceClassMappings:
    # Each size has a quota of its own, since Kueue counts every claimed device as one.
    - name: gpu-small
      deviceClassNames: [small]
    # Of a plain pod or a Deployment's, Kueue sees the claim that whole GPUs have become.
    - name: nvidia.com/gpu
      deviceClassNames: [gpu.nvidia.com]
