{{- /* Helm 4 waits for every pod of a changed DaemonSet, and these are never replaced by it. */}}
{{- $running := lookup "apps/v1" "DaemonSet" .Release.Namespace (print (include "gpu.fullname" .) "-mps") }}
{{- $kept := dict }}
{{- if and $running (dig "status" "numberReady" 0 $running) (not .Values.mps.upgrade) }}
{{- $kept = first $running.spec.template.spec.containers }}
{{- end }}
{{- /* Only the first release's pods have this probe. Their template stays as it is too. */}}
{{- $first := hasKey $kept "livenessProbe" }}
{{- $node := dict "Values" .Values "AsInFirstRelease" $first }}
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
      {{- include "gpu.nodePlacement" $node | nindent 6 }}
      containers:
        - name: mps
          {{- if $kept }}
          image: {{ $kept.image | quote }}
          imagePullPolicy: {{ $kept.imagePullPolicy }}
          {{- else }}
          {{- include "gpu.image" . | nindent 10 }}
          {{- end }}
          command: [gpu-dra-mps]
          args:
            - --http-address=:8080
            {{- include "gpu.driverFlags" $node | nindent 12 }}
            - --shm-size={{ .Values.mps.shmSize }}
          env: {{ toJson .Values.node.extraEnv }}
          {{- include "gpu.probes" . | nindent 10 }}
          {{- /* A restart would end every daemon, so a slow answer must not cause one. */}}
          {{- if $first }}
          {{- include "gpu.livenessProbe" . | nindent 10 }}
          {{- end }}
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0}
          resources: {{ toJson .Values.mps.resources }}
          volumeMounts:
            {{- include "gpu.nodeMounts" . | nindent 12 }}
      volumes:
        {{- include "gpu.nodeVolumes" $node | nindent 8 }}
