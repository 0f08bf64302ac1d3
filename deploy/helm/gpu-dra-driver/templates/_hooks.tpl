{{/*
What every hook has. It takes (list hook name path flag...), where a flag is one of:
  closed      the object is refused while the webhook is down
  writes      it may make templates
  translated  only for the namespaces in which translation is on
*/}}
{{- define "gpu.hook" -}}
{{- $hook := first . }}
{{- $flags := slice . 3 -}}
- name: {{ index . 1 }}.gpu.resource.nvidia.com
  admissionReviewVersions: [v1]
  sideEffects: {{ ternary "NoneOnDryRun" "None" (has "writes" $flags) }}
  failurePolicy: {{ ternary "Fail" "Ignore" (has "closed" $flags) }}
  timeoutSeconds: 5
  clientConfig:
    service: {name: {{ $hook.service }}, namespace: {{ $hook.root.Release.Namespace | quote }}, path: {{ index . 2 }}}
    {{- with $hook.authority }}
    caBundle: {{ . }}
    {{- end }}
  {{- if has "translated" $flags }}
  namespaceSelector:
    matchExpressions:
      {{- if $hook.root.Values.translate.everywhere }}
      - {key: gpu.resource.nvidia.com/translate, operator: NotIn, values: ["false"]}
      {{- else }}
      - {key: gpu.resource.nvidia.com/translate, operator: In, values: ["true"]}
      {{- end }}
  {{- end }}
{{- end }}

{{/* These two are tests in CEL. They take (list $ pod), where pod is the expression of a pod or its template. */}}
{{- define "gpu.hasForeignResource" -}}
{{- $foreign := (first .).Files.Get "files/foreign-names.json" | fromJson -}}
({{ last . }}.spec.containers + {{ last . }}.spec.?initContainers.orValue([])).exists(c, [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(amounts, amounts.exists(name, name.matches(r'{{ $foreign.resources }}'))))
{{- end }}

{{- define "gpu.asksInForeignAnnotation" -}}
{{- $foreign := (first .).Files.Get "files/foreign-names.json" | fromJson -}}
{{ last . }}.?metadata.?annotations.orValue({}).exists(key, {{ toJson $foreign.askingPrefixes }}.exists(prefix, key.startsWith(prefix)))
{{- end }}

{{/* The API server calls them in this order. */}}
{{- define "gpu.mutatingHooks" -}}
{{- $root := .root }}
{{- $forScheduler := eq $root.Values.allocator "scheduler" }}
{{- $foreign := $root.Files.Get "files/foreign-names.json" | fromJson }}
{{- $newPods := `[{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]` }}
{{- $annotations := "object.metadata.?annotations.orValue({})" }}
{{- if $forScheduler }}
{{ include "gpu.hook" (list . "rewrite" "/rewrite-claims") }}
  # On UPDATE too, so that applying the same manifest again does not try to undo it.
  rules:
    - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [resourceclaims]}
  matchConditions:
    - name: has-our-config-or-a-size
      expression: >-
        object.spec.?devices.?config.orValue([]).exists(c, c.?opaque.?driver.orValue('') == 'gpu.nvidia.com') ||
        'gpu.resource.nvidia.com/gpu' in {{ $annotations }} ||
        object.spec.?devices.?requests.orValue([]).exists(r, (has(r.exactly) ? [r.exactly] : r.?firstAvailable.orValue([]))
        .exists(o, o.?deviceClassName.orValue('') in {{ keys (default dict $root.Values.sizes) | sortAlpha | toJson }}))
    - name: spec-is-new
      expression: request.operation == 'CREATE' || object.spec != oldObject.spec
{{- end }}
# It is among the mutating ones because only they see a field that the server is about to drop.
{{ include "gpu.hook" (list . "capacity" "/check-capacity") }}
  rules:
    - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE], resources: [resourceclaims, resourceclaimtemplates]}
  matchConditions:
    {{- if not $forScheduler }}
    - name: not-made-from-a-template
      expression: "!('resource.kubernetes.io/pod-claim-name' in {{ $annotations }})"
    {{- end }}
    - name: asks-for-capacity
      expression: >-
        dyn(object).spec.?spec.orValue(dyn(object).spec).?devices.?requests.orValue([]).exists(r,
        r.?exactly.?capacity.hasValue() || r.?firstAvailable.orValue([]).exists(o, has(o.capacity)))
{{ include "gpu.hook" (list . "gate" "/gate-pods") }}
  rules: {{ $newPods }}
  matchConditions:
    - name: has-claims
      expression: has(object.spec.resourceClaims) && !has(object.spec.nodeName)
