"""A node's plugin with a model for its hardware. What it says is by the real plugin's own rules."""

import math

from dra_driver.checkpoint import Phase, PodSuspension
from dra_driver.plugin.idle_clocks import LONGEST_GAP_SECONDS, IdleClocks
from dra_driver.plugin.suspending import orders
from gpu_core.api.idleness import REPORT_AFTER_SECONDS
from gpu_core.api.inventory import PodActivity
from gpu_core.api.suspension import Suspension
from gpu_core.k8s.quantity import MIB

COPY_SECONDS = 1 + 32000 * MIB / 2.5e9
"""Each way, for a pod that has filled its card."""
_AFTER_THE_COPY = {Phase.SUSPENDING: Phase.SUSPENDED, Phase.WAITING: Phase.RUNNING}


class ModelPlugin:
    """It knows pods by UID. No copy fails, and a pod that wakes is noticed at once."""

    def __init__(self) -> None:
        self.activity: dict[str, PodActivity] = {}
        """What its GpuNode says."""
        self.writes = 0
        self._clocks = IdleClocks()
        self._resting: set[str] = set()
        self._orders: dict[str, Suspension | None] = {}
        self._records: dict[str, PodSuspension] = {}
        self._copied_at: dict[str, float] = {}

    def note_load(self, uid: str, *, is_idle: bool) -> None:
        if is_idle:
            self._resting.add(uid)
            return
        self._resting.discard(uid)
        if record := self._records.get(uid):
            self._records[uid] = record.model_copy(update={"woke": True})

    def follow(self, uid: str, order: Suspension | None, now: float) -> None:
        """`order` is the pod's suspension that is under way. No copy is broken off for it."""
        self._orders[uid] = order
        if uid in self._copied_at:
            return
        known = self._records.pop(uid, None)
        if record := orders.follow(known, order, uid):
            self._records[uid] = record
            if record.phase in _AFTER_THE_COPY:
                self._copied_at[uid] = now + COPY_SECONDS

    def forget(self, uid: str) -> None:
        self._resting.discard(uid)
        self._orders.pop(uid, None)
        self._records.pop(uid, None)
        self._copied_at.pop(uid, None)

    def _is_quiet(self, uid: str) -> bool:
        record = self._records.get(uid)
        return record is None or record.phase in (Phase.SUSPENDING, Phase.RUNNING)

    def measure(self, now: float) -> list[str]:
        """Returns the pods of which it now says something else. Any number of them is one write."""
        for uid in [uid for uid, moment in self._copied_at.items() if moment <= now]:
            del self._copied_at[uid]
            phase = _AFTER_THE_COPY[self._records[uid].phase]
            self._records[uid] = self._records[uid].model_copy(update={"phase": phase})
            self.follow(uid, self._orders[uid], now)
        self._clocks.observe({uid: {"gpu": self._is_quiet(uid)} for uid in self._resting}, now)
        answers = {uid: orders.answer(uid, record) for uid, record in self._records.items()}
        before, idle_since = self.activity, self._clocks.published(REPORT_AFTER_SECONDS)
        found = {e.pod_uid: e for e in orders.to_publish(answers, idle_since, before.values())}
        changed = sorted(uid for uid in before | found if before.get(uid) != found.get(uid))
        if changed:
            self.activity, self.writes = found, self.writes + 1
        return changed

    def due_at(self) -> float:
        """Until then a measurement would change nothing, unless a pod does."""
        now, starts = self._clocks.reading.at, map(self._clocks.since, self._resting)
        reports = [since + REPORT_AFTER_SECONDS + 1 for since in starts if since is not None]
        in_time = [now + LONGEST_GAP_SECONDS - 1] if reports else []
        moments = (*reports, *in_time, *self._copied_at.values())
        return min((moment for moment in moments if moment > now), default=math.inf)
