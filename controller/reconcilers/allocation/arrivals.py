"""Gangs whose pods are still pouring in. Telling each one that the rest are missing would slow those."""

from controller.cache import Cache
from controller.scheduler.events import PodDue
from gpu_core import names
from gpu_core.api import gangs
from gpu_core.client.queue import WorkQueue
from gpu_core.k8s.pod import Pod

_CHECK_SECONDS = 0.5
# Half of what a Job's controller makes in that time, under its default limit on requests.
_LEAST_NEW_PODS = 5
_LONGEST_SECONDS = 60


class _Arrival:
    """One gang's pods so far."""

    def __init__(self, first_key: str, now: float) -> None:
        self.first_key = first_key
        self.untold: set[str] = set()
        self._ends_at = now + _LONGEST_SECONDS
        self._check_at = now + _CHECK_SECONDS
        self._new_pods = 0

    def add_pod(self) -> None:
        self._new_pods += 1

    def seconds_to_next_check(self, now: float) -> float | None:
        """None once the pods come too slowly."""
        if now >= self._check_at:
            if self._new_pods < _LEAST_NEW_PODS or now >= self._ends_at:
                return None
            self._check_at, self._new_pods = now + _CHECK_SECONDS, 0
        return self._check_at - now


class Arrivals:
    """While a gang arrives, its first pod speaks for all. The others are told if it stops short."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._by_gang: dict[str, _Arrival] = {}
        self._gangs = WorkQueue()

    async def run(self) -> None:
        await self._gangs.run(self._check, 1)

    def note(self, gang: str, pod_key: str) -> None:
        """For a pod that is new in the queue."""
        if gang not in self._by_gang:
            self._by_gang[gang] = _Arrival(pod_key, self._cache.clock.now())
            self._gangs.add(gang)
        self._by_gang[gang].add_pod()

    def puts_off(self, pod: Pod) -> bool:
        """Whether the pod is not to be told now that its gang is incomplete. It is due again later."""
        if (arrival := self._by_gang.get(gangs.key_of(pod) or "")) is None:
            return False
        if pod.key == arrival.first_key and not pod.condition(names.POD_CONDITION):
            return False
        arrival.untold.add(pod.key)
        return True

    async def _check(self, gang: str) -> float | None:
        arrival = self._by_gang[gang]
        if seconds := arrival.seconds_to_next_check(self._cache.clock.now()):
            return seconds
        del self._by_gang[gang]
        for key in arrival.untold:
            self._cache.events.publish(PodDue(key))
        return None
