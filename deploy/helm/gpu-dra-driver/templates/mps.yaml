{{- /* Helm 4 waits for every pod of a changed DaemonSet, and these are never replaced by it. */}}
{{- $running := lookup "apps/v1" "DaemonSet" .Release.Namespace (print (include "gpu.fullname" .) "-mps") }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpu.metadata" (list $ "mps") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpu.selector" (list $ "mps") | nindent 6 }}
  # Replacing this pod ends the node's MPS daemons, and their clients with them.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels:
        {{- include "gpu.selector" (list $ "mps") | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      hostPID: true  # MPS tells its clients apart by their pid on the host
      {{- include "gpu.nodePlacement" . | nindent 6 }}
      containers:
        - name: mps
          {{- if and $running (dig "status" "numberReady" 0 $running) (not .Values.mps.upgrade) }}
          {{- $container := first $running.spec.template.spec.containers }}
          image: {{ $container.image | quote }}
          imagePullPolicy: {{ $container.imagePullPolicy }}
          {{- else }}
          {{- include "gpu.image" . | nindent 10 }}
          {{- end }}
          command: [gpu-dra-mps]
          args:
            - --http-address=:8080
            - --driver-root=/driver-root
            - {{ print "--host-driver-root=" .Values.driverRoot | quote }}
            - --shm-size={{ .Values.mps.shmSize }}
          env: {{ toJson .Values.node.extraEnv }}
          {{- include "gpu.probes" . | nindent 10 }}
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0}
          resources: {{ toJson .Values.mps.resources }}
          volumeMounts:
            {{- include "gpu.nodeMounts" . | nindent 12 }}
      volumes:
        {{- include "gpu.nodeVolumes" . | nindent 8 }}
