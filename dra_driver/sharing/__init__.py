"""Sets each strategy up on the hardware, and takes it down again."""

from dra_driver.errors import NodeError
from dra_driver.sharing import cgpu, exclusive, mig, mps, time_slicing
from dra_driver.sharing.setup import Host, Setup
from gpu_core.api.share import Strategy


def _setup_of(strategy: Strategy) -> Setup:
    """A strategy that is missing here, or lacks a part of Setup, fails the type check."""
    match strategy:
        case Strategy.EXCLUSIVE:
            return exclusive
        case Strategy.MPS:
            return mps
        case Strategy.TIME_SLICING:
            return time_slicing
        case Strategy.CGPU:
            return cgpu


SETUPS = {strategy: _setup_of(strategy) for strategy in Strategy}


async def release(host: Host, gpu_uuid: str) -> None:
    """Undoes what no claim in the checkpoint needs, and notes in `host` what is stuck.

    Raises NodeError only for what would harm any new claim on the GPU.
    """
    state = host.checkpoint.state
    remaining = [grant for _, grant in state.grants_on(gpu_uuid)]
    # A suspended claim leaves the settings to others. Only the MIG mode has to stay as it needs it.
    present = [grant for uid, grant in state.grants_on(gpu_uuid) if not state.is_off_the_gpu(uid)]
    try:
        for strategy in SETUPS.values():
            await strategy.release(host, gpu_uuid, present)
    except NodeError as error:
        host.stuck_settings.note([gpu_uuid], error)
        raise
    host.stuck_settings.clear([gpu_uuid])
    # Last, because a daemon must stop before the instance under it can go.
    try:
        await mig.release(host, gpu_uuid, remaining)
    except NodeError as error:
        host.stuck_migs.note([gpu_uuid], error)
    else:
        host.stuck_migs.clear([gpu_uuid])
