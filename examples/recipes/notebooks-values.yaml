# Values for this driver's chart. A plain share such as 16Gi is under MPS, which cannot be suspended.
sizes:
  notebook:
    description: A whole GPU, given up while idle
    suspend: true
    parameters: {count: 1}
