"""From a pod and its claims to a Demand: classes, config precedence, clients and groups."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from controller.scheduler.placement.demand import Constraint, DeviceNeeds, Option, Request, one_copy
from gpu_core import cel
from gpu_core.api import containers, hold, mps_users, precedence
from gpu_core.api.config import Reference
from gpu_core.api.containers import Use, check_containers, user_of
from gpu_core.api.policy import Policy
from gpu_core.api.precedence import Winners
from gpu_core.api.reasons import NoFit, Reason, ReasonError
from gpu_core.api.settings import Settings
from gpu_core.api.share import Role, Strategy
from gpu_core.cel import CelSelector
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Claim, DeviceClass, DeviceSelector, DeviceToleration, ExactRequest
from gpu_core.k8s.pod import Pod
from gpu_core.k8s.taints import DeviceTaint
from gpu_core.runtime.steps import Steps

MAX_OPTIONS = 256
MAX_SELECTOR_TEXT = 64 * 1024
# Kubernetes reserves a claim for no more pods than this.
_MAX_CONSUMERS = 256


@dataclass(frozen=True)
class Context:
    """What resolving needs to know of the rest of the cluster."""

    classes: Mapping[str, DeviceClass]
    parameters: Callable[[str, Reference], Settings]
    """Reads a namespace's parameters object. Raises InputError if it is missing or bad."""
    pods_naming: Callable[[Claim], Iterable[Pod]]
    policy: Policy
    tolerated: Callable[[Sequence[DeviceToleration]], frozenset[DeviceTaint]]
    """The cluster's device taints that these tolerations cover at present."""


def compiled(selectors: Iterable[DeviceSelector]) -> Steps[tuple[CelSelector, ...]]:
    found = []
    for selector in selectors:
        if selector.cel:
            found.append(cel.compile_selector(selector.cel.expression))
            yield
    if (cost := sum(selector.cost for selector in found)) > cel.MAX_COST:
        raise ReasonError(Reason.TOO_COSTLY, f"its selectors together {cel.describe_excess(cost)}")
    return tuple(found)


def check_settings(settings: Settings, exact: ExactRequest, policy: Policy, where: str) -> None:
    count = None if exact.allocation_mode == "All" else exact.count
    if settings.count is not None and settings.count != count:
        raise InputError(
            f"{where}: the parameters have count: {settings.count}, but the request asks for "
            f"{count or 'All'}; make the two agree"
        )
    if settings.scope == "Cluster" and not policy.allow_cluster_scope:
        others = "Namespace or Team" if policy.allocator == "controller" else "Namespace"
        raise InputError(f"{where}: sharing.scope: Cluster is forbidden here; write {others}")


def check_size(pod: Pod, by_alias: Mapping[str, Claim]) -> None:
    """Raises InputError for a pod that is past the limits on one pod."""
    claims = {claim.key: claim for claim in by_alias.values()}
    options = [exact for claim in claims.values() for exact in claim.options().values()]
    text = sum(len(s.cel.expression) for exact in options for s in exact.selectors if s.cel)
    users = sum(bool(container.resources.claims) for container in pod.spec.all_containers())
    for amount, limit, what in (
        (len(options), MAX_OPTIONS, "GPU requests and alternatives"),
        (text, MAX_SELECTOR_TEXT, "characters of selectors"),
        (users, containers.MAX_USERS, "containers with claims"),
    ):
        if amount > limit:
            message = f"pod {pod.key} has {amount} {what}, and the limit is {limit}; split it"
            raise ReasonError(Reason.TOO_COSTLY, message)


def _class_of(claim: Claim, name: str, exact: ExactRequest, context: Context) -> DeviceClass:
    device_class = context.classes.get(exact.device_class_name)
    if device_class is None:
        raise InputError(
            f"claim {claim.key}: request {name}: there is no DeviceClass {exact.device_class_name}"
        )
    return device_class


