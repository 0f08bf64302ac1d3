# GKE Standard, on Container-Optimized OS.
driverRoot: /home/kubernetes/bin/nvidia
node:
  # Only the node pools that have Google's device plugin turned off.
  nodeSelector:
    gke-no-default-nvidia-gpu-device-plugin: "true"
webhook:
  # A private cluster's firewall lets the control plane reach only 443 and 10250.
  port: 10250
rbac:
  # On GKE, system:authenticated is anyone with a Google account. Name your users' groups here.
  sizeReaders: []
