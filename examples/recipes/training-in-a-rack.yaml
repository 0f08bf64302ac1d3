# Two workers in one rack. Each has two GPUs, and beside each GPU a NIC on the same PCIe root.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: rdma-nic}
spec:
  selectors:
  - cel: {expression: device.driver == "dra.net"}
  - cel: {expression: 'device.attributes["dra.net"].rdma'}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: gpus-with-nics}
spec:
  spec:
    devices:
      requests:
      - {name: gpu-0, exactly: {deviceClassName: gpu.nvidia.com}}
      - {name: nic-0, exactly: {deviceClassName: rdma-nic}}
      - {name: gpu-1, exactly: {deviceClassName: gpu.nvidia.com}}
      - {name: nic-1, exactly: {deviceClassName: rdma-nic}}
      constraints:
      - {requests: [gpu-0, nic-0], matchAttribute: resource.kubernetes.io/pcieRoot}
      - {requests: [gpu-1, nic-1], matchAttribute: resource.kubernetes.io/pcieRoot}
---
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata: {name: train}
spec:
  failurePolicy: {maxRestarts: 3}
  replicatedJobs:
  - name: workers
    template:
      spec:
        parallelism: 2
        completions: 2
        backoffLimit: 0  # one worker's failure restarts them all
        template:
          metadata:
            annotations:
              gpu.resource.nvidia.com/gang-size: "2"
              gpu.resource.nvidia.com/topology: example.com/rack
          spec:
            restartPolicy: Never
            resourceClaims:
            - {name: devices, resourceClaimTemplateName: gpus-with-nics}
            containers:
            - name: worker
              image: registry.example.com/train:1
              command: [torchrun]
              args:
              - --nnodes=2
              - --nproc-per-node=2
              - --node-rank=$(JOB_COMPLETION_INDEX)
              - --master-addr=train-workers-0-0.train
              - --master-port=29500
              - train.py
              resources:
                claims: [{name: devices}]
              securityContext:
                capabilities: {add: [IPC_LOCK]}  # RDMA pins memory
              volumeMounts: [{name: shm, mountPath: /dev/shm}]
            volumes:
            - {name: shm, emptyDir: {medium: Memory}}
