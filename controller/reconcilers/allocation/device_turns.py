"""Takes turns with kube-scheduler at other drivers' devices, by the gates of the pods that want them.

A pod or gang of ours waits for earlier turns that clash with it, and for the rivals that are past
their gates. Later ones stay at their gates until kube-scheduler has allocated what we counted on,
and has shown that it knows what we allocated.
"""

import contextlib
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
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
from controller.reconcilers.writes import Writes
from controller.scheduler.events import PodDue
from gpu_core.k8s.objects import Claim
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.pacing import Pacer
from gpu_core.runtime.steps import Steps, batches
from gpu_core.runtime.wakeup import Wakeup

_LOOK_AGAIN_SECONDS = 0.1
# For a pod that has skipped our gate, and of which we have not heard yet.
_LEAST_QUIET_SECONDS = 0.5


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

    async def verify(self, turn: Turn, mixed: Claim) -> None:
        """After a write: returns once we know all that kube-scheduler did in ignorance of it."""
        await anyio.sleep(_LEAST_QUIET_SECONDS)
        await self.outwait_rivals(turn)
        # The watch brings changes in order, so all that are older come before this one.
        marked, claims = await self._writes.touch(mixed), self._cache.watches.claims
        with anyio.move_on_after(PATIENCE_SECONDS):
            while not claims.has_followed_to(marked):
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

    async def may_pass(self, pod: Pod, tasks: TaskGroup) -> bool:
        """Whether a gated pod with no GPU may go to its scheduler. If not, it is due again when it may."""
        if pod.key in self._passing or (interest := self._rivals.interest_of(pod)) is None:
            return True
        own = Interests([interest])
        is_contested = await self._pacer.run(self._rivals.ours_against(own))
        ours = (i for turn in self._turns for i in turn.interests if i.node)
        if not is_contested and not any(map(own.clash_with, ours)):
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
