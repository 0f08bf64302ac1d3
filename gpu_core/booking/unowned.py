"""Memory that is in use by processes which no claim owns. It counts as taken."""

from collections.abc import Sequence

from gpu_core.api.inventory import Gpu
from gpu_core.api.reasons import Reason
from gpu_core.api.share import Role, Share
from gpu_core.booking import rules
from gpu_core.booking.rules import Refusal

# A display server or a monitoring agent holds this much for good, and must not cost a whole GPU.
SLIGHT_MIB = 1024
_IN_USE = Refusal(Reason.NO_ROOM, "in use by a process that no claim owns")


def is_substantial(gpu: Gpu) -> bool:
    return gpu.unowned_mib > SLIGHT_MIB


def ignored_on(gpu: Gpu) -> Gpu:
    return gpu.model_copy(update={"unowned_mib": 0})


def conflict(gpu: Gpu, held: Sequence[Share], new: Share) -> Refusal | None:
    if not gpu.unowned_mib:
        return None
    if new.mig or new.role is Role.MIG_PARENT:
        # Any process keeps a GPU from entering MIG mode. Once in it, the plugin closes the place.
        is_in_mig_mode = bool(held) or (gpu.mig is not None and gpu.mig.enabled)
        return None if is_in_mig_mode else _IN_USE
    if new.whole or new.memory_mib is None:
        return _IN_USE if is_substantial(gpu) else None
    free_mib = gpu.bookable_mib - gpu.unowned_mib - rules.booked_memory_mib(held)
    what = "memory beside a process that no claim owns"
    return rules.shortage(what, "Mi", rules.booked_memory_mib([new]), free_mib)
