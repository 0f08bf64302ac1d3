"""Works out each pod's compute from the driver's samples, which give all MPS work to the server.

Every figure is a percentage of the time in which kernels ran, however few threads they had.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from dra_driver.gpu.facts import Process
from gpu_core.api.usage import total


@dataclass(frozen=True)
class Busy:
    percent: int
    at_most_percent: int
    is_estimate: bool = False


def _own_percent(processes: Sequence[Process]) -> int | None:
    """Where the driver takes samples, a process with none has done nothing under its own name."""
    percent = total(p.compute_percent or (0 if p.is_sampled else None) for p in processes)
    return None if percent is None else min(100, percent)


def of_pods(
    processes_by_pod: Mapping[str, Sequence[Process]],
    mps_pods: Collection[str],
    server_percent: int,
    other_clients: int,
) -> dict[str, Busy]:
    """By UID, for the pods whose compute is known.

    `other_clients` counts the processes that may be the server's clients and are none of these pods'.
    """
    own = {uid: _own_percent(processes) for uid, processes in processes_by_pod.items()}
    found = {uid: Busy(percent, percent) for uid, percent in own.items() if percent is not None}
    if not server_percent:
        return found
    possible = [uid for uid in found if uid in mps_pods]
    # Before Volta the driver lists only the server, and then any of its pods may be at work.
    listed = [uid for uid in possible if processes_by_pod[uid]]
    clients = listed if listed or other_clients else possible
    count = len(clients) + other_clients
    for uid in clients:
        # Rounded up, since 0 would say that the pod is idle.
        part = math.ceil(server_percent / count)
        percent = found[uid].percent
        found[uid] = Busy(
            min(100, percent + part), min(100, percent + server_percent), is_estimate=count > 1
        )
    return found
