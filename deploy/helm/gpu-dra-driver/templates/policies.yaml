{{- $policies := list "own-node" }}
{{- if eq .Values.allocator "controller" }}
{{- $policies = append $policies "one-allocator" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "gpu.clusterMetadata" (list $ "one-allocator") | nindent 2 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [resourceclaims/status]}
  matchConditions:
    - name: allocates
      expression: has(object.status.allocation) && !oldObject.?status.?allocation.hasValue()
  validations:
    - expression: >-
        request.userInfo.username == {{ include "gpu.account" (list $ "controller") | quote }} ||
        !object.status.allocation.?devices.?results.orValue([]).exists(r, r.driver == 'gpu.nvidia.com')
      message: only the GPU controller allocates devices of gpu.nvidia.com
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "gpu.clusterMetadata" (list $ "own-node") | nindent 2 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [resourceslices]}
      - {apiGroups: [gpu.resource.nvidia.com], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [gpunodes, gpunodes/status]}
  matchConditions:
    - name: is-the-plugin
      expression: request.userInfo.username == {{ include "gpu.account" (list $ "plugin") | quote }}
  variables:
    - name: node
      expression: request.userInfo.extra[?'authentication.kubernetes.io/node-name'][0].orValue('')
    - name: target
      expression: "dyn(request.operation == 'DELETE' ? oldObject : object)"
  validations:
    - expression: >-
        variables.node != '' && (request.resource.resource == 'gpunodes'
        ? variables.target.metadata.name == variables.node
        : variables.target.spec.?nodeName.orValue('') == variables.node && variables.target.spec.driver == 'gpu.nvidia.com')
      message: a GPU plugin may write only its own node's objects
{{- if not .Values.webhook.enabled }}
{{- $policies = append $policies "no-annotation" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "gpu.clusterMetadata" (list $ "no-annotation") | nindent 2 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  validations:
    - expression: "!('gpu.resource.nvidia.com/gpu' in object.metadata.?annotations.orValue({}))"
      message: the annotation gpu.resource.nvidia.com/gpu needs the GPU driver's webhook, which is off; pass the manifest through `kubectl gpu convert`
{{- end }}
{{- range $policies }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "gpu.clusterMetadata" (list $ .) | nindent 2 }}
spec:
  policyName: {{ include "gpu.fullname" $ }}-{{ . }}
  validationActions: [Deny]
{{- end }}
