{{/*
What every hook has. It takes (list hook name path flag...), where a flag is one of:
  closed      the object is refused while the webhook is down
  again       it is called once more if another webhook changes the pod after it
  writes      it may make templates
  translated  only for the namespaces in which translation is on
  elsewhere   only for the others
*/}}
{{- define "gpu.hook" -}}
{{- $hook := first . }}
{{- $flags := slice . 3 -}}
- name: {{ index . 1 }}.gpu.resource.nvidia.com
  admissionReviewVersions: [v1]
  sideEffects: {{ ternary "NoneOnDryRun" "None" (has "writes" $flags) }}
  failurePolicy: {{ ternary "Fail" "Ignore" (has "closed" $flags) }}
  timeoutSeconds: 5
  {{- if has "again" $flags }}
  reinvocationPolicy: IfNeeded
  {{- end }}
  clientConfig:
    service: {name: {{ $hook.service }}, namespace: {{ $hook.root.Release.Namespace | quote }}, path: {{ index . 2 }}}
    {{- with $hook.authority }}
    caBundle: {{ . }}
    {{- end }}
  {{- $isOn := has "translated" $flags }}
  {{- if or $isOn (has "elsewhere" $flags) }}
  namespaceSelector:
    matchExpressions:
      {{- if $hook.root.Values.translate.everywhere }}
      - {key: gpu.resource.nvidia.com/translate, operator: {{ ternary "NotIn" "In" $isOn }}, values: ["false"]}
      {{- else }}
      - {key: gpu.resource.nvidia.com/translate, operator: {{ ternary "In" "NotIn" $isOn }}, values: ["true"]}
      {{- end }}
  {{- end }}
{{- end }}

