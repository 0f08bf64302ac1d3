{{- $name := include "gpu.fullname" . }}
{{- range list "controller" "plugin" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpu.metadata" (list $ .) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "gpu.clusterMetadata" (list $ .) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-{{ . }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-{{ . }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpu.clusterMetadata" (list $ "controller") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods, nodes, namespaces, resourcequotas, persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch]
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
  - {apiGroups: [""], resources: [limitranges], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - apiGroups: [""]
    resources: [pods, pods/status]
    verbs: [patch]
  # For a borrower whose disruption budget has run out, and a pod that has skipped the gate.
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  - apiGroups: [""]
    resources: [pods/eviction, events]
    verbs: [create]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, list, watch]
  {{- if eq .Values.allocator "controller" }}
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [create, patch, update]
  # Kubernetes 1.36 asks for resourceclaims/binding to write an allocation.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status, resourceclaims/binding]
    verbs: [patch]
  {{- end }}
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, devicetaintrules, resourceslices]
    verbs: [get, list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaimtemplates]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [gpu.resource.nvidia.com]
    resources: [gpunodes, gpuclaimparameters, migdeviceclaimparameters, gpubudgets]
    verbs: [get, list, watch]
  - {apiGroups: [gpu.resource.nvidia.com], resources: [gpubudgets/status], verbs: [patch]}
  - {apiGroups: [gpu.resource.nvidia.com], resources: [gpustandings], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [scheduling.k8s.io], resources: [podgroups], verbs: [list, watch]}
  # A gang's owner says how many of its pods have succeeded, and which it has yet to make.
  # Jobs are watched for Kueue's time limit, which their pods lack.
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get]}
  # To keep a GpuNode's settings while its Node is away.
  - {apiGroups: [gpu.resource.nvidia.com], resources: [gpunodes], verbs: [patch, delete]}
  - {apiGroups: [gpu.resource.nvidia.com], resources: [gpunodes/status], verbs: [patch]}
  # Only autoscaling uses this, but Helm removes rights before it replaces pods. When autoscaling is
  # turned off, the old replicas find here that the class is gone, and make no more placeholders.
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], resourceNames: [{{ $name }}-placeholder], verbs: [get]}
  # Admission policies narrow these to one label, one taint and one condition, and to the hooks' caBundle.
  # The right stays when keepCpuForGpus is turned off, so that the taints can be taken away.
  - {apiGroups: [""], resources: [nodes, nodes/status], verbs: [patch]}
  {{- if include "gpu.ownsCertificate" . }}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    {{- $own := .Files.Get "files/own-names.json" | fromJson }}
    resourceNames: [{{ $name }}-webhook, {{ $own.first }}{{ $name }}-webhook, {{ $own.last }}{{ $name }}-webhook]
    verbs: [get, patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpu.metadata" (list $ "controller") | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpu-dra-controller], verbs: [get, patch]}
  # For an autoscaler's answers. It stays when autoscaling is turned off, as the old replicas still read them.
  - {apiGroups: [""], resources: [events], verbs: [list, watch]}
  # It asks the plugins what a tenant's pods use.
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  - {apiGroups: [apps], resources: [daemonsets, controllerrevisions], verbs: [list, watch]}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ $name }}-metrics{{ if include "gpu.ownsCertificate" . }}, {{ include "gpu.certificateSecret" . }}{{ end }}]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpu.metadata" (list $ "controller") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-controller}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-controller, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpu.clusterMetadata" (list $ "plugin") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [gpu.resource.nvidia.com], resources: [gpunodes], verbs: [list, watch, create]}
  - {apiGroups: [gpu.resource.nvidia.com], resources: [gpunodes/status], verbs: [patch]}
---
# For listing the named sizes, which are DeviceClasses.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpu.clusterMetadata" (list $ "sizes") | nindent 2 }}
rules:
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [get, list]}
{{- with .Values.rbac.sizeReaders }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "gpu.clusterMetadata" (list $ "sizes") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-sizes}
subjects: {{ toJson . }}
{{- end }}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
# Lets those who may {{ $role }} a namespace do so for its parameters too.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpu.clusterMetadata" (list $ $role) | nindent 2 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [gpu.resource.nvidia.com]
    resources: [gpuclaimparameters, migdeviceclaimparameters]
    verbs: [{{ $verbs }}]
  {{- if eq $role "view" }}
  - {apiGroups: [gpu.resource.nvidia.com], resources: [gpustandings], verbs: [{{ $verbs }}]}
  {{- end }}
{{- end }}
