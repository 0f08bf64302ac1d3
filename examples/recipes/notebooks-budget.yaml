# A notebook that has computed nothing for two hours gives way to any pod that waits.
apiVersion: gpu.resource.nvidia.com/v1alpha1
kind: GpuBudget
metadata: {name: notebooks}
spec:
  namespaces: [jupyterhub]
  guaranteed: {memory: 96Gi}  # four notebooks at work get their 24Gi GPUs back from borrowers
  idle: {after: 2h}