{{/* These are tests in CEL. They take (list $ pod), where pod is the expression of a pod or its template. */}}
{{- define "gpu.hasForeignResource" -}}
{{- $foreign := (first .).Files.Get "files/foreign-names.json" | fromJson -}}
({{ last . }}.?spec.?containers.orValue([]) + {{ last . }}.?spec.?initContainers.orValue([])).exists(c, [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(amounts, amounts.exists(name, name.matches(r'{{ $foreign.resources }}'))))
{{- end }}

{{/* Translation leaves a zero where a LimitRange names the resource. */}}
{{- define "gpu.hasUnservedResource" -}}
{{ include "gpu.hasForeignResource" . | replace "amounts.exists(name, " "amounts.exists(name, amounts[name] != '0' && " }}
{{- end }}

{{- define "gpu.asksInForeignAnnotation" -}}
{{- $foreign := (first .).Files.Get "files/foreign-names.json" | fromJson -}}
{{ last . }}.?metadata.?annotations.orValue({}).exists(key, {{ toJson $foreign.askingPrefixes }}.exists(prefix, key.startsWith(prefix)))
{{- end }}

{{/* The same text as `outline_of` in the webhook builds, from the pod as it is now. */}}
{{- define "gpu.outline" -}}
(['gpu', 'container', 'gpu-type', 'placement', 'neighbours'].map(name, object.metadata.annotations[?('gpu.resource.nvidia.com/' + name)].orValue('')) +
[string(object.metadata.annotations[?'kubectl.kubernetes.io/default-container'].orValue('')),
string(size(object.metadata.annotations)), string(size(object.metadata.?labels.orValue({}))), string(object.spec.?nodeName.orValue(''))] +
object.spec.?resourceClaims.orValue([]).map(entry, entry.name + '=' + entry.?resourceClaimName.or(entry.?resourceClaimTemplateName).orValue('')) +
(object.spec.?initContainers.orValue([]) + object.spec.containers).map(c,
([string(c.name), string(size(c.?resources.?limits.orValue({})) + size(c.?resources.?requests.orValue({})))] +
c.?resources.?claims.orValue([]).map(use, use.name)).join(':'))).join(';')
{{- end }}

{{/*
They serve a pod as it was written, before another webhook can put a container first or replace its ask.
Those for annotations fail closed, because the pod would start with no GPU.
*/}}
{{- define "gpu.firstHooks" -}}
{{- $newPods := `[{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]` }}
{{- $inAnnotation := include "gpu.asksInForeignAnnotation" (list .root "object") }}
{{- include "gpu.hook" (list . "annotation" "/serve-pods" "closed" "again" "writes") }}
  rules: {{ $newPods }}
  matchConditions:
    - name: has-the-annotation
      expression: "'gpu.resource.nvidia.com/gpu' in object.metadata.?annotations.orValue({})"
{{ include "gpu.hook" (list . "translate-annotations" "/translate-pods" "closed" "writes" "translated") }}
  rules: {{ $newPods }}
  matchConditions:
    - {name: asks-in-an-annotation, expression: {{ quote $inAnnotation }}}
{{ include "gpu.hook" (list . "translate" "/translate-pods" "writes" "translated") }}
  rules: {{ $newPods }}
  matchConditions:
    - name: asks-for-a-gpu
      expression: {{ include "gpu.hasForeignResource" (list .root "object") | quote }}
{{- end }}

{{/*
They serve what other webhooks have asked for or undone since. The API server calls them in this order, and
calls again only those that it has called once. So `again` is called for every pod that has been served,
unless that is still as the hook `annotation` left it. That hook is then the one to be called again.
*/}}
{{- define "gpu.lastHooks" -}}
{{- $newPods := `[{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]` }}
{{- $annotations := "object.metadata.?annotations.orValue({})" }}
{{- $isServed := printf "('gpu.resource.nvidia.com/translated' in %s)" $annotations }}
{{- $isMadeByUs := "c.?resourceClaimName.orValue('').startsWith('gpu-translated-')" }}
{{- $isUngated := "!object.spec.?schedulingGates.orValue([]).exists(g, g.name == 'gpu.resource.nvidia.com/allocation')" }}
{{- include "gpu.hook" (list . "late-translate" "/translate-pods" "again" "writes" "translated") }}
  rules: {{ $newPods }}
  matchConditions:
    - name: has-come-to-ask-for-a-gpu
      expression: {{ printf "%s || !%s && %s" (include "gpu.hasUnservedResource" (list .root "object")) $isServed (include "gpu.asksInForeignAnnotation" (list .root "object")) | quote }}
{{ include "gpu.hook" (list . "again" "/serve-pods-again" "again" "writes") }}
  rules: {{ $newPods }}
  matchConditions:
    - name: has-asked
      expression: >-
        ['gpu', 'translated', 'served'].exists(name, 'gpu.resource.nvidia.com/' + name in {{ $annotations }}) ||
        object.spec.?resourceClaims.orValue([]).exists(c, {{ $isMadeByUs }})
    - name: may-have-changed
      expression: >-
        !('gpu.resource.nvidia.com/served' in {{ $annotations }}) || !has(object.spec.nodeName) && {{ $isUngated }} ||
        !object.metadata.annotations['gpu.resource.nvidia.com/served'].contains('"outline": "' +
        {{- include "gpu.outline" . | nindent 8 }} + '"')
# It is reached only if `again` was not, and then fails closed.
{{ include "gpu.hook" (list . "late-annotation" "/serve-pods" "closed" "writes") }}
  rules: {{ $newPods }}
  matchConditions:
    - name: has-got-the-annotation
      expression: "'gpu.resource.nvidia.com/gpu' in {{ $annotations }} && !{{ $isServed }}"
{{ include "gpu.hook" (list . "gate" "/gate-pods" "again") }}
  rules: {{ $newPods }}
  matchConditions:
    - name: has-claims-and-no-gate
      expression: has(object.spec.resourceClaims) && !has(object.spec.nodeName) && {{ $isUngated }}
{{ include "gpu.hook" (list . "limit" "/limit-pods") }}
  rules: {{ $newPods }}
  matchConditions:
    - name: may-start-unseen-with-a-time-limit
      {{- $hasLimit := printf "'gpu.resource.nvidia.com/max-runtime' in %s" $annotations }}
      {{- if eq .root.Values.allocator "controller" }}
      expression: "has(object.spec.resourceClaims) ? object.spec.resourceClaims.exists(c, has(c.resourceClaimName) && !{{ $isMadeByUs }}) : {{ $hasLimit }}"
      {{- else }}
      expression: >-
        {{ $hasLimit }} || has(object.spec.resourceClaims) && (
        object.metadata.?labels[?'kueue.x-k8s.io/max-exec-time-seconds'].hasValue() ||
        object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'Job'))
      {{- end }}
{{- end }}

