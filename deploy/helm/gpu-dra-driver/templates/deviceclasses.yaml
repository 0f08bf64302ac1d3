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
{{- if and (.Values.scheduling).movableByDefault (eq .Values.allocator "scheduler") }}
{{- fail "scheduling.movableByDefault needs allocator=controller" }}
{{- end }}
{{- range list "gpu" "mig" }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ . }}.nvidia.com
  annotations: {gpu.resource.nvidia.com/allocator: {{ $.Values.allocator }}}
spec:
  {{- if and (eq . "gpu") $.Values.extendedResourceName }}
  extendedResourceName: {{ quote $.Values.extendedResourceName }}
  {{- end }}
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == '{{ . }}'
    # With allocator: controller this is false for kube-scheduler, which so leaves the devices alone.
    - cel:
        expression: device.attributes['gpu.nvidia.com'].allocator == 'scheduler'
{{- end }}
