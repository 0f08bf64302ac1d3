"""What in a suspended pod's CPU time counts as waking."""

import random

import pytest

from dra_driver.plugin.suspending.waking import CpuWatch

ASLEEP_AT = 1000


def heartbeat(second):
    return 0.001


def probed(second):
    return 0.001 + (0.02 if second % 10 == 0 else 0)


def steady(second):
    return 0.05


def lively_until_asleep(second):
    return 0.5 if second < ASLEEP_AT and second % 30 == 0 else 0.001


def woke_at(usual, extra=None, restart_at=None):
    """The second in which it is found awake. The copy takes 5 s, with a whole core."""
    watch, used, noise = CpuWatch(), 0, random.Random(1)
    for second in range(ASLEEP_AT - 600, ASLEEP_AT + 900):
        used += usual(second) * noise.uniform(0.9, 1.1) + (extra or {}).get(second, 0)
        if ASLEEP_AT - 5 < second < ASLEEP_AT:
            used += 1
        elif second == ASLEEP_AT:
            watch.fall_asleep(used, second)
        elif second == restart_at:
            watch = CpuWatch.resumed_from(watch.sleep())
        elif not (restart_at and restart_at < second < restart_at + 40):
            watch.look(used, second)
            if second > ASLEEP_AT and watch.has_woken():
                return second
    return None


@pytest.mark.parametrize("usual", [heartbeat, probed, steady, lambda second: 1])
def test_its_routine_the_copy_and_a_restart_wake_no_pod(usual):
    assert woke_at(usual, restart_at=1100) is None


@pytest.mark.parametrize(("usual", "cell"), [(heartbeat, 0.02), (steady, 0.03), (probed, 0.05)])
def test_a_small_cell_wakes_it(usual, cell):
    assert woke_at(usual, {1205: cell}) == 1205
    assert woke_at(usual, {1205: cell / 2, 1206: cell / 2}) in (1205, 1206)


def test_a_cell_that_began_just_before_the_copy_wakes_it():
    assert woke_at(heartbeat, {ASLEEP_AT - 5: 0.03}) == ASLEEP_AT + 1


def test_a_cell_that_earlier_work_has_hidden_wakes_it_within_minutes():
    assert ASLEEP_AT < woke_at(lively_until_asleep, {ASLEEP_AT + 20: 0.03}) < ASLEEP_AT + 240


def test_work_on_the_cpu_that_comes_to_a_stop_wakes_it():
    assert woke_at(lambda second: 1 if second < 1300 else 0) == 1302