# This one and the next fail closed, because the pod would start with no GPU.
{{ include "gpu.hook" (list . "annotation" "/serve-pods" "closed" "writes") }}
  rules: {{ $newPods }}
  matchConditions:
    - name: has-the-annotation
      expression: "'gpu.resource.nvidia.com/gpu' in {{ $annotations }}"
{{ include "gpu.hook" (list . "translate-annotations" "/translate-pods" "closed" "writes" "translated") }}
  rules: {{ $newPods }}
  matchConditions:
    - name: asks-in-an-annotation
      expression: {{ include "gpu.asksInForeignAnnotation" (list $root "object") | quote }}
{{ include "gpu.hook" (list . "translate" "/translate-pods" "writes" "translated") }}
  rules: {{ $newPods }}
  matchConditions:
    - name: asks-for-a-gpu
      expression: {{ include "gpu.hasForeignResource" (list $root "object") | quote }}
{{- if not $forScheduler }}
# It fails closed, because a member without the gate would start without the rest of its gang.
{{ include "gpu.hook" (list . "gangs" "/gate-pods" "closed") }}
  rules: {{ $newPods }}
  matchConditions:
    - name: is-in-a-gang
      expression: "'gpu.resource.nvidia.com/gang-size' in {{ $annotations }}"
{{- end }}
# It lets a pod's manifest be applied again, and refuses a change to what the pod asked for.
{{ include "gpu.hook" (list . "keep" "/keep-pods") }}
  rules:
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
  matchConditions:
    - name: undoes-our-changes
      expression: >-
        object.metadata.?annotations[?'gpu.resource.nvidia.com/gpu'] != oldObject.metadata.?annotations[?'gpu.resource.nvidia.com/gpu'] ||
        has(oldObject.spec.resourceClaims) && (
        oldObject.spec.?tolerations.orValue([]).exists(t, !(t in object.spec.?tolerations.orValue([]))) ||
        'gpu.resource.nvidia.com/translated' in oldObject.metadata.?annotations.orValue({}) && (
        object.spec.containers != oldObject.spec.containers ||
        object.spec.?initContainers != oldObject.spec.?initContainers ||
        object.spec.?resourceClaims != oldObject.spec.?resourceClaims ||
        [{{ $annotations }}, oldObject.metadata.annotations].exists(all, all.exists(key,
        object.metadata.?annotations[?key] != oldObject.metadata.annotations[?key] &&
        (key == 'gpu.resource.nvidia.com/container' || key.matches(r'{{ $foreign.annotations }}'))))))
{{- end }}

