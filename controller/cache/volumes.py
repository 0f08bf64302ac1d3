"""Where a pod's volumes let it be bound, judged as kube-scheduler's volume binder judges it.

Each claim is judged by itself, and a provisioner is taken to have room. So a node that is ruled
out here would be refused, and one that is not may still be.
"""

from collections.abc import Iterable, Iterator
from fractions import Fraction

from controller.cache.limits import Limits
from controller.cache.storage import Status, StorageClass, Volume, VolumeClaim, VolumeClaimSpec
from controller.cache.watches import Watches
from controller.scheduler.placement import pod_rules
from gpu_core.k8s import node_selection
from gpu_core.k8s.objects import Metadata, NodeSelector, NodeTerm, Requirement
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.quantity import stored_quantity
from gpu_core.runtime.steps import Steps

_MAX_REMEMBERED = 256
_UNBOUND = (
    "no room is made for it until its volume claims are bound; `kubectl get pvc` shows which is not"
)
_NO_VOLUME = (
    "no room is made for it while no PersistentVolume suits one of its volume claims; "
    "`kubectl get pvc` shows which is not bound"
)
_IN_USE = "no room is made for it while another pod has one of its ReadWriteOncePod volume claims"


def _size(amounts: dict[str, str]) -> Fraction:
    return stored_quantity(amounts.get("storage", "0"))


def _could_hold(volume: Volume, claim: VolumeClaim) -> bool:
    """The tests that even a volume which is kept for the claim has to pass."""
    has, asks = volume.spec, claim.spec
    return (
        has.volume_mode == asks.volume_mode
        and has.volume_attributes_class_name == asks.volume_attributes_class_name
        and _size(has.capacity) >= _size(asks.resources.requests)
    )


def _is_kept_for(volume: Volume, claim: VolumeClaim) -> bool:
    kept_for = volume.spec.claim_ref
    is_named = kept_for is not None and kept_for.uid in ("", claim.metadata.uid)
    return is_named and not volume.metadata.deletion_timestamp and _could_hold(volume, claim)


def _topology_terms(storage_class: StorageClass) -> Iterator[NodeTerm]:
    for topology in storage_class.allowed_topologies:
        rules = topology.match_label_expressions
        yield NodeTerm(
            match_expressions=tuple(
                Requirement(key=rule.key, operator="In", values=rule.values) for rule in rules
            )
        )


def nodes_for(
    claim: VolumeClaim, storage_class: StorageClass, available: Iterable[Volume]
) -> Steps[NodeSelector | None]:
    """Where one of the class's available volumes suits the claim, or one can be made. None for all."""
    terms = dict.fromkeys(_topology_terms(storage_class) if storage_class.provisions else ())
    labels, modes = pod_rules.match_of(claim.spec.selector), set(claim.spec.access_modes)
    for volume in available:
        yield
        if not _could_hold(volume, claim) or not modes.issubset(volume.spec.access_modes):
            continue
        if labels is None or labels.holds(volume.metadata.labels):
            if (required := volume.spec.node_affinity.required) is None:
                return None
            terms |= dict.fromkeys(required.node_selector_terms)
    return node_selection.any_of(terms)


def _offer(volume: Volume | None) -> object:
    """All that a claim's nodes depend on, of a volume."""
    if volume is None:
        return None
    meta = volume.metadata
    return volume.spec, volume.class_name, volume.is_available, meta.labels, meta.deletion_timestamp


