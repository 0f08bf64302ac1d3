"""Counts the cluster's dead GPUs, and pauses healing while there are too many to believe."""

import structlog

from controller.scheduler.events import Events, HealingPauseChanged
from gpu_core.api import healing
from gpu_core.api.inventory import GpuNode
from gpu_core.client.informer import Store
from gpu_core.runtime.clock import Clock

log = structlog.get_logger()


class DeadGpus:
    """The dead GPUs of each node, and whether so many are to be believed."""

    def __init__(self, gpu_nodes: Store[GpuNode], events: Events, clock: Clock) -> None:
        self._events = events
        self._clock = clock
        self._gpus = 0
        self.by_node: dict[str, int] = {}
        """Only the nodes that have some."""
        self.believed_since: float | None = 0.0
        """In seconds since the epoch. None during the pause."""
        gpu_nodes.subscribe(self._on_gpu_node)

    @property
    def is_paused(self) -> bool:
        return self.believed_since is None

    def _on_gpu_node(self, old: GpuNode | None, new: GpuNode | None) -> None:
        if old:
            self._gpus -= len(old.status.gpus)
            self.by_node.pop(old.key, None)
        if new:
            self._gpus += len(new.status.gpus)
            if dead := healing.dead_gpus(new.status):
                self.by_node[new.key] = len(dead)
        count = sum(self.by_node.values())
        is_paused = healing.is_implausible(count, len(self.by_node), self._gpus)
        if is_paused == self.is_paused:
            return
        self.believed_since = None if is_paused else self._clock.seconds()
        log.warning("healing changed", paused=is_paused, dead_gpus=count, gpus=self._gpus)
        self._events.publish(HealingPauseChanged())
