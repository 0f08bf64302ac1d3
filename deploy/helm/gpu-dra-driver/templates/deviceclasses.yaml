{{- range list "gpu" "mig" }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ . }}.nvidia.com
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == '{{ . }}'
    # False for kube-scheduler, which so leaves these devices to the controller.
    - cel:
        expression: device.attributes['gpu.nvidia.com'].allocator == 'scheduler'
{{- end }}