class Volumes:
    """Looks up pods' volumes. Claims that ask for the same share one search of the available ones."""

    def __init__(self, watches: Watches) -> None:
        self._watches = watches
        self._found: dict[tuple[str, str], NodeSelector | None] = {}
        watches.volumes.subscribe(self._on_volume)
        watches.storage_classes.subscribe(self._forget)

    def _on_volume(self, old: Volume | None, new: Volume | None) -> None:
        if any(volume and volume.is_available for volume in (old, new)):
            self._forget()

    def _forget(self, *_: object) -> None:
        # A new dict, so that a search which is under way notes its result in the old one.
        self._found = {}

    def limits_of(self, pod: Pod) -> Steps[Limits]:
        if pod.spec.node_name:
            return Limits(hindrance=_UNBOUND if not self._are_all_bound(pod) else "")
        parts = []
        for key in dict.fromkeys(pod.volume_claim_keys()):
            claim = self._watches.volume_claims.get(key)
            if claim is None or claim.metadata.deletion_timestamp or claim.status.phase == "Lost":
                parts.append(Limits(hindrance=_UNBOUND))
                continue
            parts.append((yield from self._limits_by(claim)))
            users = self._watches.bound_pods_by_volume_claim[key] if claim.is_for_one_pod else ()
            if any(user.key != pod.key for user in users):
                parts.append(Limits(hindrance=_IN_USE))
            yield
        return Limits.of_all(parts)

    def _are_all_bound(self, pod: Pod) -> bool:
        """A pod that names its node passes no scheduler, so nothing is bound on its account."""
        claims = map(self._watches.volume_claims.get, pod.volume_claim_keys())
        return all(claim and claim.status.phase == "Bound" for claim in claims)

    def _limits_by(self, claim: VolumeClaim) -> Steps[Limits]:
        watches, is_bound = self._watches, claim.status.phase == "Bound"
        if name := claim.spec.volume_name:
            if (volume := watches.volumes.get(name)) is None:
                return Limits(hindrance=_UNBOUND)
            return Limits.to(volume.spec.node_affinity.required, "" if is_bound else _UNBOUND)
        if is_bound:
            return Limits()
        storage_class = watches.storage_classes.get(claim.class_name)
        selected = node_selection.only_node(claim.selected_node) if claim.selected_node else None
        if storage_class is None or not storage_class.waits_for_a_pod:
            return Limits.to(selected, _UNBOUND)
        if selected:
            return Limits.to(selected)
        for volume in watches.volumes_by_claim[claim.key]:
            if _is_kept_for(volume, claim):
                return Limits.to(volume.spec.node_affinity.required)
        if storage_class.provisions_anywhere:
            return Limits()
        nodes = yield from self._search(claim, storage_class)
        return Limits.to(nodes, _NO_VOLUME if nodes and not nodes.node_selector_terms else "")

    def _search(
        self, claim: VolumeClaim, storage_class: StorageClass
    ) -> Steps[NodeSelector | None]:
        if len(self._found) > _MAX_REMEMBERED:
            self._forget()
        found, key = self._found, (storage_class.key, claim.spec.model_dump_json())
        if key not in found:
            available = self._watches.available_volumes_by_class[storage_class.key]
            found[key] = yield from nodes_for(claim, storage_class, available)
        return found[key]

    def claims_touched_by(self, old: Volume | None, new: Volume | None) -> set[str]:
        """The keys of the claims whose limits this change to a volume may have changed."""
        watches, keys = self._watches, set[str]()
        for volume in filter(None, (old, new) if _offer(old) != _offer(new) else ()):
            storage_class = watches.storage_classes.get(volume.class_name)
            if volume.claim_key:
                keys.add(volume.claim_key)
            elif volume.is_available and storage_class and not storage_class.provisions_anywhere:
                unbound = watches.unbound_volume_claims_by_class[storage_class.key]
                awaited = (c for c in unbound if watches.unbound_pods_by_volume_claim[c.key])
                keys.update(claim.key for claim in awaited if _could_hold(volume, claim))
        return keys

    def assume_bound(self, metadata: Metadata, volume_name: str) -> None:
        """For a rehearsal: a claim that is yet to be made counts as bound, to this volume if it exists."""
        spec = VolumeClaimSpec(
            volume_name=volume_name if self._watches.volumes.get(volume_name) else ""
        )
        self._watches.volume_claims.put(
            VolumeClaim(metadata=metadata, spec=spec, status=Status(phase="Bound"))
        )
