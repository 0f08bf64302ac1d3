apiVersion: scheduling.run.ai/v2
kind: Queue
metadata: {name: vision}
spec:
  parentQueue: research
  priority: 200
  resources:
    gpu: {quota: 2.5, limit: 6, overQuotaWeight: 2}
---
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata: {name: research}
spec:
  reclaimMinRuntime: 10m
  resources:
    gpu: {quota: 4, limit: -1, overQuotaWeight: 1}
