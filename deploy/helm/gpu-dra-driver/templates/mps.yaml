apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpu.metadata" (list $ "mps") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpu.selector" (list $ "mps") | nindent 6 }}
  # Replacing this pod ends the node's MPS daemons, and their clients with them. So the controller
  # replaces each one when no claim uses it.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels:
        {{- include "gpu.selector" (list $ "mps") | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      hostPID: true  # MPS tells its clients apart by their pid on the host
      priorityClassName: {{ .Values.node.priorityClassName | quote }}
      {{- include "gpu.nodePlacement" . | nindent 6 }}
      containers:
        - name: mps
          {{- include "gpu.image" . | nindent 10 }}
          command: [gpu-dra-mps]
          args:
            - --http-address=:8080
            {{- include "gpu.driverFlags" . | nindent 12 }}
            - --shm-size={{ .Values.mps.shmSize }}
          env: {{ toJson .Values.node.extraEnv }}
          {{- /* It has no liveness probe, since a restart would end every daemon. */}}
          {{- include "gpu.probes" . | nindent 10 }}
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0}
          resources: {{ toJson .Values.mps.resources }}
          volumeMounts:
            {{- include "gpu.nodeMounts" . | nindent 12 }}
      volumes:
        {{- include "gpu.nodeVolumes" . | nindent 8 }}
