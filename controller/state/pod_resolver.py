"""Sorts a pod's claims into ours and others', and works out what the pod demands."""

import contextlib
import functools
from dataclasses import dataclass, field

from controller.placement import node_filters, offers, pod_resources, resolve
from controller.placement.cel import CelSelector
from controller.placement.demand import Demand, NodeNeeds, Request
from controller.state.cluster import Cluster
from controller.state.ledger import Holding, Ledger
from controller.state.watches import Watches
from dra_driver.api import containers, devices, names, resource_names
from dra_driver.api.config import Reference, read_config, read_spec
from dra_driver.api.model import InputError
from dra_driver.api.objects import Claim, ExactRequest, NodeSelector, Toleration
from dra_driver.api.pod import Pod
from dra_driver.api.policy import Policy
from dra_driver.api.settings import Settings

_SELECTED_NODE = "volume.kubernetes.io/selected-node"


class MissingError(InputError):
    """An object that the pod needs has not been created yet."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass
class PodClaims:
    by_alias: dict[str, Claim] = field(default_factory=dict)
    """Ours, by their names in the pod's resourceClaims."""
    unallocated: list[Claim] = field(default_factory=list)
    held: list[tuple[Claim, Holding]] = field(default_factory=list)
    foreign: list[Claim] = field(default_factory=list)


