# GKE Standard, on Container-Optimized OS.
driverRoot: /home/kubernetes/bin/nvidia
node:
  # Only the node pools that have Google's device plugin turned off.
  nodeSelector:
    gke-no-default-nvidia-gpu-device-plugin: "true"
