"""The largest request that still fits on a GPU, found by putting requests to placement itself."""

from collections.abc import Sequence

from controller.scheduler.placement import node_state, offers
from controller.scheduler.placement.demand import DeviceNeeds
from controller.scheduler.placement.node_state import GpuInfo, NodeState, Occupancy
from gpu_core import booking
from gpu_core.api.inventory import Gpu, GpuNode
from gpu_core.api.settings import Settings
from gpu_core.api.share import Role, Share, Strategy
from gpu_core.booking import Refusal, Target
from gpu_core.cel.device_taints import GpuTaint

# On Alibaba's trace, any figure from a half to a whole GPU packs equally well.
_WORTH_KEEPING_GPUS = 0.5


def has_gpus_to_fill(node: NodeState) -> bool:
    """Whether pods with no GPU had better go elsewhere, and leave its CPU and RAM to those."""
    free = sum(1 - occupancy.load for occupancy in node.occupancies if occupancy.model.is_usable)
    return not node.closed and free >= _WORTH_KEEPING_GPUS


def _largest_instance(info: GpuInfo, occupancy: Occupancy) -> str | None:
    moves = offers.moves(DeviceNeeds(""), info, occupancy)
    fitting = [] if isinstance(moves, Refusal) else [share.mig for share, _ in moves if share.mig]
    best = max(fitting, key=lambda p: (p.size, int(p.profile.partition("g")[0])), default=None)
    return best.profile if best else None


def _serves(info: GpuInfo, strategy: Strategy) -> bool:
    """Whether the GPU, if it were idle, would take a claim with this strategy."""
    settings = Settings(strategy=strategy)
    offered = offers.offers(DeviceNeeds("", on_gpu=settings, on_mig=settings), info, 0)
    return not isinstance(offered, Refusal) and any(share.mig is None for share in offered)


def largest_fit(
    node: GpuNode, gpu: Gpu, shares: Sequence[Share], taints: Sequence[GpuTaint]
) -> str | None:
    """What still fits beside these shares, as `whole GPU`, `60% 20Gi` or `3g.40gb`. None if nothing."""
    alone = node.status.model_copy(update={"gpus": (gpu,)})
    info = node_state.gpu_infos_of(alone, node.spec, {}, lambda _: tuple(taints))[0].model
    occupancy = node_state.occupancy_of(info, shares)
    if any(share.mig or share.role is Role.MIG_PARENT for share in occupancy.shares):
        return _largest_instance(info, occupancy)
    peers = [share for share in occupancy.shares if share.role is Role.USE]
    if any(share.whole for share in peers):
        return None
    free_mib = max(0, gpu.bookable_mib - gpu.unowned_mib - booking.booked_mib(gpu, peers))
    strategies = [peers[0].strategy] if peers else list(Strategy)
    for strategy in strategies:
        room = booking.RULES[strategy].free_room(Target(gpu), peers, free_mib)
        if room and _serves(info, strategy):
            return room
    return _largest_instance(info, occupancy)
