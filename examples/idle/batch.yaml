# After notebook.yaml. This namespace has no budget, so it only borrows.
apiVersion: v1
kind: Namespace
metadata: {name: batch}
---
apiVersion: batch/v1
kind: Job
metadata: {namespace: batch, name: train}
spec:
  template:
    metadata:
      annotations:
        gpu.resource.nvidia.com/gpu: "1"
        gpu-sandbox/load: "12000,90"
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      containers:
      - name: main
        image: busybox:1.37
        command: [sleep, "86400"]
