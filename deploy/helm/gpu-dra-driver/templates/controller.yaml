apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpu.metadata" (list $ "controller") | nindent 2 }}
spec:
  replicas: {{ .Values.controller.replicas }}
  strategy:
    # A new pod preempts nothing, so in a full cluster it needs the room of an old one.
    rollingUpdate: {maxSurge: 1, maxUnavailable: {{ ternary 1 0 (gt (int .Values.controller.replicas) 1) }}}
  selector:
    matchLabels:
      {{- include "gpu.selector" (list $ "controller") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpu.selector" (list $ "controller") | nindent 8 }}
    spec:
      serviceAccountName: {{ include "gpu.fullname" . }}-controller
      priorityClassName: {{ default (print (include "gpu.fullname" .) "-driver") .Values.controller.priorityClassName | quote }}
      {{- include "gpu.controllerPlacement" . | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "gpu.selector" (list $ "controller") | nindent 14 }}
      containers:
        - name: controller
          {{- include "gpu.image" . | nindent 10 }}
          command: [gpu-dra-controller]
          args:
            - --log-level={{ .Values.logLevel }}
            - --http-address=:8080
            - --metrics-token-file=/metrics/token
            - --namespace={{ .Release.Namespace }}
            - --release={{ include "gpu.fullname" . }}
            {{- include "gpu.policyFlags" . | nindent 12 }}
            - {{ print "--toleration-key=" .Values.tolerationKey | quote }}
            - --default-strategy={{ .Values.sharing.defaultStrategy }}
            - --release-after-seconds={{ int .Values.controller.releaseAfterSeconds }}
            - --evict-after-seconds={{ int .Values.controller.evictAfterSeconds }}
            - --heal-after-seconds={{ include "gpu.healAfterSeconds" . }}
            - --preemption={{ .Values.scheduling.preemption }}
            - --movable-by-default={{ .Values.scheduling.movableByDefault }}
            - --keep-cpu-for-gpus={{ .Values.scheduling.keepCpuForGpus | default false }}
            - --rebalance-after-seconds={{ int .Values.scheduling.rebalanceAfterSeconds }}
            - --hold-after-seconds={{ int .Values.scheduling.holdAfterSeconds }}
            - --reclaim-deadline-seconds={{ int (.Values.scheduling.reclaimDeadlineSeconds | default 600) }}
            - --suspend-limit-seconds={{ int (.Values.scheduling.suspendLimitSeconds | default 86400) }}
            - --fair-share-half-life-hours={{ ternary 24 .Values.scheduling.fairShareHalfLifeHours (kindIs "invalid" .Values.scheduling.fairShareHalfLifeHours) }}
            {{- if include "gpu.autoscaler" . }}
            - {{ print "--autoscaler=" (toJson .Values.autoscaler) | quote }}
            - --placeholder-class={{ include "gpu.fullname" . }}-placeholder
            {{- end }}
            {{- if .Values.webhook.enabled }}
            - --webhook-address=:{{ int .Values.webhook.port }}
            {{- end }}
            {{- if include "gpu.ownsCertificate" . }}
            - --certificate-secret={{ include "gpu.certificateSecret" . }}
            {{- end }}
            {{- range .Values.controller.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- include "gpu.probes" . | nindent 10 }}
          {{- include "gpu.livenessProbe" . | nindent 10 }}
          {{- include "gpu.unprivileged" . | nindent 10 }}
          resources: {{ toJson .Values.controller.resources }}
          {{- if .Values.webhook.enabled }}
          # The webhook keeps answering until the API server has stopped sending to this pod.
          lifecycle:
            preStop: {sleep: {seconds: 2}}
          {{- end }}
          volumeMounts:
            - {name: metrics, mountPath: /metrics, readOnly: true}
            - {name: tls, mountPath: /tls}
      volumes:
        - name: metrics
          secret: {secretName: {{ include "gpu.fullname" . }}-metrics, optional: true}
        - name: tls
          {{- if and .Values.webhook.enabled .Values.webhook.certManager.enabled }}
          secret: {secretName: {{ include "gpu.fullname" . }}-webhook}
          {{- else }}
          emptyDir: {medium: Memory}
          {{- end }}
{{- if gt (int .Values.controller.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "gpu.metadata" (list $ "controller") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "gpu.selector" (list $ "controller") | nindent 6 }}
{{- end }}
