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
    - {name: https, port: 443, targetPort: {{ int .Values.webhook.port }}}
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
---
apiVersion: v1
kind: Secret
{{- with include "gpu.storedCertificate" . }}
{{- $authority = get (fromJson .) "ca.crt" }}
metadata:
  {{- include "gpu.metadata" (list $ "webhook") | nindent 2 }}
type: kubernetes.io/tls
data: {{ . }}
{{- else }}
# The controller fills it, and the hooks' caBundle. So the chart renders the same bytes each time.
metadata:
  {{- include "gpu.metadata" (list $ "certificate") | nindent 2 }}
{{- end }}
{{- end }}

{{- /* The configurations are here because they need the authority that is read above. */}}
{{- $hook := dict "root" $ "service" $name "authority" $authority }}
{{- $own := .Files.Get "files/own-names.json" | fromJson }}
{{- /* The API server calls mutating webhooks in the order of these names. */}}
{{- $prefixes := dict "gpu.firstHooks" $own.first "gpu.mutatingHooks" "" "gpu.lastHooks" $own.last "gpu.validatingHooks" "" }}
{{- range $hooks, $prefix := $prefixes }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: {{ ternary "Validating" "Mutating" (eq $hooks "gpu.validatingHooks") }}WebhookConfiguration
metadata:
  {{- include "gpu.clusterMetadata" (list $ "webhook") | trimPrefix "name: " | print "name: " $prefix | nindent 2 }}
  annotations:
    # AKS would rewrite each namespaceSelector, and the next upgrade would conflict with that.
    admissions.enforcer/disabled: "true"
    {{- if $certManager.enabled }}
    cert-manager.io/inject-ca-from: "{{ $.Release.Namespace }}/{{ $name }}"
    {{- end }}
webhooks:
  {{- include $hooks $hook | nindent 2 }}
{{- end }}
{{- end }}