def _winners(claim: Claim, context: Context) -> Steps[dict[str, Winners]]:
    """The configs that apply to each of the claim's requests and alternatives."""
    look_up = functools.partial(context.parameters, claim.metadata.namespace)
    own, found = [], {}
    for config in precedence.read(claim.spec.devices.config, f"claim {claim.key}: ", look_up):
        own.append(config)
        yield
    for name, exact in claim.options().items():
        defaults = precedence.of_class(_class_of(claim, name, exact, context), look_up)
        winners = precedence.winners([*defaults, *own], name)
        found[name] = winners if claim.belongs_to_a_pod else winners.for_named_claim()
        yield
    return found


def gpu_types(claims: Iterable[Claim], context: Context) -> Steps[set[str]]:
    """The types that these claims ask for, whether or not they are allocated yet."""
    types = set()
    for claim in claims:
        # The parameters of an allocated claim may have been deleted since.
        with contextlib.suppress(InputError):
            for winners in (yield from _winners(claim, context)).values():
                types |= {*winners.on_gpu.gpu_types, *winners.on_mig.gpu_types}
    return types


def _needs_of(
    claim: Claim, name: str, exact: ExactRequest, winners: Winners, context: Context
) -> Steps[DeviceNeeds]:
    where = f"claim {claim.key}: request {name}"
    if exact.capacity and exact.capacity.requests:
        raise InputError(f"{where}: capacity.requests is not supported; use GpuClaimParameters")
    if exact.derived_attributes:
        raise InputError(
            f"{where}: derivedAttributes is not supported; remove it, and name an attribute that "
            "the devices have"
        )
    for settings in (winners.on_gpu, winners.on_mig):
        check_settings(settings, exact, context.policy, where)
    of_class = _class_of(claim, name, exact, context).spec.selectors
    try:
        selectors = yield from compiled((*of_class, *exact.selectors))
    except InputError as error:
        raise ReasonError(NoFit.of(error).reason, f"{where}: {error}") from error
    return DeviceNeeds(
        claim.metadata.namespace,
        selectors,
        winners.on_gpu,
        winners.on_mig,
        winners.wrong_type,
        Role.ADMIN if exact.admin_access else Role.USE,
        policy=context.policy,
        tolerated=context.tolerated(exact.tolerations),
    )


def _strategies(needs: DeviceNeeds) -> set[Strategy]:
    if needs.role is not Role.USE:
        return {Strategy.EXCLUSIVE}
    return {needs.on_gpu.strategy, needs.on_mig.strategy}


def _groups(
    pod: Pod, claim: Claim, device_needs: Mapping[str, DeviceNeeds], winners: Mapping[str, Winners]
) -> Steps[dict[str, str]]:
    """Requests under one MPS or cGPU config that a container uses together form one group."""
    groups = {name: name for name in device_needs}
    grouping = {Strategy.MPS, Strategy.CGPU}
    joinable = [name for name, needs in device_needs.items() if _strategies(needs) & grouping]
    users = {name: {c.name for c in pod.users_of(claim.key, name)} for name in joinable}
    for index, name in enumerate(joinable):
        for other in joinable[:index]:
            old, new = groups[name], groups[other]
            are_alternatives = name.partition("/")[0] == other.partition("/")[0]
            if old == new or are_alternatives or winners[name].last != winners[other].last:
                continue
            if not users[name].isdisjoint(users[other]):
                groups = {key: new if group == old else group for key, group in groups.items()}
        yield
    return groups


def _with_clients(
    needs: DeviceNeeds, pod: Pod, claim: Claim, name: str, context: Context
) -> Steps[DeviceNeeds]:
    is_mps = Strategy.MPS in _strategies(needs) or needs.on_gpu.node_labels is not None
    user = user_of(pod, claim.key, name) if is_mps else ""
    own = clients = max(1, pod.clients_of(claim.key, name))
    for other in list(itertools.islice(context.pods_naming(claim), _MAX_CONSUMERS)):
        if other.key != pod.key:
            if not is_mps or mps_users.same(user_of(other, claim.key, name), user):
                clients += other.clients_of(claim.key, name)
            yield
    # Pods that have come since its start was planned must not make it outgrow the planned room.
    if (record := hold.read(pod)) and record.purpose == hold.PLANNED:
        planned = (held.share.clients for held in record.shares)
        clients = min(clients, max([own, *planned]))
    return replace(needs, user=user, own_clients=own, clients=clients)


