{{- define "gpu.monitoringMetadata" -}}
{{ include "gpu.metadata" . }}
{{- with (first .).Values.monitoring.labels }}
{{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
---
# Metrics name tenants' pods, so a scraper has to send this Secret's token. The controller makes one.
apiVersion: v1
kind: Secret
metadata:
  {{- include "gpu.metadata" (list $ "metrics") | nindent 2 }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "gpu.monitoringMetadata" (list $ "metrics") | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [controller, plugin]}
  podMetricsEndpoints:
    # The namespace and pod labels are the tenants', not our own pods'.
    - port: http
      honorLabels: true
      authorization:
        credentials: {name: {{ include "gpu.fullname" . }}-metrics, key: token}
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpu.monitoringMetadata" (list $ "alerts") | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpu.monitoringMetadata" (list $ "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  gpu-sharing.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
