image:
  # Build it from the Dockerfile and push it where your nodes can pull it: see docs/install.md.
  repository: gpu-dra-driver
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []
nameOverride: ""
fullnameOverride: ""
logLevel: info

# Who chooses devices: controller or scheduler. See docs/allocators.md.
allocator: controller
# With allocator: scheduler, from Kubernetes 1.36: a resource such as nvidia.com/gpu, which
# kube-scheduler then serves with whole GPUs, with no webhook and no translation.
extendedResourceName: ""

# Where the GPU driver is on the nodes: / on a plain host, /run/nvidia/driver under the
# GPU Operator, /home/kubernetes/bin/nvidia on GKE.
driverRoot: /
# The kubelet's --root-dir.
kubeletRoot: /var/lib/kubelet
# A pod with gpuType T tolerates the taint <tolerationKey>=T:NoSchedule. Empty turns that off.
tolerationKey: accelerator

sharing:
  # For a share that a pod asks for in the annotation, such as 8Gi: MPS, CGPU or TimeSlicing.
  defaultStrategy: MPS
  # The scope of MPS claims that name none: Namespace, Team (one budget's namespaces) or Cluster.
  # Clients of one MPS daemon must trust each other.
  defaultMpsScope: Namespace
  # false: no GPU or MIG instance is shared between namespaces, by any strategy.
  allowClusterScope: true
  # Have the GPU driver hold each container to its memory, on nodes where it can (R615 and later).
  hardLimits: true

# Named sizes, which a pod asks for with the annotation gpu.resource.nvidia.com/gpu: NAME. Each
# becomes a DeviceClass. Its parameters are a GpuClaimParameters spec. See docs/asking.md.
sizes: {}
#  small:
#    description: For notebooks
#    parameters:
#      sharing: {strategy: MPS, mpsConfig: {defaultPinnedDeviceMemoryLimit: 4Gi}}
#  notebook:
#    suspend: true  # its pods are suspended in place of being evicted; see docs/idle.md
#    parameters: {count: 1}

# With allocator: controller. See docs/teams.md.
scheduling:
  # false: no pod is evicted for a priority, a guarantee or another borrower. Moves go on.
  preemption: true
  # Move any pod that has an owner, unless it has gpu.resource.nvidia.com/movable: "false".
  movableByDefault: false
  # A workload within its team's guarantee starts within this time. Borrowers' disruption budgets
  # and grace periods hold until shortly before it ends.
  reclaimDeadlineSeconds: 600
  # A borrower may take room only from pods that have run this long.
  rebalanceAfterSeconds: 600
  # A workload that has waited this long holds the GPUs that are nearest to being free.
  holdAfterSeconds: 600
  # Borrowers take turns by what they have borrowed, which counts half after this long. With 0, only
  # what they borrow at present counts.
  fairShareHalfLifeHours: 24
  # A preempted pod that has been suspended for so long is evicted. See docs/idle.md.
  suspendLimitSeconds: 86400
  # Ask kube-scheduler to put pods with no GPU on other nodes than those with free GPUs, by a
  # PreferNoSchedule taint. See docs/placement.md.
  keepCpuForGpus: false

# With allocator: controller. See docs/autoscaling.md.
autoscaler:
  # Which autoscaler to ask for GPU nodes: none, cluster-autoscaler or karpenter.
  kind: none
  # The nodes that it can add. Those of which one is running are known without this.
  nodeShapes: {}
  #  l4x4:
  #    labels: {node.kubernetes.io/instance-type: g6.12xlarge}
  #    gpus: {count: 4, productName: NVIDIA L4, memory: 22Gi}
  #    resources: {cpu: 46, memory: 170Gi}
  #    price: 4.6
  # The most nodes that are asked for at a time.
  maxPlaceholders: 32
  # A new node whose plugin does not serve by then counts as broken.
  nodeStartSeconds: 900
  # Empty little-used nodes by evicting their pods, so that the autoscaler can remove them.
  consolidate: false
  # A node is little used if less than this part of its GPUs is booked,
  consolidateBelowPercent: 50
  # and no pod with a GPU has started there for this long.
  consolidateAfterSeconds: 600

translate:
  # Turn nvidia.com/gpu and the like into claims in every namespace, not only in those labelled
  # gpu.resource.nvidia.com/translate=true. The label's value "false" still opts out.
  everywhere: false

cgpu:
  # 0 to 5, set on idle GPUs. null leaves the nodes' policy alone.
  policy: null
  # Offer MPS and MIG on nodes that have the cGPU module. The vendor does not test that.
  mixStrategies: false
  hook: /usr/bin/nvidia-container-runtime-hook

health:
  # These give an event, and withdraw no GPU.
  harmlessXids: [8, 13, 31, 43, 45, 68, 94, 109]
  # Evict a pod that has been on a dead GPU or a faulted MPS server, or in memory that is booked for
  # another, for this long. null only tells the pod. See docs/healing.md.
  evictAfterSeconds: 120
  # What each process may use beyond its pod's share, for CUDA's own context.
  contextMarginMib: 1024

webhook:
  # Without it there is no scheduling gate, no check at apply time and no translation.
  enabled: true
  # The controller pods' port, which the API server has to be able to reach.
  port: 8443
  # Without cert-manager, the controller makes the certificate and renews it.
  certManager:
    enabled: false
    issuerRef: {}  # a self-signed Issuer is made if this is empty

controller:
  replicas: 2
  # Free a pod's GPUs if no scheduler has bound it after this long.
  releaseAfterSeconds: 30
  # Evict a pod that has an owner if its claim cannot be prepared for this long.
  evictAfterSeconds: 180
  # Empty is the chart's own class, which goes first and preempts nothing.
  priorityClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations: []
  extraArgs: []
  resources:
    requests: {cpu: 100m, memory: 200Mi}

# The plugin and the MPS supervisor.
node:
  # A plugin that surges has the chart's own class instead, which preempts nothing.
  priorityClassName: system-node-critical
  nodeSelector: {}
  # Unset, they run on nodes that have one of the usual GPU labels. {} means every node.
  affinity: null
  tolerations:
    - operator: Exists
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

plugin:
  # An upgrade starts the new pod before it ends the old one, which keeps the node's ResourceSlices
  # in place. On a node with no room for both, the old pod ends first, as it always does with false.
  surge: true
  extraArgs: []
  resources:
    requests: {cpu: 50m, memory: 128Mi}

mps:
  # Each daemon's /dev/shm, which replaces its clients' own: a quantity, or a share of the RAM.
  shmSize: 50%
  resources:
    requests: {cpu: 20m, memory: 64Mi}

rbac:
  # Who may list DeviceClasses, and so see the named sizes, and ask the controller about a namespace
  # that they may view. On GKE, this group is anyone who has a Google account.
  sizeReaders:
    - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}

monitoring:
  # These two need the Prometheus Operator's CRDs.
  podMonitor: false
  rules: false
  # A ConfigMap labelled grafana_dashboard=1.
  dashboard: false
  labels: {}
