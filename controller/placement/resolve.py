"""From a pod and its claims to a Demand: classes, config precedence, clients and groups."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from controller.placement.cel import CelSelector, compile_selector
from controller.placement.demand import Constraint, Option, Request, Want
from dra_driver.api import mps_users, names
from dra_driver.api.config import Reference, read_config
from dra_driver.api.containers import Use, check_containers, user_of
from dra_driver.api.model import InputError
from dra_driver.api.objects import Claim, DeviceClass, DeviceConfig, DeviceToleration, ExactRequest
from dra_driver.api.pod import Pod
from dra_driver.api.policy import Policy
from dra_driver.api.settings import Settings
from dra_driver.api.share import Role, Strategy
from dra_driver.api.taints import DeviceTaint


@dataclass(frozen=True)
class Context:
    classes: Mapping[str, DeviceClass]
    parameters: Callable[[str, Reference], Settings]
    """From a namespace and a reference. Raises InputError if the object is missing or bad."""
    pods_naming: Callable[[Claim], Iterable[Pod]]
    policy: Policy
    tolerated: Callable[[Sequence[DeviceToleration]], frozenset[DeviceTaint]]
    """The cluster's device taints that these tolerations cover at present."""


def selectors_for(exact: ExactRequest, device_class: DeviceClass) -> tuple[CelSelector, ...]:
    given = (*device_class.spec.selectors, *exact.selectors)
    return tuple(compile_selector(selector.cel.expression) for selector in given if selector.cel)


def check_settings(settings: Settings, exact: ExactRequest, policy: Policy, where: str) -> None:
    count = None if exact.allocation_mode == "All" else exact.count
    if settings.count is not None and settings.count != count:
        raise InputError(
            f"{where}: the parameters have count: {settings.count}, but the request asks for "
            f"{count or 'All'}; make the two agree"
        )
    if settings.scope == "Cluster" and not policy.allow_cluster_scope:
        raise InputError(f"{where}: sharing.scope: Cluster is forbidden here; write Namespace")


def applying(claim: Claim, name: str, device_class: DeviceClass) -> list[tuple[str, DeviceConfig]]:
    """In rising precedence, each with the words that name it in an error."""
    of_class = [
        (f"DeviceClass {device_class.key}: config[{i}]", c)
        for i, c in enumerate(device_class.spec.config)
    ]
    of_claim = [
        (f"claim {claim.key}: config[{i}]", config)
        for i, config in enumerate(claim.spec.devices.config)
        if config.covers(name)
    ]
    return [
        entry for entry in of_class + of_claim if entry[1].parameters_for(names.DRIVER) is not None
    ]


def _want(claim: Claim, name: str, exact: ExactRequest, context: Context) -> tuple[Want, str]:
    """Also returns which config won, since requests under one config may form a group."""
    where = f"claim {claim.key}: request {name}"
    device_class = context.classes.get(exact.device_class_name)
    if device_class is None:
        raise InputError(f"{where}: there is no DeviceClass {exact.device_class_name}")
    if exact.capacity and exact.capacity.requests:
        raise InputError(f"{where}: capacity.requests is not supported; use GpuClaimParameters")
    if exact.derived_attributes:
        raise InputError(
            f"{where}: derivedAttributes is not supported; remove it, and name an attribute that "
            "the devices have"
        )
    want = Want(
        claim.metadata.namespace,
        selectors_for(exact, device_class),
        policy=context.policy,
        tolerated=context.tolerated(exact.tolerations),
    )
    winner = ""
    for winner, config in applying(claim, name, device_class):
        settings = read_config(config.parameters_for(names.DRIVER) or {}, winner)
        if isinstance(settings, Reference):
            settings = context.parameters(claim.metadata.namespace, settings)
        if not claim.belongs_to_a_pod:
            settings = settings.for_named_claim()
        if settings.applies_to == "any":
            want = replace(want, on_gpu=settings, on_mig=settings, wrong_type=None)
        elif settings.applies_to == "gpu":
            want = replace(want, on_gpu=settings, wrong_type="mig" if config.requests else None)
        else:
            want = replace(want, on_mig=settings, wrong_type="gpu" if config.requests else None)
    for settings in (want.on_gpu, want.on_mig):
        check_settings(settings, exact, context.policy, where)
    return replace(want, role=Role.ADMIN) if exact.admin_access else want, winner


def _strategies(want: Want) -> set[Strategy]:
    return (
        {want.on_gpu.strategy, want.on_mig.strategy}
        if want.role is Role.USE
        else {Strategy.EXCLUSIVE}
    )


