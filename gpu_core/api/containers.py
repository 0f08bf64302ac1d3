"""What a pod's containers mean for sharing: whose they are, and what they can combine."""

import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpu_core.api import mps_users
from gpu_core.api.grant import Grant
from gpu_core.api.share import Role, Strategy
from gpu_core.booking import cgpu
from gpu_core.k8s.model import InputError, some
from gpu_core.k8s.pod import Container, Pod

SHM = "/dev/shm"
MAX_USERS = 128
"""The containers of one pod that may use GPUs."""


@dataclass(frozen=True)
class Use:
    """One way in which a request may be served, for judging what a container can combine."""

    claim_key: str
    request: str
    group: str
    strategy: Strategy
    is_admin: bool = False
    """It is for watching a GPU, which works beside an MPS share."""


def user_of(pod: Pod, claim_key: str, request: str) -> str:
    """What the user id of the request's containers follows from."""
    users = set()
    for container in pod.users_of(claim_key, request):
        own, inherited = container.security_context, pod.spec.security_context
        uid = inherited.run_as_user if own.run_as_user is None else own.run_as_user
        users.add(mps_users.of_image(container.image) if uid is None else mps_users.of_uid(uid))
    return mps_users.of_all(users)


def recipients(pod: Pod, claim_key: str, request: str) -> str:
    """Words to follow a grant, which say whose it is."""
    users = [container.name for container in pod.users_of(claim_key, request)]
    if not users:
        return " for no container"
    return f" for container{'s' if len(users) > 1 else ''} {some(users, 4)}"


def shm_warning(container: Container, *, host_ipc: bool) -> str | None:
    """For a container that uses MPS, which needs the daemon's /dev/shm in place of any other."""
    paths = {posixpath.normpath(f"/{m.mount_path.lstrip('/')}") for m in container.volume_mounts}
    if SHM not in paths and not host_ipc:
        return None
    lost = f"its volume at {SHM}" if SHM in paths else f"the host's {SHM}"
    return (
        f"container {container.name} uses MPS, which replaces {lost} with one that the GPU's other "
        "MPS clients also see; use another path, or time slicing"
    )


def shm_warnings(pod: Pod, under_mps: Iterable[tuple[str, str]]) -> list[str]:
    """`under_mps` has each such request, after the name of its claim in the pod."""
    uses = {(alias, name) for alias, request in under_mps for name in ("", request)}
    users = (
        container
        for container in pod.spec.all_containers()
        if any((use.name, use.request) in uses for use in container.resources.claims)
    )
    return list(filter(None, (shm_warning(c, host_ipc=pod.spec.host_ipc) for c in users)))


def _clash(one: Use, other: Use) -> str | None:
    """Why one container cannot have both."""
    strategies = {one.strategy, other.strategy}
    if Strategy.CGPU in strategies:
        return "a cGPU quota and another GPU, which set the same variables"
    if strategies == {Strategy.MPS}:
        return "two MPS shares, which set the same variables"
    if Strategy.MPS in strategies and not (one.is_admin or other.is_admin):
        return "an MPS share and another GPU, which CUDA cannot reach beside the share"
    return None


def _check_container(where: str, container: Container, uses: Sequence[Use]) -> None:
    own = [v.name for v in container.env if v.name.startswith(cgpu.VARIABLE_PREFIXES)]
    if own and any(use.strategy is Strategy.CGPU for use in uses):
        raise InputError(f"{where} sets {own[0]}, which would override its cGPU quota; remove it")
    # By kind of use, and then by claim and group: the requests seen so far.
    seen: dict[Use, dict[tuple[str, str], set[str]]] = {}
    for use in uses:
        request, kind = use.request.partition("/")[0], Use("", "", "", use.strategy, use.is_admin)
        for other_kind, groups in seen.items():
            if (clash := _clash(kind, other_kind)) is None:
                continue
            for (claim_key, group), requests in groups.items():
                # Alternatives of one request are never granted together.
                if claim_key != use.claim_key or (group != use.group and requests != {request}):
                    raise InputError(
                        f"{where} uses {clash} ({claim_key} and {use.claim_key}); use one request "
                        "with a count, or two containers"
                    )
        seen.setdefault(kind, {}).setdefault((use.claim_key, use.group), set()).add(request)


def check_containers(pod: Pod, uses: Sequence[Use]) -> None:
    """Refuses containers in which one claim's variables would silently replace another's."""
    by_container: dict[str, list[Use]] = {}
    for use in dict.fromkeys(uses):
        for container in pod.users_of(use.claim_key, use.request):
            by_container.setdefault(container.name, []).append(use)
    for container in pod.spec.all_containers():
        if used := by_container.get(container.name):
            _check_container(f"pod {pod.key}: container {container.name}", container, used)


def uses_of(claim_key: str, grants: Iterable[Grant]) -> list[Use]:
    injected = (grant for grant in grants if grant.share.role is not Role.MIG_PARENT)
    return [
        Use(claim_key, g.request, g.group, g.share.strategy, g.share.role is Role.ADMIN)
        for g in injected
    ]
