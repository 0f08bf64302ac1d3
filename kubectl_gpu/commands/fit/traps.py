"""Mistakes that let a workload start, and then go wrong."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from controller.admission.kueue import POD_REMEDY, REMEDY, is_queued, reads_pods_of
from gpu_core import names
from gpu_core.api import containers, mixed_claims, precedence
from gpu_core.api.config import Reference, read_spec
from gpu_core.api.settings import Settings
from gpu_core.api.share import Strategy
from gpu_core.k8s import rollouts
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim, DeviceClass
from kubectl_gpu.commands.fit.admission import Admitted
from kubectl_gpu.commands.fit.manifest import Item, PodSet
from kubectl_gpu.commands.fit.rehearsal import Place
from kubectl_gpu.commands.fit.surroundings import Surroundings
from kubectl_gpu.views import kueue

# The pods of these kinds do their work each by itself.
_SERVICES = ("Pod", "Deployment", "ReplicaSet", "ReplicationController", "StatefulSet", "DaemonSet")


class Trap(NamedTuple):
    """One warning."""

    reason: str
    message: str


NO_ROOM_TO_SURGE = Trap(
    "NoRoomToSurge",
    "a rolling update starts a new pod before it ends an old one, and there would be no room for "
    f"that pod; {rollouts.REMEDY}",
)


def claims_of(admitted: Admitted, around: Surroundings) -> dict[str, Claim]:
    """Those of the pod's claims that are known, by their names in the pod."""
    entries = admitted.pod.spec.resource_claims
    named = {e.name: around.claims.get(e.resource_claim_name or "") for e in entries}
    return admitted.templates | {alias: claim for alias, claim in named.items() if claim}


def _under_mps(claim: Claim, around: Surroundings) -> Iterator[str]:
    def look_up(found: Reference) -> Settings:
        item = around.parameters[found.kind].get(found.name)
        return read_spec(found.kind, item and item.spec, "")

    with contextlib.suppress(InputError):
        own = list(precedence.read(claim.spec.devices.config, "", look_up))
        for name, exact in mixed_claims.maybe_for_gpus(claim, around.context.classes).items():
            found = around.context.classes.get(exact.device_class_name, DeviceClass())
            winners = precedence.winners([*precedence.of_class(found, look_up), *own], name)
            if winners.on(mig=exact.device_class_name == names.MIG_CLASS).strategy is Strategy.MPS:
                yield name.partition("/")[0]


def of_pods(pod_set: PodSet, admitted: Admitted, around: Surroundings) -> Iterator[Trap]:
    pod, claims = admitted.pod, claims_of(admitted, around)
    for entry in pod.spec.resource_claims if pod_set.replicas > 1 else ():
        claim = claims.get(entry.name)
        has_gpus = not claim or mixed_claims.maybe_for_gpus(claim, around.context.classes)
        if entry.resource_claim_name and has_gpus:
            yield Trap(
                "SharedClaim",
                f"all {pod_set.replicas} pods use the one claim {entry.resource_claim_name}, so they "
                "share its GPUs on one node; for GPUs of their own, name a resourceClaimTemplateName",
            )
    uses = ((alias, r) for alias, claim in claims.items() for r in _under_mps(claim, around))
    for warning in containers.shm_warnings(pod, uses):
        yield Trap("ShmReplaced", warning)
    if is_queued(pod_set.owner.tree):
        yield from _under_kueue(pod_set, admitted)


def _under_kueue(pod_set: PodSet, admitted: Admitted) -> Iterator[Trap]:
    """What Kueue does not admit. Of most kinds, it sees only the claims that are written."""
    aliases = [entry.get("name") for entry in pod_set.template["spec"].get("resourceClaims") or ()]
    remedy = REMEDY
    if reads_pods_of(pod_set.owner.tree):
        aliases, remedy = [entry.name for entry in admitted.pod.spec.resource_claims], POD_REMEDY
    for alias in aliases:
        template = admitted.templates.get(alias)
        if what := kueue.obstacle(template.spec.devices) if template else "a named claim":
            yield Trap("KueueCannotCount", f"{kueue.refusal(alias, what)}; {remedy}")


def of_places(pod_set: PodSet, admitted: Admitted, places: Sequence[Place]) -> Iterator[Trap]:
    """For a service whose pods would start there. Those that name one claim have their own warning."""
    names_a_claim = any(entry.resource_claim_name for entry in admitted.pod.spec.resource_claims)
    if pod_set.owner.kind not in _SERVICES or len(places) < 2 or names_a_claim:
        return
    if common := set(places[0].gpus).intersection(*(place.gpus for place in places)):
        remedy = (
            "they ask to be spread, so another GPU needs room for them, or has to be emptier"
            if places[0].is_spread
            else f"to part them, give its pods the annotation {names.PLACEMENT}: Spread, or a "
            "podAntiAffinity or topologySpreadConstraints"
        )
        yield Trap(
            "OneGpu",
            f"all {len(places)} replicas that start would share the GPU {min(common)}, and one fault "
            f"would stop them all; {remedy}",
        )


def _is_a_work_queue(owner: Item) -> bool:
    """Whether it is a Job whose pods plainly work each by itself, as they do if they come in waves."""
    if owner.kind not in ("Job", "CronJob"):
        return False
    spec = owner.tree.get("spec") or {}
    if owner.kind == "CronJob":
        spec = (spec.get("jobTemplate") or {}).get("spec") or {}
    # Its author expects single pods to fail, and the rest to go on.
    if spec.get("backoffLimitPerIndex") is not None:
        return True
    return bool((spec.get("completions") or 0) > (spec.get("parallelism") or 1))


def of_workload(parts: Sequence[tuple[PodSet, Admitted]]) -> Iterator[Trap]:
    """The traps of a workload as a whole. `parts` are all of its pods that have GPUs."""
    first = parts[0][0]
    workers = sum(pod_set.per_group or pod_set.replicas for pod_set, _ in parts)
    pods = (admitted.pod for _, admitted in parts)
    is_gang = all(
        names.GANG_SIZE in p.metadata.annotations or p.spec.scheduling_group for p in pods
    )
    are_independent = first.owner.kind in _SERVICES or _is_a_work_queue(first.owner)
    if workers > 1 and not are_independent and not is_gang:
        yield Trap(
            "NoGang",
            f"its {workers} workers start one by one, so some may hold GPUs while the rest wait; only "
            f'if they need each other, give its pods the annotation {names.GANG_SIZE}: "{workers}", '
            f"as a gang waits until there is room for all {workers}, and is evicted whole",
        )
