"""What the API server, the webhook and Kubernetes' controllers would make of a pod template."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from fractions import Fraction
from typing import Any

from controller.admission import kueue, serving, translation
from controller.admission.translation import templates
from gpu_core import names
from gpu_core.api import gangs, resource_names, translating
from gpu_core.api.foreign import known_names
from gpu_core.k8s import node_selection, pod_resources, rollouts
from gpu_core.k8s.model import InputError, parse
from gpu_core.k8s.objects import Claim, Metadata, Owner, Unparsed
from gpu_core.k8s.pod import Named, NodeAffinity, Pod, PodClaim, PodStatus, peak
from gpu_core.k8s.quantity import parse_quantity
from kubectl_gpu.commands.fit import exclusive
from kubectl_gpu.commands.fit.manifest import Json, PodSet
from kubectl_gpu.commands.fit.surroundings import Surroundings

_DEVICES = ".deviceclass.resource.k8s.io/devices"


@dataclass(frozen=True)
class Admitted:
    """A pod template as it would be stored."""

    pod: Pod
    templates: dict[str, Claim]
    """What each entry of resourceClaims that names a template would become."""
    usage: Mapping[str, Fraction]
    """What each pod counts for in the quotas that Kubernetes itself enforces."""
    of_set: exclusive.Set | None
    """Its owner, if that may give each group of pods a domain."""


def _quantities(given: Mapping[str, Any] | None, where: str) -> dict[str, str]:
    texts = {name: str(value) for name, value in (given or {}).items()}
    for name, text in texts.items():
        try:
            parse_quantity(text)
        except ValueError as error:
            raise InputError(f"{where}: {name}: {error}") from error
    return texts


def _defaults(ranges: list[Unparsed], where: str) -> tuple[dict[str, str], dict[str, str]]:
    """The limits and the requests that LimitRanges give a container that has none."""
    limits: dict[str, str] = {}
    requests: dict[str, str] = {}
    for limit in (limit for item in ranges for limit in (item.spec or {}).get("limits") or ()):
        if limit.get("type") == "Container":
            given = {key: _quantities(limit.get(key), where) for key in limit if key != "type"}
            default = given.get("max", {}) | given.get("default", {})
            limits |= default
            requests |= given.get("min", {}) | default | given.get("defaultRequest", {})
    return limits, requests


def _with_defaults(template: Json, around: Surroundings, where: str) -> Json:
    pod, notes = copy.deepcopy(template), []
    limits, requests = _defaults(list(around.context.limit_ranges), where)
    for container, _ in translation.containers_of(pod["spec"]):
        resources = container["resources"] = dict(container.get("resources") or {})
        own_limits = _quantities(resources.get("limits"), where)
        resources["requests"] = (
            requests | own_limits | _quantities(resources.get("requests"), where)
        )
        resources["limits"] = limits | own_limits
        notes += [
            f"{n} limit for container {container.get('name')}" for n in limits.keys() - own_limits
        ]
    meta = pod["metadata"] = dict(pod.get("metadata") or {})
    note = {"kubernetes.io/limit-ranger": f"LimitRanger plugin set: {'; '.join(notes)}"}
    meta["annotations"] = {**translation.annotations_of(pod), **(note if notes else {})}
    classes, spec = around.priority_classes, pod["spec"]
    default = next((name for name, found in classes.items() if found.global_default), "")
    if found := classes.get(spec.get("priorityClassName") or default):
        spec |= {"priority": found.value, "priorityClassName": found.metadata.name}
        spec["preemptionPolicy"] = found.preemption_policy
    elif spec.get("priorityClassName") and classes:
        raise InputError(f"{where}: there is no PriorityClass {spec['priorityClassName']}")
    return pod


def _claims(pod: Pod, around: Surroundings, where: str) -> Iterator[tuple[str, Claim]]:
    recorded = templates.read_annotation(pod.metadata.annotations, where)
    for entry in pod.spec.resource_claims:
        if entry.name in recorded:
            yield entry.name, templates.claim_for(recorded[entry.name])
        elif name := entry.resource_claim_template_name:
            if name not in around.templates:
                raise InputError(f"{where}: there is no ResourceClaimTemplate {name}; add its file")
            yield entry.name, parse(Claim, around.templates[name].spec, where)


def _usage(tree: Json, pod: Pod, claims: Mapping[str, Claim]) -> dict[str, Fraction]:
    usage = Counter(
        {"pods": 1, "count/pods": 1, "count/resourceclaims.resource.k8s.io": len(claims)}
    )
    for request in (r for claim in claims.values() for r in claim.spec.devices.requests):
        for _, exact in request.options()[:1]:
            usage[exact.device_class_name + _DEVICES] += exact.count
    found = {name: Fraction(amount) for name, amount in usage.items()}
    given = [container["resources"] for container, _ in translation.containers_of(tree["spec"])]
    init_names = {container.name for container in pod.spec.init_containers}
    for name, scale in (("cpu", 1000), ("memory", 1)):
        for section in ("requests", "limits"):
            texts = [(resources.get(section) or {}).get(name) for resources in given]
            if all(texts):
                amounts = (pod_resources.amount_of(name, text) for text in map(str, texts))
                total = peak(zip(pod.spec.all_containers(), amounts, strict=True), init_names)
                found[f"{section}.{name}"] = Fraction(total, scale)
    return found


def admit(pod_set: PodSet, around: Surroundings) -> Admitted:
    """The pod as it would be stored. Raises InputError if it would be refused, or never served."""
    where, owner, context = pod_set.owner.where, pod_set.owner, around.context
    kueue.check(owner.tree, None, where)
    tree = _with_defaults(pod_set.template, around, where)
    tree, _ = serving.served(tree, context, where, translating=around.is_translated)
    kept = {key: tree["metadata"].get(key) or {} for key in ("labels", "annotations")}
    pod = parse(Pod, {"metadata": kept, "spec": tree["spec"]}, where)
    asked = resource_names.asked_by(pod, context.classes)
    if not around.is_translated and (asked := asked or known_names.asking(kept["annotations"])):
        hint = translating.hint(asked[0], owner.namespace, is_translated=False)
        raise InputError(f"{where}: {hint}")
    claims = dict(_claims(pod, around, where))
    if owner.kind == "Deployment":
        rollouts.must_surge(owner.tree["spec"], 1)  # so that a bad strategy is found here
    return Admitted(pod, claims, _usage(tree, pod, claims), exclusive.owner_of(pod_set))


def replica(
    pod_set: PodSet, admitted: Admitted, number: int, name: str, now: datetime
) -> tuple[Pod, list[Claim]]:
    """One pod of the set, and the claims that are made for it."""
    owner, pod = pod_set.owner, admitted.pod
    labels = {**pod.metadata.labels, "pod-template-hash": f"new-{owner.kind}-{owner.name}"}
    if owner.kind == "Job":
        labels |= {"job-name": owner.name, "batch.kubernetes.io/job-name": owner.name}
    if pod_set.per_group:
        labels[gangs.LWS_GROUP] = f"{owner.name}-{number // pod_set.per_group}"
    controller = Owner(kind=owner.kind, name=owner.name, uid=owner.where, controller=True)
    meta = Metadata(
        name=name,
        namespace=owner.namespace,
        uid=f"{owner.namespace}/{name}",
        creation_timestamp=now,
        labels=labels,
        annotations=pod.metadata.annotations,
        owner_references=() if owner.kind == "Pod" else (controller,),
    )
    claims, statuses = [], []
    for alias, claim in admitted.templates.items():
        of_claim = Metadata(
            name=f"{name}:{alias}",
            namespace=owner.namespace,
            uid=f"{meta.uid}:{alias}",
            annotations=claim.metadata.annotations,
            owner_references=(Owner(kind="Pod", name=name, uid=meta.uid, controller=True),),
        )
        claims.append(claim.model_copy(update={"metadata": of_claim}))
        statuses.append(PodClaim(name=alias, resource_claim_name=of_claim.name))
    changes: dict[str, Any] = {"scheduling_gates": (Named(name=names.SCHEDULING_GATE),)}
    if node := pod_set.nodes[number] if number < len(pod_set.nodes) else pod.spec.node_name:
        pinned = NodeAffinity(required=node_selection.only_node(node))
        affinity = pod.spec.affinity.model_copy(update={"node_affinity": pinned})
        changes |= {"node_name": "", "affinity": affinity}
    status = PodStatus(resource_claim_statuses=tuple(statuses))
    made = Pod(metadata=meta, spec=pod.spec.model_copy(update=changes), status=status)
    return exclusive.with_its_domain(made, pod_set, number, admitted.of_set), claims
