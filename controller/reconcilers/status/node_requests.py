"""Tells the plugins, by annotations of their GpuNodes, what the cluster needs of them.

So no plugin has to watch the budgets, and a cluster that asks for nothing costs no write.
"""

import math
from collections.abc import Iterable

import anyio

from controller.cache import Cache
from controller.cache.suspendables import is_asking
from controller.reconcilers.writes import Writes
from controller.scheduler.events import TeamsRead
from controller.scheduler.quota.teams import Team
from gpu_core import names
from gpu_core.api import idleness
from gpu_core.api.inventory import GpuNode
from gpu_core.client.queue import WorkQueue
from gpu_core.k8s.objects import KubeObject
from gpu_core.runtime.wakeup import Wakeup

# Pods that ask come and go, and each change costs a write for every node.
_LINGER_SECONDS = 3600


def _report_after(teams: Iterable[Team]) -> str | None:
    """None where the default is soon enough for every rule's first warning."""
    afters = filter(None, (team.idle_after_seconds for team in teams))
    least = min(map(idleness.warned_after, afters), default=math.inf)
    return str(math.floor(least)) if least < idleness.REPORT_AFTER_SECONDS else None


class NodeRequests:
    """Keeps the same two annotations on every GpuNode."""

    def __init__(self, cache: Cache, writes: Writes) -> None:
        self._cache = cache
        self._writes = writes
        self._names = WorkQueue()
        self._wanted: dict[str, str | None] = {}
        self._proves_until = -math.inf
        self._woken = Wakeup()

    async def run(self) -> None:
        cache, watches = self._cache, self._cache.watches
        gpu_nodes = watches.gpu_nodes
        if any(names.PROVE_SUSPENDING in n.metadata.annotations for n in gpu_nodes.items.values()):
            self._proves_until = math.inf
        gpu_nodes.subscribe(self._on_gpu_node)
        watches.pods.subscribe(self._on_object)
        watches.classes.subscribe(self._on_object)
        for store in watches.parameters.values():
            store.subscribe(self._on_object)
        cache.events.subscribe(TeamsRead, lambda _: self._woken.set())
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._names.run, self._reconcile, 2)
            while True:
                self._woken.clear()
                self._look()
                left = self._proves_until - cache.clock.now()
                with anyio.move_on_after(left if left > 0 else math.inf):
                    await self._woken.wait()

    def _on_object(self, old: KubeObject | None, new: KubeObject | None) -> None:
        if is_asking(old) != is_asking(new):
            self._woken.set()

    def _look(self) -> None:
        cache, now = self._cache, self._cache.clock.now()
        if cache.suspendables.is_asked_for:
            self._proves_until = math.inf
        else:
            self._proves_until = min(self._proves_until, now + _LINGER_SECONDS)
        wanted = {
            names.PROVE_SUSPENDING: "true" if now < self._proves_until else None,
            names.REPORT_IDLE_AFTER: _report_after(cache.state.teams.budgeted.values()),
        }
        if wanted != self._wanted:
            self._wanted = wanted
            for gpu_node in cache.watches.gpu_nodes.items.values():
                self._on_gpu_node(None, gpu_node)

    def _differs(self, gpu_node: GpuNode) -> bool:
        return any(gpu_node.metadata.annotations.get(k) != v for k, v in self._wanted.items())

    def _on_gpu_node(self, _: GpuNode | None, new: GpuNode | None) -> None:
        if new and self._differs(new):
            self._names.add(new.key)

    async def _reconcile(self, name: str) -> None:
        if (gpu_node := self._cache.watches.gpu_nodes.get(name)) and self._differs(gpu_node):
            await self._writes.annotate_gpu_node(name, self._wanted)