{{/* Those whose order among other webhooks does not matter. */}}
{{- define "gpu.mutatingHooks" -}}
{{- $root := .root }}
{{- $forScheduler := eq $root.Values.allocator "scheduler" }}
{{- $foreign := $root.Files.Get "files/foreign-names.json" | fromJson }}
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
# It lets a pod's manifest be applied again, and refuses a change to what the pod asked for.
{{ include "gpu.hook" (list . "keep" "/keep-pods") }}
  rules:
    - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}
  matchConditions:
    - name: undoes-our-changes
      expression: >-
        ['gpu', 'gpu-type', 'placement', 'neighbours'].map(name, 'gpu.resource.nvidia.com/' + name).exists(key,
        object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key]) ||
        (has(oldObject.spec.resourceClaims) || 'gpu.resource.nvidia.com/max-runtime' in {{ $annotations }}) && has(oldObject.spec.activeDeadlineSeconds) &&
        (!has(object.spec.activeDeadlineSeconds) || object.spec.activeDeadlineSeconds > oldObject.spec.activeDeadlineSeconds) ||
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
{{- $own := $root.Files.Get "files/own-names.json" | fromJson }}
{{- $jobs := "(dyn(object).spec.?replicatedJobs.orValue([]).map(j, j.template) + [?dyn(object).spec.?jobTemplate])" }}
{{- $group := "dyn(object).spec.?leaderWorkerTemplate" }}
{{- $templates := printf "(%s.map(j, j.spec.template) + [?%s.?leaderTemplate, ?%s.?workerTemplate, ?dyn(object).spec.?template])" $jobs $group $group }}
{{- $hasKaiTopology := "part.?metadata.?annotations.orValue({}).exists(key, key.startsWith('kai.scheduler/') && key.contains('topology'))" }}
{{- $isLikeOurs := printf "key.matches('(?i)^gpu[^/]*nvidia[^/]*/') && !(key in %s)" (toJson $own.uncheckedKeys) }}
{{- $hasKeyLikeOurs := printf "[part.?metadata.?annotations.orValue({}), part.?metadata.?labels.orValue({})].exists(all, all.exists(key, %s))" $isLikeOurs }}
{{- $closedFor := list "gpu" "translated" "served" }}
{{- if eq $root.Values.allocator "controller" }}
{{- $closedFor = append $closedFor "gang-size" }}
{{- end }}
{{- $hasAsked := printf "%s.exists(name, 'gpu.resource.nvidia.com/' + name in %s)" (toJson $closedFor) $annotations }}
{{- $pods := `{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}` }}
{{- $workloads := `{apiGroups: ["", apps, batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [deployments, statefulsets, daemonsets, replicasets, replicationcontrollers, jobs, cronjobs]}` }}
{{- $workloads = print $workloads `, {apiGroups: [jobset.x-k8s.io, leaderworkerset.x-k8s.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [jobsets, leaderworkersets]}` }}
{{- /* Of these, only a key on the object itself brings a call. Their pods are checked as they are made. */}}
{{- $otherWorkloads := `{apiGroups: [kubeflow.org, ray.io], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [jaxjobs, mpijobs, paddlejobs, pytorchjobs, tfjobs, xgboostjobs, rayclusters, rayjobs, rayservices]}` }}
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
    - name: has-our-config-or-vfio-or-mixes-drivers
      expression: >-
        request.resource.group != 'resource.k8s.io' || 'gpu.resource.nvidia.com/asks-capacity' in {{ $annotations }} ||
        dyn(object).spec.?config.or(dyn(object).spec.?devices.?config).or(dyn(object).spec.?spec.?devices.?config)
        .orValue([]).exists(c, c.?opaque.?driver.orValue('') == 'gpu.nvidia.com') ||
        dyn(object).spec.?spec.orValue(dyn(object).spec).?devices.?requests.orValue([]).exists(r,
        (has(r.exactly) ? [r.exactly] : r.?firstAvailable.orValue([])).exists(o, o.?deviceClassName.orValue('') == 'vfio.gpu.nvidia.com')) ||
        [true, false].all(ours, dyn(object).spec.?spec.orValue(dyn(object).spec).?devices.?requests.orValue([]).exists(r,
        (has(r.exactly) ? [r.exactly] : r.?firstAvailable.orValue([])).exists(o, ours ==
        (o.?deviceClassName.orValue('') in {{ keys (default dict $root.Values.sizes) | sortAlpha | concat (list "gpu.nvidia.com" "mig.nvidia.com") | toJson }}))))
{{ include "gpu.hook" (list . "children" "/warn-budgets") }}
  rules: [{apiGroups: [gpu.resource.nvidia.com], apiVersions: [v1alpha1], operations: [DELETE], resources: [gpubudgets]}]
