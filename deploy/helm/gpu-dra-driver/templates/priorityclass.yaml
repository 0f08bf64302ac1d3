# During an upgrade, new pods start beside the old ones. With one of Kubernetes' critical classes
# they would preempt workloads to get that room. This is the highest value that any other may have.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  {{- include "gpu.clusterMetadata" (list $ "driver") | nindent 2 }}
value: 1000000000
preemptionPolicy: Never
description: For the GPU driver's controller and plugin.
