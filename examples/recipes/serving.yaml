# Two copies of a model that is too large for one node. Each has a leader and a worker with two
# GPUs each, which start together in one rack or not at all.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: llm}
spec:
  replicas: 2
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {maxUnavailable: 1, maxSurge: 0}  # so that an update needs no spare GPU
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata:
        annotations: &gpus
          gpu.resource.nvidia.com/gpu: "2"
          gpu.resource.nvidia.com/gang-size: "2"
          gpu.resource.nvidia.com/topology: example.com/rack
      spec:
        containers:
        - name: leader
          image: vllm/vllm-openai:v0.11.0
          command: [bash, -c]
          args:
          - >-
            bash /vllm-workspace/examples/online_serving/multi-node-serving.sh leader
            --ray_cluster_size=$(LWS_GROUP_SIZE) &&
            exec vllm serve Qwen/Qwen2.5-72B-Instruct --distributed-executor-backend=ray
            --tensor-parallel-size=2 --pipeline-parallel-size=$(LWS_GROUP_SIZE)
          ports: [{containerPort: 8000}]
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
        volumes:
        - {name: shm, emptyDir: {medium: Memory}}
    workerTemplate:
      metadata:
        annotations: *gpus
      spec:
        containers:
        - name: worker
          image: vllm/vllm-openai:v0.11.0
          command: [bash, /vllm-workspace/examples/online_serving/multi-node-serving.sh]
          args: [worker, --ray_address=$(LWS_LEADER_ADDRESS)]
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
        volumes:
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata: {name: llm-api}
spec:
  ports: [{port: 8000}]
  selector:
    leaderworkerset.sigs.k8s.io/name: llm
    leaderworkerset.sigs.k8s.io/worker-index: "0"
