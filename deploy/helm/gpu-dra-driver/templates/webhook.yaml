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

{{- $common := dict "admissionReviewVersions" (list "v1") "sideEffects" "None" "failurePolicy" "Ignore" "timeoutSeconds" 5 }}
{{- $label := "gpu.resource.nvidia.com/translate" }}
{{- $translated := dict "key" $label "operator" "In" "values" (list "true") }}
{{- if .Values.translate.everywhere }}
{{- $translated = dict "key" $label "operator" "NotIn" "values" (list "false") }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "gpu.clusterMetadata" (list $ "webhook") | nindent 2 }}
  {{- if $certManager.enabled }}
  annotations: {cert-manager.io/inject-ca-from: "{{ .Release.Namespace }}/{{ $name }}"}
  {{- end }}
webhooks:
  {{- if eq .Values.allocator "scheduler" }}
  - name: rewrite.gpu.resource.nvidia.com
    {{- toYaml $common | nindent 4 }}
    clientConfig:
      service: {name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}, path: /rewrite-claims}
      {{- with $authority }}
      caBundle: {{ . }}
      {{- end }}
    # On UPDATE too, so that applying the same manifest again does not try to undo it.
    rules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [resourceclaims]}
    matchConditions:
      - name: has-our-config
        expression: object.spec.?devices.?config.orValue([]).exists(c, c.?opaque.?driver.orValue('') == 'gpu.nvidia.com')
      - name: spec-is-new
        expression: request.operation == 'CREATE' || object.spec != oldObject.spec
  {{- end }}
  {{- range ternary (list "translate") (list "gate" "translate") (eq .Values.allocator "scheduler") }}
  - name: {{ . }}.gpu.resource.nvidia.com
    {{- toYaml $common | nindent 4 }}
    reinvocationPolicy: Never
    clientConfig:
      service: {name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}, path: /{{ . }}-pods}
      {{- with $authority }}
      caBundle: {{ . }}
      {{- end }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    {{- if eq . "gate" }}
    matchConditions:
      - name: has-claims
        expression: has(object.spec.resourceClaims) && !has(object.spec.nodeName)
    {{- else }}
    namespaceSelector:
      matchExpressions: [{{ toJson $translated }}]
    matchConditions:
      - name: asks-for-a-gpu
        expression: >-
          (object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
          [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(amounts,
          amounts.exists(name, name.matches(r'{{ $.Files.Get "files/resource-names.txt" | trim }}'))))
    {{- end }}
  {{- end }}
  {{- if eq .Values.allocator "controller" }}
  # It fails closed, because a member without the gate would start without the rest of its gang.
  - name: gangs.gpu.resource.nvidia.com
    {{- toYaml (merge (dict "failurePolicy" "Fail") $common) | nindent 4 }}
    reinvocationPolicy: Never
    clientConfig:
      service: {name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}, path: /gate-pods}
      {{- with $authority }}
      caBundle: {{ . }}
      {{- end }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    matchConditions:
      - name: is-in-a-gang
        expression: "'gpu.resource.nvidia.com/gang-size' in object.metadata.?annotations.orValue({})"
  {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "gpu.clusterMetadata" (list $ "webhook") | nindent 2 }}
  {{- if $certManager.enabled }}
  annotations: {cert-manager.io/inject-ca-from: "{{ .Release.Namespace }}/{{ $name }}"}
  {{- end }}
webhooks:
  - name: validate.gpu.resource.nvidia.com
    {{- toYaml $common | nindent 4 }}
    clientConfig:
      service: {name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}, path: /validate}
      {{- with $authority }}
      caBundle: {{ . }}
      {{- end }}
    rules:
      - apiGroups: [gpu.resource.nvidia.com]
        apiVersions: [v1alpha1]
        operations: [CREATE, UPDATE]
        resources: [gpuclaimparameters, migdeviceclaimparameters, gpubudgets]
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [resourceclaims, resourceclaimtemplates]
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [deviceclasses]
    matchConditions:
      {{- if eq .Values.allocator "controller" }}
      # A claim made from a template was checked as that template. Refusing it would leave
      # its pod with no claim and no reason.
      - name: not-made-from-a-template
        expression: "!('resource.kubernetes.io/pod-claim-name' in object.metadata.?annotations.orValue({}))"
      {{- end }}
      - name: has-our-config
        expression: >-
          request.resource.group != 'resource.k8s.io' ||
          dyn(object).spec.?config.or(dyn(object).spec.?devices.?config).or(dyn(object).spec.?spec.?devices.?config)
          .orValue([]).exists(c, c.?opaque.?driver.orValue('') == 'gpu.nvidia.com')
  {{- $template := dict "pods" "object.spec" "workloads" "object.spec.template.spec" "cronjobs" "object.spec.jobTemplate.spec.template.spec" }}
  {{- range $kind, $spec := $template }}
  # It only warns, of a /dev/shm that MPS will replace.
  - name: warn-{{ $kind }}.gpu.resource.nvidia.com
    {{- toYaml $common | nindent 4 }}
    clientConfig:
      service: {name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}, path: /warn-pods}
      {{- with $authority }}
      caBundle: {{ . }}
      {{- end }}
    rules:
      {{- if eq $kind "pods" }}
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      {{- else if eq $kind "workloads" }}
      - {apiGroups: [apps, batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deployments, statefulsets, daemonsets, jobs]}
      {{- else }}
      - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [cronjobs]}
      {{- end }}
    matchConditions:
      - name: has-claims-and-its-own-shm
        expression: >-
          has({{ $spec }}.resourceClaims) && ({{ $spec }}.?hostIPC.orValue(false) ||
          ({{ $spec }}.containers + {{ $spec }}.?initContainers.orValue([])).exists(c,
          c.?volumeMounts.orValue([]).exists(m, m.mountPath.contains('dev/shm'))))
  {{- end }}
{{- end }}
