{{- $checks := dict "check-unused" "pre-delete" "check-serving" "test" }}
{{- if .Values.webhook.enabled }}
{{- $_ := set $checks "check-webhook" "test" }}
{{- end }}
{{- range $check, $hook := $checks }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "gpu.metadata" (list $ $check) | nindent 2 }}
  annotations:
    helm.sh/hook: {{ $hook }}
    helm.sh/hook-delete-policy: before-hook-creation{{ if eq $hook "pre-delete" }},hook-succeeded{{ end }}
    helm.sh/hook-output-log-policy: hook-failed
spec:
  restartPolicy: Never
  serviceAccountName: {{ include "gpu.fullname" $ }}-controller
  {{- include "gpu.controllerPlacement" $ | nindent 2 }}
  containers:
    - name: check
      {{- include "gpu.image" $ | nindent 6 }}
      command: [gpu-dra-controller, {{ $check }}]
      args:
        - --namespace={{ $.Release.Namespace }}
        - --rollback-to={{ $.Release.Name }} {{ $.Release.Revision }}
      {{- include "gpu.unprivileged" $ | nindent 6 }}
{{- end }}
