{{- $kubelet := clean .Values.kubeletRoot }}
{{- $surge := .Values.plugin.surge }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpu.metadata" (list $ "plugin") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpu.selector" (list $ "plugin") | nindent 6 }}
  updateStrategy:
    {{- if $surge }}
    # The new pod starts beside the old one, so the kubelet never misses the plugin for long.
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
    {{- else }}
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
    {{- end }}
  template:
    metadata:
      labels:
        {{- include "gpu.selector" (list $ "plugin") | nindent 8 }}
    spec:
      serviceAccountName: {{ include "gpu.fullname" . }}-plugin
      hostPID: true  # NVML names processes by their pid on the host
      priorityClassName: {{ ternary (print (include "gpu.fullname" .) "-driver") .Values.node.priorityClassName $surge | quote }}
      {{- include "gpu.nodePlacement" . | nindent 6 }}
      containers:
        - name: plugin
          {{- include "gpu.image" . | nindent 10 }}
          command: [gpu-dra-plugin]
          args:
            - --log-level={{ .Values.logLevel }}
            - --http-address=:8080
            - --metrics-token-file=/metrics/token
            - --usage-path=/api/v1/namespaces/{{ .Release.Namespace }}/pods/$(POD_NAME):8080/proxy/usage
            - {{ print "--kubelet-root=" $kubelet | quote }}
            {{- include "gpu.driverFlags" . | nindent 12 }}
            - --host-root=/host
            {{- include "gpu.policyFlags" . | nindent 12 }}
            - --harmless-xids={{ join "," .Values.health.harmlessXids }}
            - --heal-after-seconds={{ include "gpu.healAfterSeconds" . }}
            - --context-margin-mib={{ int .Values.health.contextMarginMib }}
            - {{ print "--cgpu-hook=" .Values.cgpu.hook | quote }}
            - --cgpu-mix-strategies={{ .Values.cgpu.mixStrategies }}
            {{- if not (kindIs "invalid" .Values.cgpu.policy) }}
            - --cgpu-policy={{ .Values.cgpu.policy }}
            {{- end }}
            {{- if not .Values.sharing.hardLimits }}
            - --hard-limits=false
            {{- end }}
            {{- range .Values.plugin.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            {{- range .Values.node.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          {{- include "gpu.probes" . | nindent 10 }}
          {{- include "gpu.livenessProbe" . | nindent 10 }}
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0}
          resources: {{ toJson .Values.plugin.resources }}
          volumeMounts:
            - {name: plugin, mountPath: {{ print $kubelet "/plugins/gpu.nvidia.com" | quote }}}
            - {name: registry, mountPath: {{ print $kubelet "/plugins_registry" | quote }}}
            - {name: cdi, mountPath: /var/run/cdi}
            - {name: metrics, mountPath: /metrics, readOnly: true}
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            {{- include "gpu.nodeMounts" . | nindent 12 }}
      volumes:
        - name: plugin
          hostPath: {path: {{ print $kubelet "/plugins/gpu.nvidia.com" | quote }}, type: DirectoryOrCreate}
        - name: registry
          hostPath: {path: {{ print $kubelet "/plugins_registry" | quote }}, type: DirectoryOrCreate}
        - name: cdi
          hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}
        - name: metrics
          secret: {secretName: {{ include "gpu.fullname" . }}-metrics, optional: true}
        - name: host
          hostPath: {path: /}
        {{- include "gpu.nodeVolumes" . | nindent 8 }}