# These two have the last word on a pod that has asked, and fail closed: it could start without its GPU or its gang.
{{ include "gpu.hook" (list . "served" "/check-annotation" "closed") }}
  rules: [{{ $pods }}]
  matchConditions:
    - name: has-asked-or-has-lost-a-key-or-its-claim
      expression: >-
        {{ $hasAsked }} ||
        dyn(object).metadata.?managedFields.orValue([]).exists(entry, ['annotations', 'labels'].exists(section,
        entry.?fieldsV1[?'f:metadata'][?('f:' + section)].orValue({}).exists(field, field.startsWith('f:gpu.resource.nvidia.com/') &&
        !(field.substring(2) in dyn(object).metadata[?section].orValue({})) && !(field.substring(2) in {{ toJson $own.uncheckedKeys }})))) ||
        object.spec.?resourceClaims.orValue([]).exists(entry, entry.?resourceClaimTemplateName.or(entry.?resourceClaimName).orValue('').startsWith('gpu-translated-') &&
        !(object.spec.containers + object.spec.?initContainers.orValue([])).exists(c, c.?resources.?claims.orValue([]).exists(use, use.name == entry.name)))
{{ include "gpu.hook" (list . "translated" "/check-translation" "closed" "translated") }}
  rules: [{{ $pods }}]
  matchConditions:
    - name: is-not-served
      expression: "!('gpu.resource.nvidia.com/translated' in {{ $annotations }})"
    - name: asks-in-an-annotation
      expression: {{ include "gpu.asksInForeignAnnotation" (list $root "object") | quote }}
{{ include "gpu.hook" (list . "check-annotation" "/check-annotation") }}
  rules: [{{ $pods }}, {{ $workloads }}, {{ $otherWorkloads }}]
  matchConditions:
    - {name: not-made-by-a-deployment, expression: {{ quote $notADeployments }}}
    # In one condition, since the API server evaluates them all, and the second half is costly.
    - name: is-not-a-pod-that-has-asked-and-has-a-key-like-ours-or-kais
      expression: >-
        (request.resource.resource != 'pods' || !{{ $hasAsked }}) &&
        ([dyn(object)] + {{ $jobs }} + {{ $templates }}).exists(part, {{ $hasKeyLikeOurs }} ||
        {{ $hasKaiTopology }} && (request.resource.resource != 'pods' || has(dyn(object).spec.resourceClaims)))
{{ include "gpu.hook" (list . "check-edit" "/check-annotation") }}
  rules: [{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}]
  matchConditions:
    - name: has-a-new-key-like-ours
      expression: >-
        ['annotations', 'labels'].exists(section, dyn(object).metadata[?section].orValue({}).exists(key,
        !(key in dyn(oldObject).metadata[?section].orValue({})) && {{ $isLikeOurs }}))
{{- $limitOf := "%s.?metadata.?annotations[?'gpu.resource.nvidia.com/max-runtime']" }}
{{ include "gpu.hook" (list . "time" "/check-time") }}
  rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}, {{ $workloads }}]
  matchConditions:
    - {name: not-made-by-a-deployment, expression: {{ quote $notADeployments }}}
    - name: is-new-or-changed
      expression: >-
        request.operation == 'CREATE' || (request.resource.resource == 'pods'
        ? {{ printf $limitOf "dyn(object)" }} != {{ printf $limitOf "dyn(oldObject)" }} : dyn(object).spec != dyn(oldObject).spec)
    - name: has-a-time-limit
      expression: >-
        request.resource.resource == 'pods' && request.operation == 'UPDATE'
        {{- if eq $root.Values.allocator "controller" }} ||
        (request.resource.resource == 'pods' ? [dyn(object)] : {{ $templates }}).exists(pod, {{ printf $limitOf "pod" }}.hasValue() ||
        (has(pod.spec.activeDeadlineSeconds) || ([dyn(object), pod] + {{ $jobs }}).exists(part, part.?metadata.?labels[?'kueue.x-k8s.io/max-exec-time-seconds'].hasValue())) &&
        (has(pod.spec.resourceClaims) || pod.?metadata.?annotations[?'gpu.resource.nvidia.com/gpu'].hasValue() || {{ include "gpu.hasForeignResource" (list $root "pod") }}))
        {{- end }}
{{ include "gpu.hook" (list . "check-translation" "/check-translation" "translated") }}
  rules: [{{ $pods }}, {{ $workloads }}, {{ $otherWorkloads }}]
  matchConditions:
    - {name: not-made-by-a-deployment, expression: {{ quote $notADeployments }}}
    - name: asks-for-a-gpu
      expression: >-
        request.resource.resource == 'pods' ? {{ include "gpu.hasUnservedResource" (list $root "dyn(object)") }} :
        [dyn(object)].exists(part, {{ $hasKaiTopology }}) || {{ $templates }}.exists(pod,
        {{ include "gpu.hasForeignResource" (list $root "pod") }} ||
        {{ include "gpu.asksInForeignAnnotation" (list $root "pod") }})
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
{{ include "gpu.hook" (list . "warn-untranslated" "/warn-untranslated" "elsewhere") }}
  rules: [{{ $pods }}, {{ $workloads }}]
  matchConditions:
    - name: is-applied-and-asks-the-default-scheduler-in-an-annotation
      expression: >-
        !has(object.metadata.ownerReferences) && (request.resource.resource == 'pods' ? [dyn(object)] : {{ $templates }}).exists(pod,
        {{ include "gpu.asksInForeignAnnotation" (list $root "pod") }} &&
        pod.spec.?schedulerName.orValue('default-scheduler') == 'default-scheduler')
{{- if eq $root.Values.allocator "controller" }}
# kube-scheduler writes a device that it chose earlier without another look, and we may have taken it since.
{{ include "gpu.hook" (list . "allocation" "/check-allocation") }}
  rules: [{apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [UPDATE], resources: [resourceclaims/status]}]
  matchConditions:
    - name: allocates-only-other-drivers-devices
      expression: >-
        object.?status.?allocation.hasValue() && !oldObject.?status.?allocation.hasValue() &&
        !object.status.allocation.?devices.?results.orValue([]).exists(r, r.driver == 'gpu.nvidia.com')
{{- end }}
# It only warns: of a /dev/shm that MPS will replace, and of GPUs that are taken outside our books.
{{ include "gpu.hook" (list . "warn" "/warn-pods") }}
  rules: [{{ $pods }}, {{ $workloads }}]
  matchConditions:
    - {name: not-made-by-a-deployment, expression: {{ quote $notADeployments }}}
    - name: has-claims-and-its-own-shm-or-uses-nvidias-runtime
      expression: >-
        (request.resource.resource == 'pods' ? [dyn(object)] : {{ $templates }}).exists(pod,
        [pod.spec.containers + pod.spec.?initContainers.orValue([])].exists(containers,
        has(pod.spec.resourceClaims) && (pod.spec.?hostIPC.orValue(false) ||
        containers.exists(c, c.?volumeMounts.orValue([]).exists(m, m.mountPath.contains('dev/shm')))) ||
        !has(object.metadata.ownerReferences) && (
        !has(pod.spec.resourceClaims) && pod.spec.?runtimeClassName.orValue('').startsWith('nvidia') ||
        containers.exists(c, !c.?resources.?claims.hasValue() && c.?env.orValue([]).exists(v, v.name == 'NVIDIA_VISIBLE_DEVICES')))))
{{- end }}
