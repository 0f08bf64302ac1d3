# Keeps each of vllm.yaml's replicas busy for about 70 % of its own share.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: vllm}
spec:
  scaleTargetRef: {name: vllm}
  minReplicaCount: 1  # with no pod there is no figure, so none would ever be added
  maxReplicaCount: 8
  triggers:
  - type: prometheus
    metadata:
      serverAddress: http://prometheus-operated.monitoring:9090
      # The number of shares' worth of work. KEDA divides it by the threshold.
      query: >-
        sum(avg by (pod) (avg_over_time(
        gpu_dra_used_share_ratio{resource="compute", namespace="default", pod=~"vllm-.*"}[2m])))
      threshold: "0.7"
      ignoreNullValues: "false"  # use that is unknown, as on MIG, must not count as none
