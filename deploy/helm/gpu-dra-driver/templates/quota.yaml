{{- $classes := list }}
{{- range uniq (list .Values.controller.priorityClassName .Values.node.priorityClassName) }}
{{- if hasPrefix "system-" (default "" .) }}
{{- $classes = append $classes . }}
{{- end }}
{{- end }}
{{- if $classes }}
# Outside kube-system, GKE admits pods of these classes only where a quota covers them.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "gpu.metadata" (list $ "critical-pods") | nindent 2 }}
spec:
  hard: {pods: 100k}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: {{ toJson $classes }}}
{{- end }}
