{{- $policies := list "own-node" "own-condition" "own-marks" }}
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
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "gpu.clusterMetadata" (list $ "own-condition") | nindent 2 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}
  matchConditions:
    - name: is-the-controller
      expression: request.userInfo.username == {{ include "gpu.account" (list $ "controller") | quote }}
  validations:
    - expression: >-
        {{- range list "labels" "annotations" "ownerReferences" "finalizers" }}
        object.metadata.?{{ . }} == oldObject.metadata.?{{ . }} &&
        {{- end }}
        object.status.all(field, field == 'conditions' || field in oldObject.status) &&
        oldObject.status.all(field, field == 'conditions' || object.status[?field] == oldObject.status[?field]) &&
        object.status.?conditions.orValue([]).filter(c, c.type != 'GpuUnhealthy') ==
        oldObject.status.?conditions.orValue([]).filter(c, c.type != 'GpuUnhealthy')
      message: the GPU controller may change nothing of a node's status but the condition GpuUnhealthy
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "gpu.clusterMetadata" (list $ "own-marks") | nindent 2 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: is-the-controller
      expression: request.userInfo.username == {{ include "gpu.account" (list $ "controller") | quote }}
  variables:
    - {name: before, expression: dyn(oldObject)}
    - {name: after, expression: dyn(object)}
    - {name: taint, expression: "'gpu.resource.nvidia.com/has-room'"}
    - name: mayTaint
      expression: {{ .Values.scheduling.keepCpuForGpus | default false | toString | quote }}
    - name: mayLabel
      expression: {{ eq (include "gpu.autoscaler" .) "karpenter" | toString | quote }}
  validations:
    - expression: >-
        [variables.before.metadata].all(b, [variables.after.metadata].all(a,
        a.?annotations == b.?annotations && a.?ownerReferences == b.?ownerReferences && a.?finalizers == b.?finalizers &&
        a.?labels.orValue({}).all(key, variables.mayLabel && key == 'gpu.resource.nvidia.com/judged' || a.labels[?key] == b.?labels[?key]) &&
        b.?labels.orValue({}).all(key, key in a.?labels.orValue({})))) &&
        [variables.before.spec].all(b, [variables.after.spec].all(a,
        a.all(field, field == 'taints' || field in b) && b.all(field, field == 'taints' || a[?field] == b[?field]) &&
        a.?taints.orValue([]).filter(t, t.key != variables.taint) == b.?taints.orValue([]).filter(t, t.key != variables.taint) &&
        a.?taints.orValue([]).all(t, t in b.?taints.orValue([]) || variables.mayTaint && t.effect == 'PreferNoSchedule')))
      message: >-
        the GPU controller may change nothing of a node but the label gpu.resource.nvidia.com/judged under Karpenter,
        and the taint gpu.resource.nvidia.com/has-room under scheduling.keepCpuForGpus
{{- if include "gpu.ownsCertificate" . }}
{{- $policies = append $policies "own-authority" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "gpu.clusterMetadata" (list $ "own-authority") | nindent 2 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [admissionregistration.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]}
  matchConditions:
    - name: is-the-controller
      expression: request.userInfo.username == {{ include "gpu.account" (list $ "controller") | quote }}
  validations:
    - expression: >-
        object.webhooks.all(new, oldObject.webhooks.exists(old,
        {{- range list "rules" "matchConditions" "namespaceSelector" "objectSelector" "matchPolicy" "failurePolicy" "clientConfig.?service" "clientConfig.?url" }}
        new.?{{ . }} == old.?{{ . }} &&
        {{- end }}
        new.name == old.name))
      message: the GPU controller may not change what its webhook is called for, or where
{{- end }}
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
