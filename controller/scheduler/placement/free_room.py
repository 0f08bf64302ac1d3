"""What still fits on a GPU and for whom, found by putting requests to placement itself.

`list`, `describe` and the console all take it from here. Room that is held counts as taken.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from controller.scheduler.placement import offers
from controller.scheduler.placement.demand import DeviceNeeds
from controller.scheduler.placement.node_state import GpuInfo, NodeState, Occupancy
from gpu_core import booking
from gpu_core.api import mps_users
from gpu_core.api.inventory import Gpu
from gpu_core.api.policy import Policy
from gpu_core.api.settings import Settings
from gpu_core.api.share import Role, Scope, Share, Strategy
from gpu_core.booking import Refusal, Target

# On Alibaba's trace, any figure from a half to a whole GPU packs equally well.
_WORTH_KEEPING_GPUS = 0.5


class Room(NamedTuple):
    """The largest request that fits on a GPU, and who may make it."""

    size: str
    """Such as `whole GPU`, `60% 20Gi` or `3g.40gb`."""
    mode: str
    namespace: str | None = None
    """Only this one may have it."""
    team: str | None = None
    """Only this one's namespaces may."""
    terms: tuple[str, ...] = ()
    """What else the request must have."""

    def is_open_to(self, namespace: str, team: str) -> bool:
        return self.namespace in (None, namespace) and self.team in (None, team)


def has_gpus_to_fill(node: NodeState) -> bool:
    """Whether pods with no GPU had better go elsewhere, and leave its CPU and RAM to those."""
    free = sum(1 - occupancy.load for occupancy in node.occupancies if occupancy.model.is_usable)
    return not node.closed and free >= _WORTH_KEEPING_GPUS


def _largest_instance(occupancy: Occupancy) -> Room | None:
    moves = offers.moves(DeviceNeeds(""), occupancy.model, occupancy)
    fitting = [] if isinstance(moves, Refusal) else [share.mig for share, _ in moves if share.mig]
    best = max(fitting, key=lambda p: (p.size, int(p.profile.partition("g")[0])), default=None)
    return Room(best.profile, "MIG") if best else None


def _serves(info: GpuInfo, strategy: Strategy) -> bool:
    """Whether the GPU, if it were idle, would take a claim with this strategy."""
    settings = Settings(strategy=strategy)
    offered = offers.offers(DeviceNeeds("", on_gpu=settings, on_mig=settings), info, 0)
    return not isinstance(offered, Refusal) and any(share.mig is None for share in offered)


def _terms(peers: Sequence[Share], scope: Scope) -> Iterator[str]:
    """What a share must have to join these, beside their strategy."""
    first = peers[0]
    if first.strategy is Strategy.MPS and scope == "Cluster":
        yield "scope: Cluster"
    if first.user:
        yield "the same image" if mps_users.follows_image(first.user) else "the same runAsUser"
    if first.time_slice not in (None, "Default"):
        yield f"timeSlice: {first.time_slice}"
    if any(peer.neighbours for peer in peers):
        yield "a percentage"


def _are_alike(one: Share, other: Share) -> bool:
    """Room that is held may be for another kind of share than is there, and then nothing joins both."""
    is_same = (one.strategy, one.time_slice) == (other.strategy, other.time_slice)
    return is_same and mps_users.same(one.user, other.user)


def _beside(peers: Sequence[Share], gpu: Gpu, size: str) -> Room | None:
    first, scope = peers[0], booking.joint_scope(peers)
    has_threads = booking.RULES[first.strategy].compute_load(Target(gpu), peers) < 1
    if scope is None or not all(_are_alike(first, peer) for peer in peers):
        return None
    if any(peer.neighbours for peer in peers) and not has_threads:
        return None
    namespace = first.namespace if scope == "Namespace" else None
    team = first.team if scope == "Team" else None
    return Room(size, first.strategy.value, namespace, team, tuple(_terms(peers, scope)))


@functools.lru_cache(maxsize=32768)
def largest_fit(occupancy: Occupancy) -> Room | None:
    """The largest request that fits beside all that is booked, suspended or held on a GPU."""
    info, gpu = occupancy.model, occupancy.model.gpu
    if any(share.mig or share.role is Role.MIG_PARENT for share in occupancy.shares):
        return _largest_instance(occupancy)
    peers = [share for share in occupancy.shares if share.role is Role.USE]
    if any(share.whole for share in peers):
        return None
    free_mib = max(0, gpu.bookable_mib - gpu.unowned_mib - booking.booked_mib(gpu, peers))
    for strategy in [peers[0].strategy] if peers else list(Strategy):
        size = booking.RULES[strategy].free_room(Target(gpu), peers, free_mib)
        if size and _serves(info, strategy):
            return _beside(peers, gpu, size) if peers else Room(size, strategy.value)
    return _largest_instance(occupancy)


def share_for(
    settings: Settings, namespace: str, policy: Policy, occupancy: Occupancy
) -> Share | None:
    """What such a request of this namespace would get of the GPU now.

    It is taken to have the MPS user that is there already, which the GPU's `Room` names as a term.
    """
    user = next((share.user for share in occupancy.shares if share.user), "")
    several = (settings.count or 1) > 1
    needs = DeviceNeeds(namespace, on_gpu=settings, user=user, several=several, policy=policy)
    moves = offers.moves(needs, occupancy.model, occupancy)
    fitting = () if isinstance(moves, Refusal) else (share for share, _ in moves)
    return next((share for share in fitting if bool(share.mig) == settings.wants_mig), None)
