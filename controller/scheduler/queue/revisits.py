"""Gives waiting lines back to the planner when its answer may have changed, and ends old holds.

Almost any change could give a claimant a victim, and planning costs far more than a try. So this
happens once a second at most, and takes a bounded part of the controller's time.
"""

import dataclasses
import math

from controller.scheduler.preemption import starvation
from controller.scheduler.preemption.policy import Rights
from controller.scheduler.preemption.preemptor import Claimant, Obstacles
from controller.scheduler.queue import order
from controller.scheduler.queue.classes import Line, Planning
from controller.scheduler.queue.pending import PendingQueue
from controller.scheduler.reservations import Hold, Purpose
from controller.scheduler.state import View
from controller.scheduler.workload import Reach
from gpu_core.runtime.steps import Steps, batches

EVERY_SECONDS = 1.0
_PLANNING_SECONDS = 0.1
"""Of each round, as far as the lines' last plannings tell."""
# A new leader takes this long to queue the pods whose holds it has read.
_ORPHAN_SECONDS = 5
_FIRST_PAUSE_SECONDS = 30
_LONGEST_PAUSE_SECONDS = 600


def starves_at(line: Line, view: View) -> float:
    head = line.head
    return -math.inf if head.is_urgent else head.waiting_since + view.tuning.hold_after_seconds


def has_prospects(line: Line, view: View, now: float) -> bool:
    """False where the planner would certainly find nothing. It is quick."""
    if line.ask.demand is None or line.ask.reach is Reach.WAIT:
        return False
    if view.is_contested_by(line.head.priority) or view.holds.get(line.claimant_key):
        return True
    return now >= starves_at(line, view) and starvation.has_vacancy(view, line.ask.namespace)


class Revisits:
    def __init__(self, queue: PendingQueue, view: View) -> None:
        self._queue = queue
        self._view = view
        self._last_at = -math.inf
        self._queue_version = self._view_version = -1
        self._top_priority: int | None = None
        """Of the lines that called for room in the last round."""
        self._has_starving = False
        self._timer = math.inf

    def remind(self, moment: float) -> None:
        self._timer = min(self._timer, moment)

    def due_at(self) -> float:
        queue, view = self._queue, self._view
        if queue.is_empty() and not view.holds.by_owner and not view.holds.backoffs:
            return math.inf
        has_changed = self._queue_version != queue.version or (
            self._view_version != view.version and self._minds_the_view()
        )
        return max(self._last_at + EVERY_SECONDS, -math.inf if has_changed else self._timer)

    def _minds_the_view(self) -> bool:
        """False where pods' coming and going can give no waiting line a victim or a hold."""
        if self._view.holds.by_owner or self._has_starving:
            return True
        return self._top_priority is not None and self._view.is_contested_by(self._top_priority)

    def run(self, now: float) -> Steps[None]:
        queue, view = self._queue, self._view
        self._last_at, self._timer = now, math.inf
        yield from self._end_holds(now)
        self._queue_version, self._view_version = queue.version, view.version
        self._top_priority, self._has_starving = None, False
        due = []
        for batch in batches(queue.lines(), 512):
            due += [line for line in batch if self._is_due(line, now)]
            yield
        due = [line for line in due if line.members]
        due.sort(
            key=lambda line: (not order.is_guaranteed(line, view.teams), line.planning.not_before)
        )
        seconds, verdicts = 0.0, dict[object, bool]()
        for line in due:
            if seconds > _PLANNING_SECONDS:
                self.remind(now)
                return
            if line.members and (yield from self._has_rights(line, now, verdicts)):
                seconds += line.planning.seconds
                line.planning.not_before = 0
                queue.wake(line, set())

    def _is_due(self, line: Line, now: float) -> bool:
        planning, view = line.planning, self._view
        if not line.members or not line.is_parked or not line.miss.calls_for_room:
            return False
        if line.told and line.told.waiting_can_help is False:
            return False
        if self._top_priority is None or line.head.priority > self._top_priority:
            self._top_priority = line.head.priority
        if (moment := starves_at(line, view)) > now:
            self.remind(moment)
        else:
            self._has_starving = True
        if not has_prospects(line, view, now):
            return False
        if planning.version == view.version and now < planning.obstacles.retry_at:
            self.remind(planning.obstacles.retry_at)
            return False
        if now < planning.not_before:
            self.remind(planning.not_before)
        return now >= planning.not_before

    def _has_rights(self, line: Line, now: float, verdicts: dict[object, bool]) -> Steps[bool]:
        """A closer look than `has_prospects`. Lines of one team, priority and size share a verdict."""
        view, namespace = self._view, line.ask.namespace
        if line.owner or (price := line.price) is None:
            return True
        is_starving = now >= starves_at(line, view)
        if is_starving and (line.miss.by_budget or starvation.has_vacancy(view, namespace)):
            return True
        key = (view.teams.of(namespace), line.head.priority, price.least.memory, line.ask.reach)
        if key not in verdicts:
            claimant = Claimant.of(line.head.key, line.front(), price)
            rights = Rights(
                view, (yield from view.forecaster.forecast(now)), claimant, now, Obstacles()
            )
            verdicts[key] = rights.may_evict or rights.may_move or bool(rights.beaten)
            yield
        return verdicts[key] and bool(line.members)

    def _end_holds(self, now: float) -> Steps[None]:
        queue, view, holds = self._queue, self._view, self._view.holds
        view.spared = {uid: until for uid, until in view.spared.items() if until > now}
        holds.backoffs = {
            key: found for key, found in holds.backoffs.items() if queue.line_for(key)
        }
        for batch in batches(holds.by_owner.values(), 32):
            for hold in batch:
                if holds.get(hold.owner) is hold:
                    self._check(hold, now)
            yield

    def _check(self, hold: Hold, now: float) -> None:
        holds, line = self._view.holds, self._queue.line_for(hold.owner)
        is_hopeless = line and line.is_parked and not line.miss.calls_for_room
        if line and line.told and line.told.waiting_can_help is False:
            is_hopeless = is_hopeless or (line.is_parked and hold.purpose is Purpose.STARVATION)
        if (line is None or is_hopeless) and not hold.parent_uid:
            if now >= hold.since + _ORPHAN_SECONDS:
                holds.release(hold.owner)
            self.remind(hold.since + _ORPHAN_SECONDS)
        elif now < hold.until:
            self.remind(hold.until)
        elif not self._renewed(hold, now):
            pause = min(_LONGEST_PAUSE_SECONDS, _FIRST_PAUSE_SECONDS * 2.0 ** min(hold.lapses, 10))
            holds.back_off(hold, now + pause)
            if line:
                line.planning = Planning()
                self._queue.wake(line, None)

    def _renewed(self, hold: Hold, now: float) -> bool:
        """A hold against starvation goes on for as long as its GPUs keep getting emptier."""
        load = starvation.load_under(hold, self._view.snapshot)
        if hold.purpose is not Purpose.STARVATION or not hold.spots or load >= hold.load_at_start:
            return False
        until = now + starvation.hold_seconds(hold.lapses)
        self._view.holds.put(dataclasses.replace(hold, until=until, load_at_start=load))
        self.remind(until)
        return True
