"""Plays a manifest's pods through a rehearsal, and adds to each verdict what became of them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from controller.engine import FREE
from gpu_core.api import gangs, stages
from gpu_core.api.reasons import NoFit, Reason
from gpu_core.client import resources
from gpu_core.k8s import rollouts
from gpu_core.k8s.objects import Claim, Owner
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.clock import Clock
from kubectl_gpu.commands.fit import admission, surroundings, traps
from kubectl_gpu.commands.fit.admission import Admitted
from kubectl_gpu.commands.fit.allowance import Allowance
from kubectl_gpu.commands.fit.manifest import Item, PodSet
from kubectl_gpu.commands.fit.rehearsal import Rehearsal, replace_in
from kubectl_gpu.commands.fit.surroundings import Surroundings
from kubectl_gpu.commands.fit.verdicts import Verdict

_SET_NAMES = {"JobSet": gangs.JOBSET_NAME, "LeaderWorkerSet": stages.LWS_NAME}


def _is_of(pod: Pod, item: Item) -> bool:
    meta = pod.metadata
    owner = meta.owner or Owner(kind="Pod", name=meta.name, uid="")
    if item.kind == "Deployment":
        of_revision = f"{item.name}-{meta.labels.get('pod-template-hash')}"
        return (owner.kind, owner.name) == ("ReplicaSet", of_revision)
    if label := _SET_NAMES.get(item.kind):
        return meta.labels.get(label) == item.name
    return (owner.kind, owner.name) == (item.kind, item.name)


def _by_owner(no_fit: NoFit) -> NoFit:
    """Without the names that were made up for the manifest's pods."""
    lines = (re.sub(r"(?<=: )pod (\S+)#\d+ ", r"a pod of \1 ", line) for line in no_fit.lines)
    return replace(no_fit, lines=tuple(lines))


