{{- $kind := include "gpu.autoscaler" . }}
{{- if and (.Values.autoscaler).consolidate (not $kind) }}
{{- fail "autoscaler.consolidate needs autoscaler.kind, or nothing would remove the emptied nodes" }}
{{- end }}
{{- if $kind }}
{{- if ne .Values.allocator "controller" }}
{{- fail "autoscaler.kind needs allocator=controller; with kube-scheduler allocating, the autoscaler reads the claims itself" }}
{{- end }}
{{- $name := printf "%s-placeholder" (include "gpu.fullname" .) }}
{{- $account := include "gpu.account" (list $ "controller") }}
# Placeholders have this class, since cluster-autoscaler ignores pods of a low default priority.
# It also owns them, so that none is left once the chart stops asking for nodes.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  {{- include "gpu.clusterMetadata" (list $ "placeholder") | nindent 2 }}
value: 0
preemptionPolicy: Never
description: For the pods that stand for GPU nodes, and never run.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpu.metadata" (list $ "placeholder") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpu.metadata" (list $ "placeholder") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "gpu.fullname" $ }}-controller, namespace: {{ $.Release.Namespace | quote }}}
---
# Pods in this namespace may be privileged, so the right to make one would give the controller every node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "gpu.clusterMetadata" (list $ "placeholder") | nindent 2 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, DELETE], resources: [pods]}
  matchConditions:
    - name: is-the-controller
      expression: request.userInfo.username == {{ quote $account }}
  variables:
    - name: before
      expression: dyn(oldObject)
    - name: after
      expression: dyn(object)
  validations:
    - expression: >-
        request.operation != 'CREATE' ||
        (variables.after.spec.schedulerName == 'gpu-dra-placeholder' && !has(variables.after.spec.nodeName))
      message: the GPU controller may make only placeholders, which have the schedulerName gpu-dra-placeholder and no nodeName
    # Even if somebody were to bind one by hand, it would get nothing of its node. Other webhooks
    # may add plain variables, as AKS does for a proxy.
    - expression: >-
        request.operation != 'CREATE' || [variables.after.spec].all(s,
        !s.?automountServiceAccountToken.orValue(true) &&
        !has(s.volumes) && !has(s.initContainers) && !has(s.resourceClaims) &&
        !s.?hostNetwork.orValue(false) && !s.?hostPID.orValue(false) && !s.?hostIPC.orValue(false) &&
        s.containers.all(c, !has(c.command) && !has(c.args) && !has(c.envFrom) &&
        c.?env.orValue([]).all(variable, !has(variable.valueFrom)) &&
        !c.?securityContext.?privileged.orValue(false) && !c.?securityContext.?capabilities.?add.hasValue()))
      message: a placeholder may have no token, volume, claim, command, privilege, or variable from another object
    # A borrower's pod is deleted once its disruption budget has run out.
    - expression: >-
        request.operation != 'DELETE' || variables.before.spec.schedulerName == 'gpu-dra-placeholder' ||
        has(variables.before.spec.resourceClaims)
      message: the GPU controller may delete only placeholders, and pods that have claims
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "gpu.clusterMetadata" (list $ "placeholder") | nindent 2 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