def _groups(pod: Pod, claim: Claim, wants: Mapping[str, tuple[Want, str]]) -> dict[str, str]:
    """Requests under one MPS or cGPU config that a container uses together form one group."""
    groups = {name: name for name in wants}
    users = {name: {c.name for c in pod.users_of(claim.key, name)} for name in wants}
    joinable = [
        n for n, (want, _) in wants.items() if _strategies(want) & {Strategy.MPS, Strategy.CGPU}
    ]
    for index, name in enumerate(joinable):
        for other in joinable[:index]:
            alternatives = name.partition("/")[0] == other.partition("/")[0]
            if (
                wants[name][1] == wants[other][1]
                and users[name] & users[other]
                and not alternatives
            ):
                old, new = groups[name], groups[other]
                groups = {key: new if group == old else group for key, group in groups.items()}
    return groups


def _with_clients(want: Want, pod: Pod, claim: Claim, name: str, context: Context) -> Want:
    is_mps = Strategy.MPS in _strategies(want) or want.on_gpu.node_labels is not None
    user = user_of(pod, claim.key, name) if is_mps else ""
    own = max(1, pod.clients_of(claim.key, name))
    others = sum(
        other.clients_of(claim.key, name)
        for other in context.pods_naming(claim)
        if other.key != pod.key
        and (not is_mps or mps_users.same(user_of(other, claim.key, name), user))
    )
    return replace(want, user=user, own_clients=own, clients=own + others)


def _requests(pod: Pod, claim: Claim, position: int, context: Context) -> list[Request]:
    exacts = {name: exact for r in claim.spec.devices.requests for name, exact in r.options()}
    wants = {name: _want(claim, name, exact, context) for name, exact in exacts.items()}
    groups, options = _groups(pod, claim, wants), {}
    for name, (want, _) in wants.items():
        count = None if exacts[name].allocation_mode == "All" else exacts[name].count
        members = [exacts[other] for other in wants if groups[other] == groups[name]]
        size = sum(member.count for member in members)
        for key, _ in want.on_gpu.memory_mib_by_device + want.on_mig.memory_mib_by_device:
            if isinstance(key, int) and key >= size and count is not None:
                raise InputError(
                    f"claim {claim.key}: request {name}: defaultPerDevicePinnedMemoryLimit: {key} is "
                    f"not a position among its {size} devices; count from 0"
                )
        want = replace(
            _with_clients(want, pod, claim, name, context), several=size > 1 or count is None
        )
        options[name] = Option(name, want, count, groups[name])
    return [
        Request(position, tuple(options[name] for name, _ in request.options()))
        for request in claim.spec.devices.requests
    ]


def _constraints(claim: Claim, position: int) -> list[Constraint]:
    options = [name for request in claim.spec.devices.requests for name, _ in request.options()]
    return [
        Constraint(
            position,
            rule.match_attribute or rule.distinct_attribute or "",
            frozenset(
                n
                for n in options
                if not rule.requests or {n, n.partition("/")[0]} & set(rule.requests)
            ),
            distinct=rule.distinct_attribute is not None,
        )
        for rule in claim.spec.devices.constraints
    ]


def _with_families(
    pod: Pod, requests: list[Request], placing: Sequence[Claim], by_alias: Mapping[str, Claim]
) -> list[Request]:
    """Ties MIG claims to the claim that their gpuClaimName names, and puts parents first."""

    def parent_of(option: Option, claim: Claim) -> str | None:
        if (alias := option.want.on_gpu.parent_claim) is None:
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
            want = replace(option.want, role=Role.MIG_PARENT, family=claim.metadata.uid)
            return replace(option, want=want)
        return replace(option, want=replace(option.want, family=parent_of(option, claim)))

    linked = [
        Request(r.claim, tuple(tied(o, placing[r.claim]) for o in r.options)) for r in requests
    ]
    return sorted(linked, key=lambda request: request.options[0].want.role is not Role.MIG_PARENT)


def resolve(
    pod: Pod,
    placing: Sequence[Claim],
    by_alias: Mapping[str, Claim],
    granted: Sequence[Use],
    context: Context,
) -> tuple[tuple[Request, ...], tuple[Constraint, ...]]:
    """`placing` are our unallocated claims of the pod; `by_alias` has the allocated ones too."""
    requests = [r for i, claim in enumerate(placing) for r in _requests(pod, claim, i, context)]
    requests = _with_families(pod, requests, placing, by_alias)
    uses = [
        Use(placing[request.claim].key, option.name, option.group, strategy)
        for request in requests
        for option in request.options
        for strategy in _strategies(option.want)
        if option.want.role is not Role.MIG_PARENT
    ]
    check_containers(pod, [*granted, *uses])
    return tuple(requests), tuple(
        c for i, claim in enumerate(placing) for c in _constraints(claim, i)
    )
