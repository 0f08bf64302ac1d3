# Two vLLM servers, each on 8Gi of a GPU.
apiVersion: apps/v1
kind: Deployment
metadata: {name: vllm}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}  # so that an update needs no spare GPU
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
      annotations:
        gpu.resource.nvidia.com/gpu: 8Gi
    spec:
      enableServiceLinks: false  # a Service named vllm would set VLLM_PORT
      containers:
      - name: server
        image: vllm/vllm-openai:v0.11.0
        command: [vllm, serve, Qwen/Qwen2.5-1.5B-Instruct]
        args:
        - --max-model-len=8192
        - --kv-cache-memory-bytes=2147483648
        - --gpu-memory-utilization=0.02
        ports: [{containerPort: 8000}]
