{{- define "gpu.name" -}}
{{- default .Chart.Name .Values.nameOverride | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* Short enough to leave room for each object's suffix. */}}
{{- define "gpu.fullname" -}}
{{- $name := include "gpu.name" . }}
{{- $joined := ternary .Release.Name (printf "%s-%s" .Release.Name $name) (contains $name .Release.Name) }}
{{- default $joined .Values.fullnameOverride | replace "." "-" | trunc 45 | trimSuffix "-" }}
{{- end }}

{{/* These take (list $ component). */}}
{{- define "gpu.selector" -}}
{{- $ := first . -}}
app.kubernetes.io/name: {{ include "gpu.name" $ | quote }}
app.kubernetes.io/instance: {{ $.Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "gpu.clusterMetadata" -}}
{{- $ := first . -}}
name: {{ include "gpu.fullname" $ }}-{{ last . }}
labels:
  {{- include "gpu.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{- define "gpu.metadata" -}}
namespace: {{ (first .).Release.Namespace | quote }}
{{ include "gpu.clusterMetadata" . }}
{{- end }}

{{- define "gpu.account" -}}
{{- $ := first . -}}
system:serviceaccount:{{ $.Release.Namespace }}:{{ include "gpu.fullname" $ }}-{{ last . }}
{{- end }}

{{- define "gpu.image" -}}
image: {{ printf "%s:%v" .Values.image.repository (default .Chart.AppVersion .Values.image.tag) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "gpu.probes" -}}
ports:
  - {name: http, containerPort: 8080}
startupProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 1
  failureThreshold: 120
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 3
  timeoutSeconds: 5
{{- end }}

{{- define "gpu.livenessProbe" -}}
livenessProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 20
  timeoutSeconds: 10
{{- end }}

{{- define "gpu.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "gpu.controllerPlacement" -}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.controller.nodeSelector }}
affinity: {{ toJson .Values.controller.affinity }}
tolerations: {{ toJson .Values.controller.tolerations }}
{{- end }}

{{- define "gpu.nodePlacement" -}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.node.nodeSelector }}
tolerations: {{ toJson .Values.node.tolerations }}
{{- if kindIs "map" .Values.node.affinity }}
affinity: {{ toJson .Values.node.affinity }}
{{- else if not .Values.node.nodeSelector }}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        {{- range list "nvidia.com/gpu.present" "feature.node.kubernetes.io/pci-10de.present" "feature.node.kubernetes.io/pci-0302_10de.present" "cloud.google.com/gke-accelerator" "aliyun.accelerator/nvidia_name" }}
        - matchExpressions: [{key: {{ . }}, operator: Exists}]
        {{- end }}
        - matchExpressions: [{key: k8s.amazonaws.com/accelerator, operator: Exists}]
        {{- range list "kubernetes.azure.com/accelerator" "karpenter.k8s.aws/instance-gpu-manufacturer" "eks.amazonaws.com/instance-gpu-manufacturer" }}
        - matchExpressions: [{key: {{ . }}, operator: In, values: [nvidia]}]
        {{- end }}
{{- end }}
{{- end }}

{{/* What the plugin and the MPS supervisor both mount. */}}
{{- define "gpu.nodeMounts" -}}
- {name: driver-root, mountPath: /driver-root, readOnly: true, mountPropagation: HostToContainer}
- {name: mps, mountPath: /run/gpu-dra/mps, mountPropagation: Bidirectional}
{{- range .Values.node.extraVolumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/*
A driver container, such as the GPU Operator's, mounts a new tree under /run each time it starts.
Only a pod that has the parent folder sees the new one.
*/}}
{{- define "gpu.driverVolume" -}}
{{- $replaced := hasPrefix "/run/" .Values.driverRoot }}
{{- ternary (dir (clean .Values.driverRoot)) .Values.driverRoot $replaced }}
{{- end }}

{{- define "gpu.driverFlags" -}}
{{- $below := trimPrefix (clean (include "gpu.driverVolume" .)) (clean .Values.driverRoot) -}}
- {{ print "--driver-root=/driver-root" $below | quote }}
- {{ print "--host-driver-root=" .Values.driverRoot | quote }}
{{- end }}

{{- define "gpu.nodeVolumes" -}}
- name: driver-root
  hostPath: {path: {{ include "gpu.driverVolume" . | quote }}, type: DirectoryOrCreate}
- name: mps
  hostPath: {path: /run/gpu-dra/mps, type: DirectoryOrCreate}
{{- range .Values.node.extraVolumes }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "gpu.policyFlags" -}}
- --allocator={{ .Values.allocator }}
- --default-mps-scope={{ .Values.sharing.defaultMpsScope }}
- --allow-cluster-scope={{ .Values.sharing.allowClusterScope }}
{{- end }}

{{/* A number, or "never" for null. */}}
{{- define "gpu.healAfterSeconds" -}}
{{- $seconds := .Values.health.evictAfterSeconds }}
{{- ternary "never" (int $seconds) (kindIs "invalid" $seconds) }}
{{- end }}

{{- define "gpu.ownsCertificate" -}}
{{- ternary "true" "" (and .Values.webhook.enabled (not .Values.webhook.certManager.enabled)) }}
{{- end }}

{{/*
The data of the Secret that release 0.1.0 made, as JSON. Where that is installed it stays in use, as
the API server could not call the old replicas during an upgrade or a rollback with another.
*/}}
{{- define "gpu.storedCertificate" -}}
{{- $secret := lookup "v1" "Secret" .Release.Namespace (print (include "gpu.fullname" .) "-webhook") }}
{{- if eq (dig "metadata" "labels" "app.kubernetes.io/managed-by" "" $secret) "Helm" }}
{{- toJson $secret.data }}
{{- end }}
{{- end }}

{{- define "gpu.certificateSecret" -}}
{{- include "gpu.fullname" . }}-{{ if include "gpu.storedCertificate" . }}webhook{{ else }}certificate{{ end }}
{{- end }}

{{/* Its kind, or nothing. The whole block may be set to null. */}}
{{- define "gpu.autoscaler" -}}
{{- $kind := default "none" (.Values.autoscaler).kind }}
{{- ternary "" $kind (eq $kind "none") }}
{{- end }}

{{/* It takes (list $ type), where the type of device is gpu or mig. */}}
{{- define "gpu.classSelectors" -}}
selectors:
  - cel:
      expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == '{{ last . }}'
  {{- if eq (first .).Values.allocator "scheduler" }}
  # The devices that cluster-autoscaler makes up for a group with no nodes lack this attribute.
  - cel:
      expression: "!has(device.attributes['gpu.nvidia.com'].allocator) || device.attributes['gpu.nvidia.com'].allocator == 'scheduler'"
  {{- else }}
  # This is false for kube-scheduler, which so leaves the devices alone.
  - cel:
      expression: device.attributes['gpu.nvidia.com'].allocator == 'scheduler'
  {{- end }}
{{- end }}
