"""KAI's annotations, in which a pod asks for a part of a GPU's memory."""

import re
from collections.abc import Mapping
from fractions import Fraction

from gpu_core.api.parameters import MAX_DEVICES
from gpu_core.api.settings import Settings
from gpu_core.api.share import Strategy
from gpu_core.k8s.model import quoted
from gpu_core.k8s.quantity import MIB, memory_bytes, parse_quantity

FRACTION = "gpu-fraction"
MEMORY = "gpu-memory"
COUNT = "gpu-fraction-num-devices"
CONTAINER = "gpu-fraction-container-name"
PER_CONTAINER = "nvidia.com/container."
SCHEDULER = "kai-scheduler"
OPTIONS = (FRACTION, MEMORY, COUNT)

_OF_CONTAINER = re.compile(rf"{re.escape(PER_CONTAINER)}([^.]+)\.gpu-memory\.(?:request|limit)")


def asking(annotations: Mapping[str, str]) -> list[str]:
    """Those of the annotations that ask for a share."""
    return [key for key in annotations if key in (FRACTION, MEMORY) or _OF_CONTAINER.fullmatch(key)]


def _mib(key: str, text: str) -> str:
    try:
        return str(memory_bytes(text) // MIB)
    except ValueError as error:
        raise ValueError(f"annotation {key}: {error}") from error


def read(annotations: Mapping[str, str]) -> tuple[str | None, dict[str, str]]:
    """The container's name, if one is given, and the options that say its share.

    Raises ValueError.
    """
    options = {key: annotations[key] for key in OPTIONS if key in annotations}
    container = annotations.get(CONTAINER)
    for key, text in annotations.items():
        if found := _OF_CONTAINER.fullmatch(key):
            mib, container = _mib(key, text), container or found[1]
            if container != found[1] or options.setdefault(MEMORY, mib) != mib:
                raise ValueError(
                    f"annotation {key} disagrees with another; ask for one container, with the "
                    "same request and limit"
                )
    if (options or container) and not asking(annotations):
        given = COUNT if options else CONTAINER
        raise ValueError(f"annotation {given} needs {FRACTION} or {MEMORY} beside it")
    return container, options


def _whole(key: str, text: str, most: int, example: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= most:
        raise ValueError(f"annotation {key}: {quoted(text)} is not {example}")
    return int(text)


def _percent(text: str) -> Fraction:
    try:
        fraction = parse_quantity(text)
    except ValueError:
        fraction = Fraction(0)
    if not 0 < fraction < 1:
        raise ValueError(
            f'annotation {FRACTION}: {quoted(text)} is not between 0 and 1, as "0.5" is'
        )
    return 100 * fraction


def settings_for(options: Mapping[str, str]) -> Settings:
    """Raises ValueError. As in KAI, the share has no limit on threads."""
    if (FRACTION in options) == (MEMORY in options):
        raise ValueError(f"give exactly one of the annotations {FRACTION} and {MEMORY}")
    count = _whole(COUNT, options.get(COUNT, "1"), MAX_DEVICES, f"from 1 to {MAX_DEVICES}")
    if FRACTION in options:
        percent = _percent(options[FRACTION])
        return Settings(count=count, strategy=Strategy.MPS, memory_percent=percent)
    mib = _whole(MEMORY, options[MEMORY], 2**20, 'a number of MiB, as "4096" is')
    return Settings(count=count, strategy=Strategy.MPS, memory_mib=mib)
