# Values for this driver's chart.
sizes:
  small:
    description: For notebooks
    parameters:
      sharing: {strategy: MPS, mpsConfig: {defaultPinnedDeviceMemoryLimit: 4Gi}}
  isolated:
    description: A MIG instance, for code that you do not trust
    parameters:
      mig: {profile: 1g.10gb}
  pair:
    description: For training
    parameters: {count: 2}
