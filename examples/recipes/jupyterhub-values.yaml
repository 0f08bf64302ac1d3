# Values for the chart of Zero to JupyterHub. The sizes are those of sizes-values.yaml.
singleuser:
  profileList:
  - display_name: No GPU
    default: true
  - display_name: 4Gi of a GPU
    kubespawner_override:
      extra_annotations: {gpu.resource.nvidia.com/gpu: small}
  - display_name: A MIG instance
    kubespawner_override:
      extra_annotations: {gpu.resource.nvidia.com/gpu: isolated}
  - display_name: A whole GPU
    kubespawner_override:
      extra_annotations: {gpu.resource.nvidia.com/gpu: "1"}
cull:
  timeout: 1800  # an idle notebook gives its GPU back after half an hour
scheduling:
  userScheduler:
    enabled: false