class PodResolver:
    def __init__(self, watches: Watches, ledger: Ledger, cluster: Cluster, policy: Policy) -> None:
        self._watches = watches
        self._ledger = ledger
        self._cluster = cluster
        self._policy = policy
        self._context = resolve.Context(
            watches.classes.items,
            self._parameters,
            lambda claim: watches.pods_by_claim[claim.key],
            policy,
            cluster.tolerated,
        )
        self._matches_a_device = functools.lru_cache(maxsize=256)(self._search_devices)
        for store in (watches.classes, watches.gpu_nodes):
            store.subscribe(lambda *_: self._matches_a_device.cache_clear())

    def _parameters(self, namespace: str, reference: Reference) -> Settings:
        where = f"{reference.kind} {namespace}/{reference.name}"
        found = self._watches.parameters[reference.kind].get(f"{namespace}/{reference.name}")
        if found is None:
            raise MissingError(
                "MissingParameters", f"{where} does not exist; create it, or correct the name"
            )
        return read_spec(reference.kind, found.spec, where)

    def _search_devices(self, selectors: tuple[CelSelector, ...]) -> bool:
        cards = [card for node in self._cluster.placer().nodes.values() for card in node.cards]
        by_identity = any(selector.reads_identity for selector in selectors)
        for card in cards if by_identity else {card.model for card in cards}:
            for placement in (None, *devices.placements(card.gpu)):
                try:
                    if all(s.matches(offers.device_of(card, placement)) for s in selectors):
                        return True
                except InputError:
                    continue
        return False

    def _is_ours(self, exact: ExactRequest) -> bool:
        device_class = self._watches.classes.get(exact.device_class_name)
        if device_class is None:
            return exact.device_class_name in (names.GPU_CLASS, names.MIG_CLASS)
        if any(s.cel and names.DRIVER in s.cel.expression for s in device_class.spec.selectors):
            return True
        try:
            return self._matches_a_device(resolve.selectors_for(exact, device_class))
        except InputError:
            return any(s.cel and names.DRIVER in s.cel.expression for s in exact.selectors)

    def _claim_is_ours(self, claim: Claim) -> bool:
        verdicts = {
            n: self._is_ours(e) for r in claim.spec.devices.requests for n, e in r.options()
        }
        if any(verdicts.values()) and not all(verdicts.values()):
            other = next(name for name, ours in verdicts.items() if not ours)
            raise InputError(
                f"claim {claim.key}: request {other} is not for {names.DRIVER}, and one claim cannot "
                "mix drivers; move it to a claim of its own"
            )
        return any(verdicts.values())

    def claims_of(self, pod: Pod) -> PodClaims | None:
        """None while Kubernetes is still making the pod's claims from their templates."""
        keys, found, seen = pod.claim_keys(), PodClaims(), set()
        if None in keys.values():
            return None
        for alias, key in keys.items():
            claim = self._watches.claims.get(key or "")
            if claim is None or (claim.metadata.deletion_timestamp and not self._ledger.get(claim)):
                raise MissingError("MissingClaim", f"ResourceClaim {key} does not exist; create it")
            holding = self._ledger.get(claim)
            ours = bool(holding) or (not claim.status.allocation and self._claim_is_ours(claim))
            if ours:
                found.by_alias[alias] = claim
            if key not in seen:
                seen.add(key)
                if holding:
                    found.held.append((claim, holding))
                else:
                    (found.unallocated if ours else found.foreign).append(claim)
        return found

    def tolerations_to_add(
        self, pod: Pod, claims: PodClaims, requests: tuple[Request, ...] = ()
    ) -> tuple[Toleration, ...]:
        """`requests` bring the types that classes give by default."""
        key, types = self._policy.toleration_key, self._gpu_types(claims) | _types(requests)
        wanted = [Toleration(key=names.GPU_TAINT, operator="Exists", effect="NoSchedule")]
        wanted += [
            Toleration(key=key, value=name, effect="NoSchedule") for name in sorted(types) if key
        ]
        return (
            () if pod.spec.node_name else tuple(t for t in wanted if t not in pod.spec.tolerations)
        )

    def _gpu_types(self, claims: PodClaims) -> set[str]:
        """Of allocated claims too: a pod that joins one needs its toleration as well."""
        types = set()
        for claim in claims.by_alias.values():
            for parameters in filter(
                None, (c.parameters_for(names.DRIVER) for c in claim.spec.devices.config)
            ):
                with contextlib.suppress(InputError):
                    found = read_config(parameters, "")
                    settings = (
                        self._parameters(claim.metadata.namespace, found)
                        if isinstance(found, Reference)
                        else found
                    )
                    types.add(settings.gpu_type or "")
        return types - {""}

    def _volume_selectors(self, pod: Pod) -> list[NodeSelector]:
        selectors = []
        for key in _volume_claim_keys(pod):
            volume_claim = self._watches.volume_claims.get(key)
            volume = (
                self._watches.volumes.get(volume_claim.spec.get("volumeName", ""))
                if volume_claim
                else None
            )
            if volume and (required := volume.spec.get("nodeAffinity", {}).get("required")):
                selectors.append(NodeSelector.model_validate(required))
            elif (
                volume_claim
                and not volume_claim.spec.get("volumeName")
                and (node := volume_claim.metadata.annotations.get(_SELECTED_NODE))
            ):
                selectors.append(node_filters.only_node(node))  # its volume is being made there
        return selectors

    def demand_of(self, pod: Pod, claims: PodClaims) -> tuple[Demand, tuple[Toleration, ...]]:
        """Also returns the tolerations that the demand counts on our adding to the pod."""
        granted = [
            use for claim, held in claims.held for use in containers.uses_of(claim.key, held.grants)
        ]
        requests, constraints = resolve.resolve(
            pod, claims.unallocated, claims.by_alias, granted, self._context
        )
        added = self.tolerations_to_add(pod, claims, requests)
        allocations = [claim.status.allocation for claim in claims.foreign]
        elsewhere = [a.node_selector for a in allocations if a and a.node_selector]
        resources = pod_resources.requests_of(pod)
        needs = NodeNeeds(
            resources=resources,
            selectors=(*node_filters.selectors_of(pod), *elsewhere, *self._volume_selectors(pod)),
            tolerations=pod.spec.tolerations + added,
            pinned_to=pod.spec.node_name or next((held.node for _, held in claims.held), ""),
            bound=bool(pod.spec.node_name),
            features=node_filters.features_of(pod),
            by_class=resource_names.backed_by_classes(
                dict(resources), self._watches.classes.items.values()
            ),
        )
        return Demand(requests, constraints, needs), added

    def past_demand(self, pod: Pod) -> Demand | None:
        """What a pod that is placed already once asked for."""
        try:
            claims = self.claims_of(pod)
            if not claims or not claims.held:
                return None
            placed = [claim for claim, _ in claims.held]
            requests, _ = resolve.resolve(pod, placed, claims.by_alias, [], self._context)
        except InputError:
            return None
        return Demand(requests, node=NodeNeeds(pod_resources.requests_of(pod)))


def _types(requests: tuple[Request, ...]) -> set[str]:
    return {o.want.on_gpu.gpu_type for r in requests for o in r.options if o.want.on_gpu.gpu_type}


def _volume_claim_keys(pod: Pod) -> list[str]:
    return [
        f"{pod.metadata.namespace}/"
        + (
            v.persistent_volume_claim.claim_name
            if v.persistent_volume_claim
            else f"{pod.metadata.name}-{v.name}"
        )
        for v in pod.spec.volumes
        if v.persistent_volume_claim or v.ephemeral is not None
    ]
