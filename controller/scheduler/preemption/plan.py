"""The planner's one entrance."""

from controller.scheduler import vetoes
from controller.scheduler.preemption import evictions, starvation
from controller.scheduler.preemption.draft import Draft
from controller.scheduler.preemption.policy import Rights
from controller.scheduler.preemption.preemptor import Claimant, MakeRoom, Obstacles
from controller.scheduler.reservations import Backoff, Hold, Purpose
from controller.scheduler.state import View
from controller.scheduler.workload import Reach
from gpu_core.runtime.steps import Steps


def _will_come_true(rights: Rights, hold: Hold) -> Steps[bool]:
    """Whether the held room is free once the pods that are leaving have gone."""
    draft = Draft.begin(rights)
    workloads = {member.workload.key: member.workload for member in rights.claimant.members}
    if set(hold.pod_keys) != workloads.keys():
        return False
    for pod, spot in hold.places:
        if pod and spot and not workloads[pod.key].ask.rules.attracted_by:
            barred = yield from vetoes.all_for(workloads[pod.key], draft.trial.neighbours)
            if any(veto(spot.node) for veto in barred):
                return False
    # Holds against starvation may have come on top since, and wait their turn.
    for other in rights.view.holds.starving.values():
        other.lift_in(draft.trial)
    return evictions.take_all(hold.spots, draft)


def make_room(
    view: View, claimant: Claimant, now: float, obstacles: Obstacles
) -> Steps[MakeRoom | None]:
    """None leaves the claimant waiting, with any hold that it has. `obstacles` is filled in."""
    not_before = view.holds.backoffs.get(claimant.key, Backoff()).not_before
    if claimant.reach is Reach.WAIT or now < not_before:
        obstacles.note_retry(not_before if now < not_before else obstacles.retry_at)
        return None
    rights = Rights(view, (yield from view.forecaster.forecast(now)), claimant, now, obstacles)
    obstacles.note_retry(rights.forecast.valid_until)
    hold = view.holds.get(claimant.key)
    is_starving = hold is not None and hold.purpose is Purpose.STARVATION
    if hold and not is_starving and (yield from _will_come_true(rights, hold)):
        return None
    if decision := (yield from evictions.plan(rights)):
        return decision
    starves_at = claimant.waiting_since + view.tuning.hold_after_seconds
    if now < starves_at:
        obstacles.note_retry(starves_at)
        return None
    return None if hold and not is_starving else (yield from starvation.plan(rights))
