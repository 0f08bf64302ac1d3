"""With many teams waiting, a GPU that comes free costs work for the one that gets it, and not for all."""

import math

import pytest

from controller.scheduler.state import Tuning
from tests.support import make

GPUS = 8


def crowd(life, teams, guaranteed=None):
    """Each team has two namespaces, with one pod in each."""
    life.stage.node("n", f"h100:{GPUS}")
    for number in range(teams):
        namespaces = [f"t{number}-a", f"t{number}-b"]
        life.api.put("gpubudgets", make.budget(f"t{number}", namespaces, guaranteed))
        for namespace in namespaces:
            life.add("app", namespace, owned=False)
    life.stage.lead()
    life.run(20 + teams // 2, tick=5)
    assert life.running() == {"app": GPUS}


def end_one(life):
    life.end(next(iter(life.pods(running=True))), 2)
    life.run(30, tick=1)
    assert life.running() == {"app": GPUS}


@pytest.mark.parametrize("waited_seconds", [0, 700])
@pytest.mark.parametrize("guaranteed", [None, "80Gi"])
def test_a_freed_gpu_costs_few_decisions_and_writes(life, guaranteed, waited_seconds):
    crowd(life, 60, guaranteed)
    life.run(waited_seconds, tick=50)
    decisions, writes = life.stage.decisions(), len(life.api.writes)
    standings = list(life.api.objects["gpustandings"].values())
    waiting = [entry for standing in standings for entry in standing["status"]["waiting"]]
    end_one(life)
    (first,) = (entry["pod"] for entry in waiting if entry["place"] == 1)
    if guaranteed and not waited_seconds:  # or else the GPU is not reserved, or was long ago
        assert first in (pod["metadata"]["name"] for pod in life.pods(running=True).values())
    assert life.stage.decisions() - decisions < 10
    assert len(life.api.writes) - writes < 30


def places(life, field):
    """In the order in which the pods came, which is the true one here."""
    standings = life.api.objects["gpustandings"].values()
    entries = (entry for standing in standings for entry in standing["status"]["waiting"])
    return [e[field] for e in sorted(entries, key=lambda e: int(e["pod"].removeprefix("app-")))]


def test_places_are_exact_at_the_front_and_near_enough_behind(life):
    life.stage.node("n", f"h100:{GPUS}")
    life.stage.tuning = Tuning(hold_after_seconds=math.inf)
    life.stage.lead()
    for number in range(100):
        life.add("app", f"n{number}", owned=False)
        life.run(1, tick=1)
    life.run(20)
    for _ in range(40):
        before = len(life.api.writes)
        end_one(life)
        for shown in (places(life, "place"), places(life, "placeInTeam")):
            assert shown[:5] == list(range(1, 6))
            assert all(place <= seen <= 1.5 * place for place, seen in enumerate(shown, 1))
        assert sum(write.plural == "gpustandings" for write in life.api.writes[before:]) <= 15


def test_a_new_budget_gets_its_status_ahead_of_a_backlog(life):
    for number in range(300):
        life.budget(f"t{number}")
    life.stage.lead(seconds=3)
    life.budget("new", guaranteed="80Gi")
    life.run(6)
    assert life.status("new")["GuaranteeMet"]["reason"] == "Overcommitted"
