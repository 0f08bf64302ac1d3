# Nodes whose GPU driver runs in the GPU Operator's driver container.
driverRoot: /run/nvidia/driver
node:
  # The Operator takes this label away before it replaces the driver, which ends our node pods.
  nodeSelector:
    nvidia.com/gpu.deploy.client: "true"
