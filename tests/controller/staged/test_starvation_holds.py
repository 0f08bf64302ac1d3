"""How long a hold against starvation lasts, and how many of them there may be."""

import pytest

from controller.scheduler.state import Tuning
from tests.support import make
from tests.support.holds import held_nodes, holds_of, pods_on


def fill(life, nodes, gpus):
    life.stage.tuning = Tuning(preemption=False, hold_after_seconds=5)
    for number in range(nodes):
        life.stage.node(f"n{number}", f"t4:{gpus}")
    life.add("small", "tenants", nodes * gpus)
    life.stage.lead()
    life.run(3, tick=1)
    assert life.running() == {"small": nodes * gpus}


def starve(life):
    """A pod needs all three GPUs of one of two full nodes. Returns the held node and the other."""
    fill(life, nodes=2, gpus=3)
    life.add("large", request={"count": 3})
    life.run(16, tick=2)
    (held,) = held_nodes(life, "large")
    return held, "n1" if held == "n0" else "n0"


def wait(life, minutes):
    life.run(60 * minutes, tick=60)


def end_a_pod(life, node):
    life.end(pods_on(life, node)[0])
    life.run(2, tick=1)


def assert_moves_on_after(life, minutes, held, other):
    wait(life, minutes - 1)
    assert held_nodes(life, "large") == [held]
    wait(life, 3)
    assert held_nodes(life, "large") == [other]


def test_a_hold_is_renewed_for_as_long_as_its_gpus_get_emptier(life):
    held, other = starve(life)
    for _ in range(2):
        wait(life, 30)
        end_a_pod(life, held)
        wait(life, 30)
    assert_moves_on_after(life, 60, held, other)


def test_a_hold_is_not_renewed_because_other_gpus_get_emptier(life):
    held, other = starve(life)
    end_a_pod(life, other)
    assert_moves_on_after(life, 60, held, other)


@pytest.mark.parametrize("failovers", [1, 3])
def test_a_hold_with_no_progress_moves_on_after_an_hour_whoever_leads(life, failovers):
    held, other = starve(life)
    for _ in range(failovers):
        wait(life, 15)
        life.stage.lead()
    assert_moves_on_after(life, 60 - 15 * failovers, held, other)


@pytest.mark.parametrize("progress", ["before", "after"])
def test_progress_on_either_side_of_a_failover_renews_a_hold_once(life, progress):
    held, other = starve(life)
    wait(life, 10)
    if progress == "before":
        end_a_pod(life, held)
    wait(life, 10)
    life.stage.lead()
    wait(life, 10)
    if progress == "after":
        end_a_pod(life, held)
    assert_moves_on_after(life, 90, held, other)


def test_progress_that_has_renewed_a_hold_does_not_count_again_after_a_failover(life):
    held, other = starve(life)
    end_a_pod(life, held)
    wait(life, 90)
    life.stage.lead()
    assert_moves_on_after(life, 30, held, other)


@pytest.mark.parametrize(
    ("nodes", "teams", "pods_each", "holds"),
    [
        pytest.param(1, 1, 2, 1, id="always one"),
        pytest.param(15, 1, 3, 1, id="one team on fifteen nodes"),
        pytest.param(16, 1, 3, 2, id="one team on sixteen nodes"),
        pytest.param(8, 3, 2, 3, id="one for each team"),
        pytest.param(5, 4, 1, 2, id="no more than half the nodes"),
    ],
)
def test_only_a_few_starving_pods_get_a_hold(life, nodes, teams, pods_each, holds):
    fill(life, nodes, gpus=1)
    for number in range(teams):
        life.budget(f"team{number}")
        life.add("starving", f"team{number}", pods_each)
    life.run(60, tick=10)
    holders = {hold["owner"].partition("/")[0] for hold in holds_of(life, "starving")}
    assert (len(held_nodes(life, "starving")), len(holders)) == (holds, min(teams, holds))


def test_a_team_does_not_get_a_hold_for_each_of_its_namespaces(life):
    fill(life, nodes=4, gpus=1)
    life.api.put("gpubudgets", make.budget("both", namespaces=["first", "second"]))
    for namespace in ("first", "second"):
        life.add("starving", namespace)
    life.run(60, tick=10)
    assert len(held_nodes(life, "starving")) == 1
