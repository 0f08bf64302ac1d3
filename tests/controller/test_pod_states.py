"""When and where a pod that was not bound in time is tried again."""

import pytest

from controller.cache.pod_states import PodState
from controller.scheduler.workload import NodeHistory
from gpu_core.k8s.objects import Condition
from gpu_core.k8s.pod import Pod


def said(reason, message):
    return Condition(type="PodScheduled", status="False", reason=reason, message=message)


NO_VOLUME = said("Unschedulable", "no such volume")
NO_CLAIMS = said("Unschedulable", "cannot allocate all claims")
DENIED = said("SchedulerError", "the binding is denied")


def timed_out(failure, earlier=None):
    state = PodState(first_seen=0, on_change=lambda _: None)
    state.adopt(Pod(status={"conditions": [earlier] if earlier else []}), "a", now=0)
    state.time_out(failure, waited_seconds=30, now=30)
    return state


@pytest.mark.parametrize(
    ("at_release", "since", "over_at_once", "over_after_the_pause"),
    [
        (None, None, False, False),
        (None, NO_CLAIMS, True, True),
        (NO_VOLUME, NO_VOLUME, False, True),
        (NO_VOLUME, NO_CLAIMS, True, True),
        (DENIED, NO_CLAIMS, False, True),
    ],
)
def test_what_ends_a_release(at_release, since, over_at_once, over_after_the_pause):
    release = timed_out(at_release).release
    assert (release.is_over(since, 31), release.is_over(since, 60)) == (
        over_at_once,
        over_after_the_pause,
    )


def test_the_pause_doubles_up_to_five_minutes():
    state, pauses = PodState(first_seen=0, on_change=lambda _: None), []
    for _ in range(6):
        state.time_out(DENIED, waited_seconds=30, now=0)
        pauses.append(state.release.retry_at)
    assert pauses == [30, 60, 120, 240, 300, 300]


def test_a_pod_changes_node_only_if_the_scheduler_has_answered_this_allocation():
    answered, unanswered = (
        timed_out(DENIED, earlier=NO_CLAIMS),
        timed_out(NO_CLAIMS, earlier=NO_CLAIMS),
    )
    assert answered.history(Pod(), 30)[0] == NodeHistory(timed_out={"a"})
    assert unanswered.history(Pod(), 30)[0] == NodeHistory(likely="a")
