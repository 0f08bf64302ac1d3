"""When a pod that waits for a busy scheduler loses its GPUs, with the times staged."""

import pytest

from controller.cache.pod_states import PodState
from controller.reconcilers.allocation.binding import SchedulerProgress
from gpu_core.k8s.pod import Pod
from tests.support import make

RELEASE_AFTER = 30
ALLOCATED_AT = 100
REFUSAL = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no"}


def expected_since(moment):
    state = PodState(first_seen=0, on_change=lambda _: None)
    state.adopt(Pod(), "a", moment)
    return state


@pytest.mark.parametrize(
    ("other_allocated_at", "other_scheduler", "conditions", "kept"),
    [
        pytest.param(99, "default-scheduler", [], True, id="one ahead"),
        pytest.param(101, "default-scheduler", [], True, id="overtaken in the same burst"),
        pytest.param(131, "default-scheduler", [], False, id="later pods keep coming"),
        pytest.param(101, "default-scheduler", [REFUSAL], True, id="queued again"),
        pytest.param(131, "default-scheduler", [REFUSAL], False, id="refused for good"),
        pytest.param(99, "another", [], False, id="another scheduler"),
    ],
)
def test_the_binding_of_another_pod_buys_time_only_while_the_scheduler_is_catching_up(
    other_allocated_at, other_scheduler, conditions, kept
):
    progress = SchedulerProgress(RELEASE_AFTER)
    other = Pod.model_validate(make.pod("other", schedulerName=other_scheduler))
    progress.note_step(other, "bound", expected_since(other_allocated_at), now=135)
    pod = Pod.model_validate(make.pod("pod") | {"status": {"conditions": conditions}})
    state = expected_since(ALLOCATED_AT)
    assert progress.seconds_left(pod, state, now=140) == (25 if kept else -10)


@pytest.mark.parametrize(
    ("steps", "seconds_left"),
    [(["nominated", "reserved"], 25), (["reserved", "bound"], 25), (["reserved", "reserved"], 5)],
)
def test_each_step_towards_a_binding_buys_time_once(steps, seconds_left):
    progress = SchedulerProgress(RELEASE_AFTER)
    ahead, its_state = Pod.model_validate(make.pod("ahead")), expected_since(99)
    for step, moment in zip(steps, (115, 135), strict=True):
        progress.note_step(ahead, step, its_state, moment)
    pod = Pod.model_validate(make.pod("pod"))
    assert progress.seconds_left(pod, expected_since(ALLOCATED_AT), now=140) == seconds_left
