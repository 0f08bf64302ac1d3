"""Asks the nodes' plugins in turn what is really in use, while somebody is looking."""

import itertools
import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import anyio

from gpu_core.api.inventory import GpuNode
from gpu_core.client.client import Client
from gpu_core.client.errors import KubeError, RefusedError
from kubectl_gpu import usage
from kubectl_gpu.console.board import Board, Entry
from kubectl_gpu.session import FORBIDDEN
from kubectl_gpu.views.waste import Measured, Waste, on_node

# Each request passes through the API server.
_PER_SECOND = 20
_EVERY_SECONDS = 1
_AFTER_FAILURE_SECONDS = 5
_AFTER_REFUSAL_SECONDS = 60
_UNWATCHED_SECONDS = 10
_STALE_SECONDS = 300
_UNKNOWN: Measured = {}


class _Reading(NamedTuple):
    at: float
    figures: Measured


class _Judged(NamedTuple):
    entries: Sequence[Entry]
    measured: Measured
    waste: Waste


class Meter:
    """Each node's latest figures. One that fails to answer loses them, and is shown as unknown."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._figures: dict[str, _Reading] = {}
        self._waste: dict[str, _Judged] = {}
        self._due: dict[str, float] = {}
        self._asking: set[str] = set()
        self._looked_at = -float("inf")
        self._in_view: Collection[str] = ()
        self._refused_until = 0.0
        self.problem: str | None = None
        """The last reason why a node's use is unknown."""

    def look_at(self, nodes: Collection[str]) -> None:
        """Notes that a page is open with these nodes on it, which are then asked more often."""
        self._looked_at, self._in_view = time.monotonic(), nodes

    def of(self, node: str) -> Measured:
        measured_at, figures = self._figures.get(node, (0, _UNKNOWN))
        return figures if time.monotonic() - measured_at < _STALE_SECONDS else _UNKNOWN

    def waste_on(self, node: str, entries: Sequence[Entry]) -> Waste:
        """A node's waste, which is worked out again only if its GPUs or its figures are new."""
        measured, known = self.of(node), self._waste.get(node)
        if known is None or known.entries is not entries or known.measured is not measured:
            known = _Judged(entries, measured, on_node([entry.view for entry in entries], measured))
            self._waste[node] = known
        return known.waste

    async def _ask(self, node: GpuNode) -> None:
        name, pause = node.key, _EVERY_SECONDS
        try:
            report = await usage.fetch(self._client, node)
            figures = {(g.uuid, p.namespace, p.name): p for g in report.gpus for p in g.pods}
            self._figures[name] = _Reading(time.monotonic(), figures)
        except KubeError as error:
            self._figures.pop(name, None)
            self.problem, pause = f"{name}: {error}", _AFTER_FAILURE_SECONDS
            if isinstance(error, RefusedError) and error.status == FORBIDDEN:
                self._refused_until = time.monotonic() + _AFTER_REFUSAL_SECONDS
                self.problem = "that needs `get` on pods/proxy in the driver's namespace"
        finally:
            self._due[name] = time.monotonic() + pause
            self._asking.discard(name)

    def _next(self, board: Board, *, in_view: bool) -> GpuNode | None:
        """The node in use that has been due for the longest."""
        now, in_use = time.monotonic(), board.nodes_in_use
        if now - self._looked_at > _UNWATCHED_SECONDS or now < self._refused_until:
            return None
        names = (n for n in (self._in_view if in_view else in_use) if n in in_use)
        name = min(
            (n for n in names if n not in self._asking),
            key=lambda n: self._due.get(n, 0),
            default=None,
        )
        return in_use[name] if name and self._due.get(name, 0) <= now else None

    def _forget_all_but(self, nodes: Mapping[str, object]) -> None:
        for kept in (self._due, self._figures, self._waste):
            for gone in kept.keys() - nodes.keys():
                del kept[gone]

    async def run(self, board: Board) -> None:
        async with anyio.create_task_group() as tasks:
            for in_view in itertools.cycle((True, False)):
                await anyio.sleep(1 / _PER_SECOND)
                node = self._next(board, in_view=in_view) or self._next(board, in_view=not in_view)
                if node and len(self._asking) < usage.AT_ONCE:
                    self._asking.add(node.key)
                    tasks.start_soon(self._ask, node)
                self._forget_all_but(board.nodes_in_use)