def _requests(pod: Pod, claim: Claim, position: int, context: Context) -> Steps[list[Request]]:
    exacts, device_needs, options = claim.options(), {}, {}
    winners = yield from _winners(claim, context)
    for name, exact in exacts.items():
        device_needs[name] = yield from _needs_of(claim, name, exact, winners[name], context)
    groups = yield from _groups(pod, claim, device_needs, winners)
    for name, needs in device_needs.items():
        count = None if exacts[name].allocation_mode == "All" else exacts[name].count
        size = sum(exacts[other].count for other in device_needs if groups[other] == groups[name])
        for key, _ in needs.on_gpu.memory_mib_by_device + needs.on_mig.memory_mib_by_device:
            if isinstance(key, int) and key >= size and count is not None:
                raise InputError(
                    f"claim {claim.key}: request {name}: defaultPerDevicePinnedMemoryLimit: {key} is "
                    f"not a position among its {size} devices; count from 0"
                )
        needs = replace(needs, several=size > 1 or count is None)
        needs = yield from _with_clients(needs, pod, claim, name, context)
        options[name] = Option(name, one_copy(needs), count, groups[name])
        yield
    return [
        Request(position, tuple(options[name] for name, _ in request.options()))
        for request in claim.spec.devices.requests
    ]


def constraints_of(claim: Claim, position: int) -> Iterator[Constraint]:
    options = claim.options()
    for rule in claim.spec.devices.constraints:
        named = set(rule.requests)
        bound = frozenset(n for n in options if not named or {n, n.partition("/")[0]} & named)
        attribute = rule.match_attribute or rule.distinct_attribute or ""
        yield Constraint(position, attribute, bound, distinct=rule.distinct_attribute is not None)


def _with_families(
    pod: Pod, requests: list[Request], placing: Sequence[Claim], by_alias: Mapping[str, Claim]
) -> list[Request]:
    """Ties MIG claims to the claim that their gpuClaimName names, and puts parents first."""

    def parent_of(option: Option, claim: Claim) -> str | None:
        if (alias := option.needs.on_gpu.parent_claim) is None:
            return None
        named = by_alias.get(alias) or next(
            (c for c in by_alias.values() if c.metadata.name == alias), None
        )
        if named is None or named is claim:
            raise InputError(
                f"claim {claim.key}: gpuClaimName: {alias} is not another GPU claim in the "
                f"resourceClaims of pod {pod.key}, which has {', '.join(by_alias)}"
            )
        return named.metadata.uid

    parents = {parent_of(o, placing[r.claim]) for r in requests for o in r.options} - {None}
    if not parents:
        return requests

    def tied(option: Option, claim: Claim) -> Option:
        if claim.metadata.uid in parents:
            needs = replace(option.needs, role=Role.MIG_PARENT, family=claim.metadata.uid)
            return replace(option, needs=needs)
        return replace(option, needs=replace(option.needs, family=parent_of(option, claim)))

    linked = [
        Request(r.claim, tuple(tied(o, placing[r.claim]) for o in r.options)) for r in requests
    ]
    return sorted(linked, key=lambda request: request.options[0].needs.role is not Role.MIG_PARENT)


def resolve(
    pod: Pod,
    placing: Sequence[Claim],
    by_alias: Mapping[str, Claim],
    granted: Sequence[Use],
    context: Context,
) -> Steps[tuple[tuple[Request, ...], tuple[Constraint, ...]]]:
    """What the pod's unallocated claims, `placing`, ask for. `by_alias` has its others too."""
    check_size(pod, by_alias)
    requests: list[Request] = []
    for position, claim in enumerate(placing):
        requests += yield from _requests(pod, claim, position, context)
    requests = _with_families(pod, requests, placing, by_alias)
    uses = [
        Use(
            placing[request.claim].key,
            option.name,
            option.group,
            strategy,
            is_admin=option.needs.role is Role.ADMIN,
        )
        for request in requests
        for option in request.options
        for strategy in _strategies(option.needs)
        if option.needs.role is not Role.MIG_PARENT
    ]
    check_containers(pod, [*granted, *uses])
    constraints = (c for i, claim in enumerate(placing) for c in constraints_of(claim, i))
    return tuple(requests), tuple(constraints)
