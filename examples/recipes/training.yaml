# Two workers of two GPUs each, which start together or not at all.
apiVersion: v1
kind: Service
metadata: {name: train}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  podFailurePolicy:  # for others' evictions, such as a node's drain; the GPU driver's never count
    rules:
    - action: Ignore
      onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    metadata:
      annotations:
        gpu.resource.nvidia.com/gpu: "2"
        gpu.resource.nvidia.com/gang-size: "2"
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
      - name: worker
        image: registry.example.com/train:1
        command: [torchrun]
        args:
        - --nnodes=2
        - --nproc-per-node=2
        - --node-rank=$(JOB_COMPLETION_INDEX)
        - --master-addr=train-0.train
        - --master-port=29500
        - train.py
        volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes:
      - {name: shm, emptyDir: {medium: Memory}}
