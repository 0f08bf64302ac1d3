# Values for the chart of Zero to JupyterHub. The size is that of notebooks-values.yaml.
singleuser:
  profileList:
  - display_name: No GPU
    default: true
  - display_name: A whole GPU
    kubespawner_override:
      extra_annotations: {gpu.resource.nvidia.com/gpu: notebook}
      mem_guarantee: 36G  # 12Gi for the notebook itself, and 24Gi for the copy of its GPU memory
      mem_limit: 36G
cull:
  timeout: 259200  # an idle notebook keeps its RAM, so end it after three days
scheduling:
  userScheduler:
    enabled: false
