"""Asks what is really in use, while somebody is looking: each plugin in turn, or the controller."""

import itertools
import math
import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import anyio

from gpu_core.api.inventory import GpuNode
from gpu_core.api.usage import NodeUsage
from gpu_core.client import usage
from gpu_core.client.client import Client
from kubectl_gpu.console.board import Board
from kubectl_gpu.console.entries import Entry
from kubectl_gpu.reading.controller import Controller, UnansweredError
from kubectl_gpu.views.waste import Measured, Waste, measured_in, on_node

# Each request passes through the API server.
_PER_SECOND = 20
_EVERY_SECONDS = 1
_FOR_A_TENANT_SECONDS = 2
_AFTER_FAILURE_SECONDS = 5
_AFTER_REFUSAL_SECONDS = 60
_UNWATCHED_SECONDS = 10
_STALE_SECONDS = 300
_UNKNOWN: Measured = {}


class _Reading(NamedTuple):
    at: float
    figures: Measured
    over_limit: frozenset[str]
    """The UUIDs of the GPUs on which a pod is."""


class _Failure(NamedTuple):
    at: float
    cause: str


class _Judged(NamedTuple):
    entries: Sequence[Entry]
    measured: Measured
    waste: Waste


class Meter:
    """Each node's latest figures.

    Its time stands still while the API server does not answer, so the page keeps the figures that
    it had. A node that fails while the server does answer is shown as unknown.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._readings: dict[str, _Reading] = {}
        self._failures: dict[str, _Failure] = {}
        self._waste: dict[str, _Judged] = {}
        self._due: dict[str, float] = {}
        self._asking: set[str] = set()
        self._looked_at = -math.inf
        self._in_view: Collection[str] = ()
        self._refused_until = 0.0
        self._server_up_at = time.monotonic()

    def look_at(self, nodes: Collection[str]) -> None:
        """Notes that a page is open with these nodes on it, which are then asked more often."""
        self._looked_at, self._in_view = time.monotonic(), nodes

    def note_server_up(self, moment: float) -> None:
        self._server_up_at = moment

    def _has_failed(self, node: str) -> bool:
        return node in self._failures and self._failures[node].at < self._server_up_at

    def _reading(self, node: str) -> _Reading | None:
        found = self._readings.get(node)
        is_current = found and self._server_up_at - found.at < _STALE_SECONDS
        return found if is_current and not self._has_failed(node) else None

    def of(self, node: str) -> Measured:
        return found.figures if (found := self._reading(node)) else _UNKNOWN

    def gpus_with_a_pod_over_limit(self) -> set[str]:
        """Their UUIDs."""
        nodes = (node for node, found in self._readings.items() if found.over_limit)
        return {
            uuid for found in filter(None, map(self._reading, nodes)) for uuid in found.over_limit
        }

    @property
    def problem(self) -> str | None:
        """Why the use of some node in view is unknown."""
        failed = sorted(filter(self._has_failed, self._in_view or self._failures))
        return f"{failed[0]}: {self._failures[failed[0]].cause}" if failed else None

    @property
    def age_seconds(self) -> float:
        """Of the oldest figures in view."""
        readings = filter(None, map(self._reading, self._in_view or self._readings))
        return max((self._server_up_at - found.at for found in readings), default=0)

    def waste_on(self, node: str, entries: Sequence[Entry]) -> Waste:
        """A node's waste, which is worked out again only if its GPUs or its figures are new."""
        measured, known = self.of(node), self._waste.get(node)
        if known is None or known.entries is not entries or known.measured is not measured:
            known = _Judged(entries, measured, on_node([entry.view for entry in entries], measured))
            self._waste[node] = known
        return known.waste

    def _take(self, found: NodeUsage) -> None:
        now = time.monotonic()
        if found.problem:
            began = self._failures[found.node].at if found.node in self._failures else now
            self._failures[found.node] = _Failure(began, found.problem)
            return
        self._failures.pop(found.node, None)
        figures = measured_in(found.report)
        over_limit = frozenset(key[0] for key, pod in figures.items() if pod.over_limit)
        self._readings[found.node] = _Reading(now - found.age_seconds, figures, over_limit)

    async def _ask(self, node: GpuNode, board: Board) -> None:
        try:
            found = await usage.ask(self._client, node)
        finally:
            self._asking.discard(node.key)
        self._take(found)
        # Judged node by node as the figures come, or the view Waste would judge them all at once.
        self.waste_on(node.key, board.by_node.get(node.key, ()))
        now = time.monotonic()
        self._due[node.key] = now + (_AFTER_FAILURE_SECONDS if found.problem else _EVERY_SECONDS)
        if found.problem == usage.NO_RIGHT:
            self._refused_until = now + _AFTER_REFUSAL_SECONDS

    def _is_watched(self) -> bool:
        return time.monotonic() - self._looked_at < _UNWATCHED_SECONDS

    def _next(self, board: Board, *, in_view: bool) -> GpuNode | None:
        """The node in use that has been due for the longest."""
        now, in_use = time.monotonic(), board.nodes_in_use
        if not self._is_watched() or now < self._refused_until:
            return None
        names = (n for n in (self._in_view if in_view else in_use) if n in in_use)
        name = min(
            (n for n in names if n not in self._asking),
            key=lambda n: self._due.get(n, 0),
            default=None,
        )
        return in_use[name] if name and self._due.get(name, 0) <= now else None

    def _forget_all_but(self, nodes: Mapping[str, object]) -> None:
        for kept in (self._due, self._readings, self._failures, self._waste):
            for gone in kept.keys() - nodes.keys():
                del kept[gone]

    async def run(self, board: Board) -> None:
        async with anyio.create_task_group() as tasks:
            for in_view in itertools.cycle((True, False)):
                await anyio.sleep(1 / _PER_SECOND)
                node = self._next(board, in_view=in_view) or self._next(board, in_view=not in_view)
                if node and len(self._asking) < usage.AT_ONCE:
                    self._asking.add(node.key)
                    tasks.start_soon(self._ask, node, board)
                self._forget_all_but(board.nodes_in_use)

    async def run_for_tenant(self, board: Board, controller: Controller) -> None:
        while True:
            await anyio.sleep(1 / _PER_SECOND)
            if not self._is_watched():
                continue
            try:
                answers = await controller.usage()
            except UnansweredError as error:
                answers = [NodeUsage(node=name, problem=str(error)) for name in board.nodes_in_use]
            for found in answers:
                self._take(found)
            self._forget_all_but(board.nodes_in_use)
            await anyio.sleep(_FOR_A_TENANT_SECONDS)
