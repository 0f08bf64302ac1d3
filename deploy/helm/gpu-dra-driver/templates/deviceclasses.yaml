{{- if and (eq .Values.sharing.defaultMpsScope "Team") (eq .Values.allocator "scheduler") }}
{{- fail "sharing.defaultMpsScope=Team needs allocator=controller" }}
{{- end }}
{{- $installed := (lookup "resource.k8s.io/v1" "DeviceClass" "" "gpu.nvidia.com") }}
{{- $allocator := dig "metadata" "annotations" "gpu.resource.nvidia.com/allocator" .Values.allocator $installed }}
{{- if ne $allocator .Values.allocator }}
{{- range $claim := (lookup "resource.k8s.io/v1" "ResourceClaim" "" "").items }}
{{- range dig "status" "allocation" "devices" "results" list $claim }}
{{- if eq .driver "gpu.nvidia.com" }}
{{- fail (printf "allocator cannot change while claims hold GPUs, as %s/%s does; delete the pods that `kubectl gpu list` shows first" $claim.metadata.namespace $claim.metadata.name) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- if and .Values.extendedResourceName (ne .Values.allocator "scheduler") }}
{{- fail "extendedResourceName needs allocator=scheduler; with the controller allocating, use translate.everywhere" }}
{{- end }}
{{- if and .Values.scheduling.movableByDefault (eq .Values.allocator "scheduler") }}
{{- fail "scheduling.movableByDefault needs allocator=controller" }}
{{- end }}
{{- if and .Values.scheduling.keepCpuForGpus (eq .Values.allocator "scheduler") }}
{{- fail "scheduling.keepCpuForGpus needs allocator=controller" }}
{{- end }}
{{- range list "gpu" "mig" }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ . }}.nvidia.com
  annotations:
    gpu.resource.nvidia.com/allocator: {{ $.Values.allocator }}
    gpu.resource.nvidia.com/version: {{ $.Chart.AppVersion | quote }}
    gpu.resource.nvidia.com/tenant-service: {{ $.Release.Namespace }}/{{ include "gpu.fullname" $ }}-tenants
    # For `kubectl gpu fit`, which has to decide as the controller does, and for `doctor`.
    gpu.resource.nvidia.com/installed-with: {{ pick $.Values "allocator" "tolerationKey" "sharing" "scheduling" "autoscaler" "translate" | toJson | quote }}
spec:
  {{- if and (eq . "gpu") $.Values.extendedResourceName }}
  extendedResourceName: {{ quote $.Values.extendedResourceName }}
  {{- end }}
  {{- include "gpu.classSelectors" (list $ .) | nindent 2 }}
{{- end }}
{{- range $name, $size := .Values.sizes }}
{{- if has $name (list "gpu.nvidia.com" "mig.nvidia.com") }}
{{- fail (printf "sizes: %s is one of the driver's own classes; choose another name" $name) }}
{{- end }}
{{- if and $size.suspend (eq $.Values.allocator "scheduler") }}
{{- fail (printf "sizes.%s.suspend needs allocator=controller" $name) }}
{{- end }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ quote $name }}
  labels: {gpu.resource.nvidia.com/size: "true"}
  annotations:
    gpu.resource.nvidia.com/description: {{ default "" $size.description | quote }}
    {{- if hasKey $size "suspend" }}
    gpu.resource.nvidia.com/suspend: {{ quote $size.suspend }}
    {{- end }}
spec:
  {{- /* The controller chooses a GPU to make an instance on. kube-scheduler chooses the instance. */}}
  {{- include "gpu.classSelectors" (list $ (ternary "mig" "gpu" (and (hasKey $size.parameters "mig") (eq $.Values.allocator "scheduler")))) | nindent 2 }}
  config:
    - opaque:
        driver: gpu.nvidia.com
        parameters: {apiVersion: gpu.resource.nvidia.com/v1alpha1, kind: GpuClaimParameters, spec: {{ toJson $size.parameters }}}
{{- end }}
