"""Takes turns with kube-scheduler at other drivers' devices, by the gates of the pods that want them.

A pod or gang of ours waits for earlier turns that clash with it, and for the rivals that are past
their gates. Later ones stay at their gates until kube-scheduler has allocated what we counted on,
and has shown that it knows what we allocated.
"""

import contextlib
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import anyio
from anyio.abc import TaskGroup

from controller.cache import Cache
from controller.reconcilers.allocation.rivals import (
    PATIENCE_SECONDS,
    Interest,
    Interests,
    Rivals,
)
from controller.reconcilers.writes import Writes, failures_of
from controller.scheduler.events import PodDue
from controller.scheduler.placement.other_state import DeviceId
from gpu_core.api import earmarks
from gpu_core.api.earmarks import Earmark
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.pacing import Pacer
from gpu_core.runtime.steps import Steps, batches
from gpu_core.runtime.wakeup import Wakeup

_LOOK_AGAIN_SECONDS = 0.1
# For an allocation that the webhook let pass just before our earmark to be stored.
_COMMIT_SECONDS = 0.5
_MAX_EARMARKS = 256


class ContestedError(Exception):
    """The devices that a decision counted on are not sure to be free."""

    def __init__(self, message: str, nodes: Collection[str] = ()) -> None:
        super().__init__(message)
        self.nodes = nodes
        """Those to avoid for a while."""


@dataclass(frozen=True, eq=False)
class Turn:
    """A gang's turn, or a pod's, or that of all the pods with no GPU that wait together."""

    interests: Interests
    pods: set[str] = field(default_factory=set)
    over: Wakeup = field(default_factory=Wakeup)


