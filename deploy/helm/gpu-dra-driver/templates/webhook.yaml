{{- if .Values.webhook.enabled }}
{{- $name := print (include "gpu.fullname" .) "-webhook" }}
{{- $host := printf "%s.%s.svc" $name .Release.Namespace }}
{{- $certManager := .Values.webhook.certManager }}
{{- $authority := "" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "gpu.metadata" (list $ "webhook") | nindent 2 }}
spec:
  selector:
    {{- include "gpu.selector" (list $ "controller") | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: 8443}
{{- if $certManager.enabled }}
{{- if not $certManager.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "gpu.metadata" (list $ "webhook") | nindent 2 }}
spec:
  selfSigned: {}
{{- end }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "gpu.metadata" (list $ "webhook") | nindent 2 }}
spec:
  secretName: {{ $name }}
  dnsNames: [{{ $host }}]
  issuerRef: {{ toJson (default (dict "name" $name) $certManager.issuerRef) }}
{{- else }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $data }}
{{- $ca := genCA "gpu-dra-driver" 3650 }}
{{- $pair := genSignedCert "gpu-dra-driver-webhook" nil (list $host) 3650 $ca }}
{{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) }}
{{- end }}
{{- $authority = get $data "ca.crt" }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "gpu.metadata" (list $ "webhook") | nindent 2 }}
type: kubernetes.io/tls
data: {{ toJson $data }}
{{- end }}

{{- /* The two configurations are here because they need the authority that is made above. */}}
{{- $hook := dict "root" $ "service" $name "authority" $authority }}
{{- range $kind, $hooks := dict "Mutating" "gpu.mutatingHooks" "Validating" "gpu.validatingHooks" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: {{ $kind }}WebhookConfiguration
metadata:
  {{- include "gpu.clusterMetadata" (list $ "webhook") | nindent 2 }}
  {{- if $certManager.enabled }}
  annotations: {cert-manager.io/inject-ca-from: "{{ $.Release.Namespace }}/{{ $name }}"}
  {{- end }}
webhooks:
  {{- include $hooks $hook | nindent 2 }}
{{- end }}
{{- end }}
