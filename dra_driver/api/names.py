"""Names that users, the chart and stored objects depend on. None of them may change."""

DRIVER = "gpu.nvidia.com"
GPU_CLASS = "gpu.nvidia.com"
MIG_CLASS = "mig.nvidia.com"

GROUP = "gpu.resource.nvidia.com"
API_VERSION = f"{GROUP}/v1alpha1"
NVIDIA_API_VERSION = "resource.nvidia.com/v1beta1"

SCHEDULING_GATE = f"{GROUP}/allocation"
POD_CONDITION = f"{GROUP}/Allocated"
TRANSLATE_LABEL = f"{GROUP}/translate"
TRANSLATED = f"{GROUP}/translated"
TEMPLATES_READY = f"{GROUP}/templates-ready"
REMINDED = f"{GROUP}/reminded"
CLEAR_FAULTS = f"{GROUP}/clear-faults"
KEPT = f"{GROUP}/outlives-node"
STRATEGY_LABEL = f"{GROUP}/strategy"

CLAIM_FINALIZER = "resource.kubernetes.io/delete-protection"
GPU_TAINT = "nvidia.com/gpu"

GKE_ACCELERATOR = "cloud.google.com/gke-accelerator"
GKE_STRATEGY = "cloud.google.com/gke-gpu-sharing-strategy"
GKE_MAX_CLIENTS = "cloud.google.com/gke-max-shared-clients-per-gpu"
GKE_PARTITION = "cloud.google.com/gke-gpu-partition-size"
ACK_SCHEDULE = "ack.node.gpu.schedule"
ACK_PLACEMENT = "ack.node.gpu.placement"
