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


def assert_ends_after(life, minutes, held):
    wait(life, minutes - 1)
    assert held_nodes(life, "large") == [held]
    wait(life, 2)
    assert held not in held_nodes(life, "large")


def test_a_hold_is_renewed_for_as_long_as_its_gpus_get_emptier(life):
    held, _ = starve(life)
    for _ in range(2):
        wait(life, 2)
        end_a_pod(life, held)
        wait(life, 3)
    assert_ends_after(life, 5, held)


def test_a_hold_is_not_renewed_because_other_gpus_get_emptier(life):
    held, other = starve(life)
    end_a_pod(life, other)
    assert_ends_after(life, 5, held)


@pytest.mark.parametrize("failovers", [1, 3])
def test_a_hold_on_full_gpus_moves_on_after_five_minutes_whoever_leads(life, failovers):
    held, other = starve(life)
    for _ in range(failovers):
        wait(life, 1)
        life.stage.lead()
    assert_ends_after(life, 5 - failovers, held)
    assert held_nodes(life, "large") == [other]


@pytest.mark.parametrize("progress", ["before", "after"])
def test_progress_on_either_side_of_a_failover_renews_a_hold_once(life, progress):
    held, _ = starve(life)
    wait(life, 1)
    if progress == "before":
        end_a_pod(life, held)
    life.stage.lead()
    wait(life, 1)
    if progress == "after":
        end_a_pod(life, held)
    assert_ends_after(life, 8, held)


def test_progress_that_has_renewed_a_hold_does_not_count_again_after_a_failover(life):
    held, _ = starve(life)
    end_a_pod(life, held)
    wait(life, 7)
    life.stage.lead()
    assert_ends_after(life, 3, held)


def minutes_held(life, minutes):
    held = 0
    for _ in range(minutes):
        wait(life, 1)
        held += bool(held_nodes(life))
    return held


@pytest.mark.parametrize("gangs", [1, 10])
def test_holds_that_free_nothing_are_off_for_most_of_the_time(life, gangs):
    life.stage.node("n", "h100:4")
    life.add("notebook", "one", spec=make.mps(memory="4Gi"))
    life.stage.lead()
    life.run(3)
    for number in range(gangs):
        life.add(f"gang{number}", "two", 4, notes={"gang-size": "4"})
    wait(life, 11)
    life.add("small", "three")
    life.run(5)
    assert life.reason("small") == "Held"
    wait(life, 5)
    assert life.running() == {"notebook": 1, "small": 1}
    assert 0 < minutes_held(life, 480) < 480 / 5


def test_a_workload_too_large_for_a_hold_gets_none_and_is_told(life):
    life.stage.tuning = Tuning(hold_after_seconds=5)
    for number in range(8):
        life.stage.node(f"n{number}", "h100:2")
    life.add("notebook", "one")
    life.stage.lead()
    life.run(3)
    life.add("gang", "two", 16, notes={"gang-size": "16"})
    assert minutes_held(life, 30) == 0
    assert "it needs 16 GPUs, and at most 2 are ever held" in life.condition("gang")["message"]


@pytest.mark.parametrize(
    ("nodes", "teams", "pods_each", "holds"),
    [
        pytest.param(1, 1, 2, 1, id="always one"),
        pytest.param(15, 1, 3, 1, id="one team on fifteen nodes"),
        pytest.param(16, 1, 3, 2, id="one team on sixteen nodes"),
        pytest.param(24, 4, 1, 3, id="no more than an eighth of the GPUs"),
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


@pytest.mark.parametrize(("teams", "holds"), [(3, 3), (5, 4)])
def test_each_team_gets_a_hold_on_up_to_half_the_nodes(life, teams, holds):
    fill(life, nodes=8, gpus=8)
    for number in range(teams):
        life.budget(f"team{number}")
        life.add("starving", f"team{number}", 2)
    life.run(60, tick=10)
    holders = [hold["owner"].partition("/")[0] for hold in holds_of(life, "starving")]
    assert len(holders) == len(set(holders)) == holds


def test_a_team_does_not_get_a_hold_for_each_of_its_namespaces(life):
    fill(life, nodes=4, gpus=2)
    life.api.put("gpubudgets", make.budget("both", namespaces=["first", "second"]))
    for namespace in ("first", "second"):
        life.add("starving", namespace)
    life.run(60, tick=10)
    assert len(held_nodes(life, "starving")) == 1
