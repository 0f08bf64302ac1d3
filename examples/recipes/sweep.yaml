# Trials that run on whatever GPUs are free, and lose no work when they have to give way.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: sweep}
value: -10
description: Work that gives way first.
---
apiVersion: batch/v1
kind: Job
metadata: {name: sweep}
spec:
  completionMode: Indexed
  completions: 64
  parallelism: 4
  backoffLimitPerIndex: 2
  template:
    metadata:
      annotations:
        gpu.resource.nvidia.com/gpu: "1"
        gpu.resource.nvidia.com/suspend: "true"
    spec:
      priorityClassName: sweep
      restartPolicy: Never
      containers:
      - name: trial
        image: registry.example.com/train:1
        command: [python, train.py, "--trial=$(JOB_COMPLETION_INDEX)"]
        resources:
          # 8Gi for the trial itself, and 24Gi for the copy of its GPU memory.
          requests: {memory: 32Gi}
          limits: {memory: 32Gi}
