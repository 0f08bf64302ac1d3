"""When and where a pod that was not bound in time is tried again."""

import pytest

from controller.cache.pod_states import Attempts
from gpu_core.k8s.objects import Condition


def said(reason, message):
    return Condition(type="PodScheduled", status="False", reason=reason, message=message)


NO_VOLUME = said("Unschedulable", "no such volume")
NO_CLAIMS = said("Unschedulable", "cannot allocate all claims")
DENIED = said("SchedulerError", "the binding is denied")


def timed_out(failure, earlier=None):
    attempts = Attempts(first_seen=0)
    attempts.expect_on("a", earlier, now=0)
    attempts.time_out("a", failure, waited_seconds=30, now=30)
    return attempts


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
    attempts, pauses = Attempts(first_seen=0), []
    for _ in range(6):
        attempts.time_out("a", DENIED, waited_seconds=30, now=0)
        pauses.append(attempts.release.retry_at)
    assert pauses == [30, 60, 120, 240, 300, 300]


def test_a_pod_changes_node_only_if_the_scheduler_has_answered_this_allocation():
    answered, unanswered = (
        timed_out(DENIED, earlier=NO_CLAIMS),
        timed_out(NO_CLAIMS, earlier=NO_CLAIMS),
    )
    assert (answered.timed_out_on, answered.unanswered_on) == ({"a"}, "")
    assert (unanswered.timed_out_on, unanswered.unanswered_on) == (set(), "a")