class Counting:
    """Counts how many of each workload's pods would start, with those of the others in place."""

    def __init__(self, rehearsal: Rehearsal, by_namespace: Mapping[str, Surroundings]) -> None:
        self._rehearsal = rehearsal
        self._by_namespace = by_namespace
        self._allowances = {name: Allowance(found.quotas) for name, found in by_namespace.items()}
        self._now = Clock().wall()
        self._made = Counter[str]()

    def _apply(self, items: Sequence[Item]) -> None:
        """Puts in the objects that the manifest would make or change."""
        watches = self._rehearsal.watches
        replace_in(watches.budgets, surroundings.given(items, "GpuBudget", resources.BUDGETS))
        replace_in(watches.classes, surroundings.given(items, "DeviceClass", resources.CLASSES))
        for given in surroundings.given(items, "Namespace", resources.NAMESPACES):
            stored = watches.namespaces.get(given.key)
            replace_in(watches.namespaces, [surroundings.once_applied(given.key, stored, given)])
        for namespace, around in self._by_namespace.items():
            replace_in(watches.quotas, around.quotas.values())
            replace_in(
                watches.claims, (c for c in around.claims.values() if not watches.claims.get(c.key))
            )
            for kind, found in around.parameters.items():
                replace_in(watches.parameters[kind], found.values())
            groups = surroundings.given(items, "PodGroup", resources.POD_GROUPS[0], namespace)
            replace_in(watches.pod_groups, groups)
            volumes = surroundings.given(
                items, "PersistentVolumeClaim", resources.VOLUME_CLAIMS, namespace
            )
            self._rehearsal.add_volume_claims(volumes)

    def _take_out_its_pods(self, owner: Item, admitted: Admitted, pods: Sequence[Pod]) -> int:
        """Returns how many the workload has now, which the new ones would replace."""
        rehearsal = self._rehearsal
        own = [pod for pod in pods if _is_of(pod, owner) and rehearsal.watches.pods.get(pod.key)]
        for pod in own:
            rehearsal.remove(pod)
        self._allowances[owner.namespace].count(admitted, -len(own))
        return len(own)

    def _replica(self, pod_set: PodSet, admitted: Admitted, number: int) -> tuple[Pod, list[Claim]]:
        name = pod_set.owner.name
        self._made[name] += 1
        # No real pod has such a name.
        return admission.replica(pod_set, admitted, number, f"{name}#{self._made[name]}", self._now)

    async def _add(self, verdict: Verdict, admitted: Admitted) -> tuple[Verdict, list[str]]:
        """Submits the pods. Returns the verdict with what their team would use, and their keys."""
        rehearsal, pod_set = self._rehearsal, verdict.pod_set
        if pod_set.owner.kind == "DaemonSet":
            nodes = rehearsal.nodes_for(admitted.pod)
            pod_set = replace(pod_set, replicas=len(nodes), nodes=nodes)
        keys = []
        allowance = self._allowances[pod_set.owner.namespace]
        for number in range(pod_set.replicas):
            if refusal := allowance.refusal(admitted):
                verdict = replace(verdict, no_fit=NoFit(Reason.QUOTA_EXCEEDED, (refusal,)))
                break
            allowance.count(admitted, 1)
            pod, claims = self._replica(pod_set, admitted, number)
            await rehearsal.add(pod, claims)
            keys.append(pod.key)
        account = rehearsal.account_of(pod_set.owner.namespace)
        return replace(verdict, pod_set=pod_set, account=account), keys

    def _concluded(self, verdict: Verdict, keys: Sequence[str]) -> Verdict:
        rehearsal = self._rehearsal
        later = [rehearsal.evictions[key] for key in keys if key in rehearsal.evictions]
        victims = {key for found in later for key in found}
        waiting = [k for k in keys if k not in rehearsal.places and k not in rehearsal.evictions]
        places = [rehearsal.places[key] for key in keys if key in rehearsal.places]
        return replace(
            verdict,
            places=places,
            cost=sum((place.cost for place in places), FREE),
            later=len(later),
            evicts=sorted(victims - rehearsal.suspended),
            suspends=sorted(victims & rehearsal.suspended),
            starts=sorted(filter(None, map(rehearsal.start_of, waiting))),
            no_fit=_by_owner(rehearsal.why_not(waiting[0])) if waiting else verdict.no_fit,
        )

    async def _has_room_to_surge(self, verdict: Verdict, admitted: Admitted) -> bool:
        pod_set = verdict.pod_set
        if verdict.no_fit or self._allowances[pod_set.owner.namespace].refusal(admitted):
            return False
        pod, claims = self._replica(pod_set, admitted, pod_set.replicas)
        await self._rehearsal.add(pod, claims, may_evict=False)
        self._rehearsal.remove(pod)
        return pod.key in self._rehearsal.places

    async def run(self, items: Sequence[Item], verdicts: Sequence[Verdict]) -> list[Verdict]:
        """The verdicts in the same order, each with what became of its pods."""
        rehearsal, by_namespace = self._rehearsal, dict[str, list[Pod]]()
        found, keys = list(verdicts), {}
        valid = [(n, verdict.admitted) for n, verdict in enumerate(found) if verdict.admitted]
        self._apply(items)
        for pod in rehearsal.watches.pods.items.values():
            by_namespace.setdefault(pod.metadata.namespace, []).append(pod)
        for n, admitted in valid:
            owner = found[n].pod_set.owner
            gone = self._take_out_its_pods(owner, admitted, by_namespace.get(owner.namespace, ()))
            found[n] = replace(found[n], replaces=gone)
        await rehearsal.begin()
        # Higher priorities first, as they would take the room of the others.
        for n, admitted in sorted(valid, key=lambda entry: -entry[1].pod.spec.priority):
            found[n], keys[n] = await self._add(found[n], admitted)
        # A gang of several templates starts only with its last.
        uses = {found[n].pod_set.owner.where: found[n].account for n in keys}
        for n, admitted in valid:
            verdict = self._concluded(found[n], keys[n])
            verdict = replace(verdict, account=uses[verdict.pod_set.owner.where])
            crowded = traps.of_places(verdict.pod_set, admitted, verdict.places or ())
            found[n] = replace(verdict, traps=[*verdict.traps, *crowded])
        for n, admitted in valid:
            verdict = found[n]
            owner, running = verdict.pod_set.owner, len(verdict.places or ()) + verdict.later
            surges = owner.kind == "Deployment" and rollouts.must_surge(owner.tree["spec"], running)
            if surges and not await self._has_room_to_surge(verdict, admitted):
                found[n] = replace(verdict, traps=[*verdict.traps, traps.NO_ROOM_TO_SURGE])
        return found