{{- define "gpu.validatingHooks" -}}
{{- $root := .root }}
{{- $annotations := "object.metadata.?annotations.orValue({})" }}
{{- /* A pod itself, or the template of a workload's pods. */}}
{{- $pod := "dyn(object).spec.?jobTemplate.?spec.?template.or(dyn(object).spec.?template).orValue(dyn(object))" }}
{{- $pods := `{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}` }}
{{- $workloads := `{apiGroups: ["", apps, batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deployments, statefulsets, daemonsets, replicasets, replicationcontrollers, jobs, cronjobs]}` }}
{{- $notADeployments := "request.resource.resource != 'replicasets' || !has(object.metadata.ownerReferences)" }}
{{- include "gpu.hook" (list . "validate" "/validate") }}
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
    {{- if eq $root.Values.allocator "controller" }}
    # A claim made from a template was checked as that template. Refusing it would leave
    # its pod with no claim and no reason.
    - name: not-made-from-a-template
      expression: "!('resource.kubernetes.io/pod-claim-name' in {{ $annotations }})"
    {{- end }}
    - name: has-our-config-or-asks-for-vfio
      expression: >-
        request.resource.group != 'resource.k8s.io' || 'gpu.resource.nvidia.com/asks-capacity' in {{ $annotations }} ||
        dyn(object).spec.?config.or(dyn(object).spec.?devices.?config).or(dyn(object).spec.?spec.?devices.?config)
        .orValue([]).exists(c, c.?opaque.?driver.orValue('') == 'gpu.nvidia.com') ||
        dyn(object).spec.?spec.orValue(dyn(object).spec).?devices.?requests.orValue([]).exists(r,
        (has(r.exactly) ? [r.exactly] : r.?firstAvailable.orValue([])).exists(o, o.?deviceClassName.orValue('') == 'vfio.gpu.nvidia.com'))
{{ include "gpu.hook" (list . "check-annotation" "/check-annotation") }}
  rules: [{{ $pods }}, {{ $workloads }}]
  matchConditions:
    - {name: not-made-by-a-deployment, expression: {{ quote $notADeployments }}}
    - name: has-something-like-the-annotation
      expression: >-
        [{{ $annotations }}, {{ $pod }}.?metadata.?annotations.orValue({}), {{ $pod }}.?metadata.?labels.orValue({})]
        .exists(all, all.exists(key, key.matches('(?i)^gpu[^/]*nvidia[^/]*/(gp|gu|pg|con)')))
{{ include "gpu.hook" (list . "check-translation" "/check-translation" "translated") }}
  rules: [{{ $workloads }}]
  matchConditions:
    - {name: not-made-by-a-deployment, expression: {{ quote $notADeployments }}}
    - name: asks-for-a-gpu
      expression: {{ print (include "gpu.hasForeignResource" (list $root $pod)) " || " (include "gpu.asksInForeignAnnotation" (list $root $pod)) | quote }}
{{- if eq $root.Values.allocator "controller" }}
# It fails closed, because an owner would replace such a pod as fast as the controller evicted it.
{{ include "gpu.hook" (list . "join" "/check-join" "closed") }}
  rules: [{{ $pods }}]
  matchConditions:
    - name: has-a-node-and-names-a-claim
      expression: has(object.spec.nodeName) && object.spec.?resourceClaims.orValue([]).exists(c, has(c.resourceClaimName))
{{- end }}
{{ include "gpu.hook" (list . "queue" "/check-queue") }}
  rules:
    - {{ $pods }}
    - apiGroups: [apps, batch, jobset.x-k8s.io, leaderworkerset.x-k8s.io, ray.io, kubeflow.org, trainer.kubeflow.org, sparkoperator.k8s.io, workload.codeflare.dev]
      apiVersions: ["*"]
      operations: [CREATE, UPDATE]
      resources: [deployments, statefulsets, jobs, cronjobs, jobsets, leaderworkersets, rayclusters, rayjobs, rayservices, jaxjobs, mpijobs, paddlejobs, pytorchjobs, tfjobs, xgboostjobs, trainjobs, sparkapplications, appwrappers]
  matchConditions:
    - name: is-in-a-kueue-queue
      expression: >-
        'kueue.x-k8s.io/queue-name' in dyn(object).?spec.?jobTemplate.orValue(dyn(object)).?metadata.?labels.orValue({})
# For what the last one misses, such as a TrainJob's runtime. It fails closed, as it refuses all that it is sent.
{{ include "gpu.hook" (list . "queued-workload" "/check-queue" "closed") }}
  rules: [{apiGroups: [kueue.x-k8s.io], apiVersions: ["*"], operations: [CREATE], resources: [workloads]}]
  matchConditions:
    - name: has-the-annotation
      expression: >-
        dyn(object).?spec.?podSets.orValue([]).exists(s, 'gpu.resource.nvidia.com/gpu' in s.?template.?metadata.?annotations.orValue({}))
# It only warns, of a /dev/shm that MPS will replace.
{{ include "gpu.hook" (list . "warn" "/warn-pods") }}
  rules: [{{ $pods }}, {{ $workloads }}]
  matchConditions:
    - {name: not-made-by-a-deployment, expression: {{ quote $notADeployments }}}
    - name: has-claims-and-its-own-shm
      expression: >-
        [{{ $pod }}.spec].exists(spec, has(spec.resourceClaims) && (spec.?hostIPC.orValue(false) ||
        (spec.containers + spec.?initContainers.orValue([])).exists(c,
        c.?volumeMounts.orValue([]).exists(m, m.mountPath.contains('dev/shm')))))
{{- end }}
