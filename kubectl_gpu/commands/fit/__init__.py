"""`kubectl gpu fit -f FILE`: how many pods would start now, where, and what is wrong with them."""

from collections.abc import Iterator, Mapping, Sequence

from controller.admission import manifests, review, time_limits
from gpu_core import names
from gpu_core.api import budget
from gpu_core.api.config import PARAMETER_KINDS
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import DeviceClass
from kubectl_gpu import text
from kubectl_gpu.commands.convert import classic, documents
from kubectl_gpu.commands.fit import admission, manifest, surroundings, traps, verdicts
from kubectl_gpu.commands.fit.admission import Admitted
from kubectl_gpu.commands.fit.counting import Counting
from kubectl_gpu.commands.fit.manifest import Item, PodSet
from kubectl_gpu.commands.fit.rehearsal import Rehearsal
from kubectl_gpu.commands.fit.surroundings import Installation, Surroundings
from kubectl_gpu.commands.fit.verdicts import Verdict
from kubectl_gpu.reading.controller import Controller, UnansweredError
from kubectl_gpu.session import Session, unless_forbidden

_OWN_KINDS = (*PARAMETER_KINDS, budget.KIND)
_DRA_KINDS = ("DeviceClass", "ResourceClaim", "ResourceClaimTemplate")
_LEFT_OUT = (
    "As you see only your namespace, this leaves out evictions, planned starts, other namespaces' "
    "affinities, and where volumes and other drivers' devices are."
)


def _check(item: Item, installation: Installation, classes: Mapping[str, DeviceClass]) -> None:
    """Raises InputError for an object beside the workloads that would be refused."""
    version = names.API_VERSION if item.kind in _OWN_KINDS else classic.V1
    if item.kind not in (*_OWN_KINDS, *_DRA_KINDS):
        return
    if item.tree.get("apiVersion") != version:
        raise InputError(f"{item.where} is not of {version}; pass it through `kubectl gpu convert`")
    review.validate(item.tree, installation.policy, item.where, classes)
    review.capacity_patch(item.tree, classes, installation.policy)


def _has_gpus(admitted: Admitted, around: Surroundings) -> bool:
    """Whether the pods may ask for our GPUs, as they may if a claim or a class is missing."""
    claims, classes = traps.claims_of(admitted, around), around.context.classes
    named = {o.device_class_name for claim in claims.values() for o in claim.options().values()}
    is_ours = any(name not in classes or classes[name].names_driver(names.DRIVER) for name in named)
    return is_ours or len(claims) < len(admitted.pod.spec.resource_claims)


def _judge(pod_sets: Sequence[PodSet], around: Surroundings) -> Iterator[Verdict]:
    """All that can be said of one workload without a look at the GPUs."""
    found, owner, policy = [], pod_sets[0].owner, around.context.policy
    try:
        manifests.check_keys(owner.tree, None, owner.where)
    except InputError as error:
        yield Verdict(pod_sets[0], error=str(error))
        return
    for pod_set in pod_sets:
        try:
            admitted = admission.admit(pod_set, around)
        except InputError as error:
            yield Verdict(pod_set, error=str(error))
            continue
        if _has_gpus(admitted, around):
            found.append((pod_set, admitted))
    if not found:
        return
    try:
        manifests.check_topology(owner.tree, None, policy, owner.where)
        of_gang = manifests.check_gang(owner.tree, None, policy, owner.where)
        of_time = [
            warning
            for pod_set, _ in found
            if around.ceiling
            for warning in time_limits.check(
                owner.tree, pod_set.template, None, around.ceiling, owner.where
            )
        ]
    except InputError as error:
        yield from (Verdict(pod_set, error=str(error)) for pod_set, _ in found)
        return
    for pod_set, admitted in found:
        own = list(traps.of_pods(pod_set, admitted, around))
        if pod_set is found[-1][0]:
            own += traps.of_workload(found)
            own += (traps.Trap(finding.reason, finding.message) for finding in of_gang)
            own += (traps.Trap("TimeLimitCut", warning) for warning in dict.fromkeys(of_time))
        yield Verdict(pod_set, admitted, traps=own)


async def _checked(
    session: Session,
    items: Sequence[Item],
    classes: dict[str, DeviceClass],
    installation: Installation,
) -> tuple[list[Verdict], dict[str, Surroundings]]:
    found: list[Verdict] = []
    by_namespace: dict[str, Surroundings] = {}
    for item in items:
        with classic.blaming(item.where):
            _check(item, installation, classes)
            if pod_sets := manifest.pod_sets(item):
                if item.namespace not in by_namespace:
                    by_namespace[item.namespace] = await surroundings.read(
                        session, items, item.namespace, classes, installation
                    )
                found += _judge(pod_sets, by_namespace[item.namespace])
    if sum(verdict.pod_set.replicas for verdict in found) > manifest.MAX_PODS:
        raise InputError(f"the input has more than {manifest.MAX_PODS:,} pods with GPUs; split it")
    return found, by_namespace


async def _rehearsal(
    session: Session,
    classes: Mapping[str, DeviceClass],
    installation: Installation,
    namespaces: Sequence[str],
) -> Rehearsal:
    """On the whole cluster, or else on what the controller tells the manifest's one namespace."""
    with unless_forbidden():
        rehearsal = Rehearsal(session.client, installation)
        await rehearsal.load()
        return rehearsal
    if len(namespaces) > 1:
        raise UnansweredError("you may not see the whole cluster; try one namespace at a time")
    overview = await Controller(session.within(namespaces[0]), classes).overview()
    with unless_forbidden():
        rehearsal = Rehearsal(session.client, installation)
        await rehearsal.load_for_tenant(overview, namespaces[0])
        return rehearsal
    raise UnansweredError(f"you may not list the pods and claims of {namespaces[0]}")


async def fit(session: Session) -> int:
    files = documents.files_named(session.flags.filename)
    items, classes = manifest.items_in(files, session.namespace), await session.classes()
    installation, note = surroundings.installation_of(classes), None
    found, by_namespace = await _checked(session, items, classes, installation)
    if not found:
        note = "The input has no pods that ask for a GPU."
    elif installation.policy.allocator == "scheduler":
        note = "How many would start is not known, as kube-scheduler allocates in this cluster."
    else:
        try:
            rehearsal = await _rehearsal(session, classes, installation, list(by_namespace))
            found = await Counting(rehearsal, by_namespace).run(items, found)
            note = _LEFT_OUT if rehearsal.is_for_tenant else None
        except UnansweredError as error:
            note = f"How many would start is not known, as {error}."
    data = {"workloads": list(map(verdicts.as_data, found)), "note": note}
    if not text.structured(data, session.flags.output):
        for verdict in found:
            verdicts.show(verdict)
        text.paragraph(note or "")
    return int(any(verdict.error for verdict in found))
