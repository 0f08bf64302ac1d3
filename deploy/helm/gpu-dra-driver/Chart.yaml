apiVersion: v2
name: gpu-dra-driver
description: Shares NVIDIA GPUs between pods through MPS, time slicing, MIG and cGPU
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.34.0-0"
