apiVersion: v1
kind: Namespace
metadata:
  name: batch
  labels: {gpu.resource.nvidia.com/translate: "true"}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: gpus}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata: {name: gpus}
spec:
  namespaceSelector: {}
  resourceGroups:
    - coveredResources: [gpu-small, nvidia.com/gpu]
      flavors:
        - name: gpus
          resources:
            - {name: gpu-small, nominalQuota: 2}
            - {name: nvidia.com/gpu, nominalQuota: 1}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata: {name: gpus, namespace: batch}
spec: {clusterQueue: gpus}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: small, namespace: batch}
spec:
  spec:
    devices:
      requests:
        - {name: gpu, exactly: {deviceClassName: small}}
---
# Two shares of the size `small`, which count as 2 of gpu-small.
apiVersion: batch/v1
kind: Job
metadata:
  name: shares
  namespace: batch
  labels: {kueue.x-k8s.io/queue-name: gpus}
spec:
  suspend: true
  parallelism: 2
  completions: 2
  template:
    spec:
      restartPolicy: Never
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: small}
      containers:
        - name: main
          image: busybox:1.37
          command: [sleep, "600"]
          resources: {claims: [{name: gpu}]}
---
# One whole GPU, which counts as 1 of nvidia.com/gpu.
apiVersion: batch/v1
kind: Job
metadata:
  name: whole
  namespace: batch
  labels: {kueue.x-k8s.io/queue-name: gpus}
spec:
  suspend: true
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: busybox:1.37
          command: [sleep, "600"]
          resources: {limits: {nvidia.com/gpu: 1}}
