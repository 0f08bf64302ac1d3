# Tenants' commands ask the controller here, through the API server. It answers only about a namespace
# whose GpuStanding the caller can read.
apiVersion: v1
kind: Service
metadata:
  {{- include "gpu.metadata" (list $ "tenants") | nindent 2 }}
spec:
  selector:
    {{- include "gpu.selector" (list $ "controller") | nindent 4 }}
  ports:
    - {port: 80, targetPort: 8080}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpu.metadata" (list $ "tenants") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [services/proxy], resourceNames: [{{ include "gpu.fullname" . }}-tenants], verbs: [get]}
  # The lease tells whether what the controller has published is current.
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpu-dra-controller], verbs: [get]}
{{- with .Values.rbac.sizeReaders }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpu.metadata" (list $ "tenants") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "gpu.fullname" $ }}-tenants}
subjects: {{ toJson . }}
{{- end }}