class DeviceTurns:
    """The turns, in the order in which they were asked for. Every wait has an end."""

    def __init__(self, cache: Cache, writes: Writes) -> None:
        self._cache = cache
        self._writes = writes
        self._rivals = Rivals(cache)
        self._pacer = Pacer(cache.clock.cpu)
        self._turns: dict[Turn, None] = {}
        self._waiting: Turn | None = None
        """That of the pods with no GPU. One is enough, so that no tenant can make the line long."""
        self._passing: set[str] = set()

    def join(self, pods: Iterable[str], interests: Iterable[Interest]) -> Turn:
        turn = Turn(Interests(interests), set(pods))
        self._turns[turn] = None
        return turn

    def _earlier(self, turn: Turn) -> Steps[list[Turn]]:
        found: list[Turn] = []
        for batch in batches(self._turns, 16):
            for other in batch:
                if other is turn:
                    return found
                if any(map(turn.interests.clash_with, other.interests)):
                    found.append(other)
            yield
        return found

    @contextlib.asynccontextmanager
    async def taking(self, turn: Turn) -> AsyncIterator[None]:
        try:
            for earlier in await self._pacer.run(self._earlier(turn)):
                await earlier.over.wait()
            yield
        finally:
            del self._turns[turn]
            turn.over.set()

    async def _outwait(self, keys: Collection[str], interests: Interests) -> set[str]:
        """Returns the nodes on which some of these pods still keep devices in the end."""
        clock = self._cache.clock
        began = clock.now()
        while left := await self._pacer.run(self._rivals.unsettled(keys, interests, began)):
            if clock.now() - began >= PATIENCE_SECONDS:
                return set(left.values()) - {""}
            keys = left
            await anyio.sleep(_LOOK_AGAIN_SECONDS)
        return set()

    async def outwait_rivals(self, turn: Turn) -> None:
        """Raises ContestedError."""
        keys = await self._pacer.run(self._rivals.against(turn.interests, turn.pods))
        if nodes := await self._outwait(keys, turn.interests):
            text = f"kube-scheduler keeps devices on {min(nodes)} for a pod that it has yet to bind"
            raise ContestedError(text, nodes)

    def check(self, claims: Iterable[Claim]) -> None:
        """Raises ContestedError if one of the claims has lost a device."""
        for claim in claims:
            current = self._cache.watches.claims.get(claim.key)
            if current and (device := self._cache.others.lost(current)):
                raise ContestedError(f"the device {'/'.join(device)} has gone to another claim")

    def _spent_earmarks(self, node: str) -> dict[str, str | None]:
        """A device's next earmark replaces its last, so they pile up only if devices change names."""
        watches = self._cache.watches
        gpu_node = watches.gpu_nodes.get(node)
        marks = earmarks.read(gpu_node.metadata.annotations) if gpu_node else {}
        spent = (key for key, mark in marks.items() if not watches.claims.get(mark.claim))
        return dict.fromkeys(spent if len(marks) > _MAX_EARMARKS else ())

    async def earmark(self, by_node: Mapping[str, Mapping[DeviceId, Claim]]) -> None:
        """Returns once nobody else can allocate these devices, and we know of all who have."""
        until = round(self._cache.clock.seconds()) + earmarks.SECONDS

        async def mark(node: str) -> None:
            marks = self._spent_earmarks(node)
            for device, claim in by_node[node].items():
                earmark = Earmark(claim=claim.key, uid=claim.metadata.uid, until=until)
                marks[earmarks.key_of(device)] = earmark.model_dump_json()
            await self._writes.annotate_gpu_node(node, marks)

        for _, error in await failures_of(mark, by_node, stops_early=True):
            raise error
        await anyio.sleep(_COMMIT_SECONDS)
        claim = next(claim for devices in by_node.values() for claim in devices.values())
        await self._catch_up(await self._writes.touch(claim))

    async def drop_earmarks(self, by_node: Mapping[str, Iterable[DeviceId]]) -> None:
        """One that cannot be dropped lapses by itself."""

        async def drop(node: str) -> None:
            keys = map(earmarks.key_of, by_node[node])
            await self._writes.annotate_gpu_node(node, dict.fromkeys(keys))

        await failures_of(drop, by_node)

    async def outwait_latecomers(self, turn: Turn, written: Claim) -> None:
        """After our write. With the webhook off or down, neither gates nor earmarks stop anyone."""
        await anyio.sleep(_COMMIT_SECONDS)
        await self.outwait_rivals(turn)
        await self._catch_up(self._cache.watches.claims.get(written.key) or written)

    async def _catch_up(self, written: Claim) -> None:
        """The watch brings changes in order, so with this version we have all that are older."""
        claims = self._cache.watches.claims
        with anyio.move_on_after(PATIENCE_SECONDS):
            while not claims.has_followed_to(written):
                await anyio.sleep(_LOOK_AGAIN_SECONDS / 10)
            return
        raise ContestedError("the controller's view of claims is behind")

    async def let_through(self, pods: Sequence[tuple[str, Interest | None]]) -> None:
        """Has the pods' workers lift their gates, and returns when they have."""
        for key, interest in pods:
            if interest:
                self._rivals.note(key, interest)
            self._cache.events.publish(PodDue(key))
        watched, keys = self._cache.watches.pods, [key for key, _ in pods]
        with anyio.move_on_after(PATIENCE_SECONDS):
            while keys := [key for key in keys if (pod := watched.get(key)) and pod.gated]:
                await anyio.sleep(_LOOK_AGAIN_SECONDS)

    async def outwait_members(self, keys: Collection[str]) -> None:
        await self._outwait(keys, Interests(()))

    def _has_turn_against(self, interests: Interests) -> bool:
        ours = (interest for turn in self._turns for interest in turn.interests if interest.node)
        return any(map(interests.clash_with, ours))

    async def _is_contested(self, interests: Interests) -> bool:
        """Turns may begin and end while this is paused, so it looks at them first and last."""
        if self._has_turn_against(interests):
            return True
        unsettled = await self._pacer.run(self._rivals.ours_against(interests))
        return bool(unsettled) or self._has_turn_against(interests)

    async def may_pass(self, pod: Pod, tasks: TaskGroup) -> bool:
        """Whether a gated pod with no GPU may go to its scheduler. If not, it is due again when it may."""
        interest = None if pod.key in self._passing else self._rivals.interest_of(pod)
        if interest is None or not await self._is_contested(Interests([interest])):
            self._rivals.expect(pod.key)
            return True
        if self._waiting is None:
            self._waiting = self.join((), [Interest()])
            tasks.start_soon(self._pass_together, self._waiting)
        self._waiting.pods.add(pod.key)
        return False

    async def _pass_together(self, turn: Turn) -> None:
        async with self.taking(turn):
            keys = await self._pacer.run(self._rivals.ours_against(turn.interests))
            await self._outwait(keys, turn.interests)
            self._waiting, self._passing = None, turn.pods
            await self.let_through([(key, None) for key in turn.pods])
            self._passing = set()
