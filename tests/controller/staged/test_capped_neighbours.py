"""A share with capped neighbours never has a GPU together with one that books no threads."""

import random

import pytest

from tests.support import checker, make
from tests.support.staged_cloud import StagedCloud, shape

UNCAPPED = make.mps(memory="2Gi")
QUARTER = make.mps(25, "2Gi")
GUARDED = make.capped(QUARTER)


@pytest.mark.parametrize(
    ("first", "second", "text"),
    [
        (UNCAPPED, GUARDED, "books no threads, and this one asks for capped neighbours"),
        (GUARDED, UNCAPPED, "asks for capped neighbours, and this one books no threads"),
    ],
)
def test_whichever_comes_second_waits_under_any_leader(stage, life, first, second, text):
    stage.node("n")
    life.add("first", spec=first, owned=False)
    life.add("bystander", spec=QUARTER)
    stage.lead()
    life.run()
    stage.lead()
    life.add("second", spec=second)
    life.add("late", spec=QUARTER)
    life.run()
    assert life.running() == {"first": 1, "bystander": 1, "late": 1}
    assert life.reason("second") == "NeighbourConflict"
    assert text in life.condition("second")["message"]
    life.end(*life.pods("first"))
    life.run(2)
    assert life.running() == {"second": 1, "bystander": 1, "late": 1}


@pytest.mark.parametrize(("low", "high"), [(UNCAPPED, GUARDED), (GUARDED, UNCAPPED)])
def test_only_what_is_in_the_way_is_evicted_and_the_hold_keeps_its_like_out(stage, life, low, high):
    stage.node("n")
    life.add("low", spec=low, terminationGracePeriodSeconds=20)
    stage.lead()
    life.run()
    life.add("bystander", spec=QUARTER, priority=-5)
    life.run()
    life.add("high", spec=high, priority=10)
    life.run()
    stage.lead()
    life.run()
    assert life.running() == {"bystander": 1}
    life.run(30)
    assert (life.evicted, life.running()) == (["low"], {"bystander": 1, "high": 1})


def test_a_guarantee_reclaims_a_gpu_that_a_tiny_capped_share_keeps_it_off(stage, life):
    stage.node("n")
    life.budget("owner", guaranteed="16Gi")
    life.budget("guest")
    life.add("tiny", "guest", spec=make.capped(make.mps(1, scope="Cluster")))
    stage.lead()
    life.run()
    life.add("own", "owner", spec=make.mps(memory="2Gi", scope="Cluster"))
    life.run(15)
    assert (life.evicted, life.running()) == (["tiny"], {"own": 1})


@pytest.mark.parametrize("scope", ["Cluster", "Namespace"])
def test_it_costs_its_team_what_the_same_share_would_without(stage, life, scope):
    """Other teams can still join it with a percentage, so only its scope can close the GPU."""
    stage.node("n", "t4:2")
    spec = make.mps(25, scope=scope)
    for team, own in (("one", spec), ("other", make.capped(spec))):
        life.budget(team, guaranteed="0")
        life.add(team, team, spec=own)
    stage.lead()
    life.run(30)
    one, other = (life.status(team) for team in ("one", "other"))
    assert life.running() == {"one": 1, "other": 1}
    assert (one["used"], one["borrowed"]) == (other["used"], other["borrowed"])


def test_a_node_is_bought_for_it_when_every_gpu_has_an_uncapped_share(life):
    cloud = StagedCloud(life, shape("t4x1"))
    life.stage.lead()
    life.add("loose", spec=UNCAPPED)
    life.add("guarded", replicas=3, spec=GUARDED)
    life.run(60, tick=1)
    assert (life.running(), cloud.bought) == ({"loose": 1, "guarded": 3}, ["t4x1"] * 2)


@pytest.mark.parametrize("seed", range(3))
def test_the_two_kinds_never_meet_among_evictions_moves_and_restarts(stage, life, seed):
    rng, seen = random.Random(seed), set()
    gpus = {gpu["uuid"]: gpu for name in "ab" for gpu in stage.node(name).to_json()["gpus"]}

    def check():
        claims = life.api.objects["resourceclaims"].values()
        grants = [grant for claim in claims for grant in checker.grants_in(claim)]
        assert checker.faults(gpus, grants) == []
        seen.update(grant["version"] for grant in grants)

    life.on_tick = check
    stage.lead()
    for step in range(25):
        recipe = {"priority": rng.randrange(3), "notes": {"movable": rng.choice(["true", "false"])}}
        life.add(f"app{step}", spec=rng.choice([UNCAPPED, GUARDED, QUARTER]), **recipe)
        if len(pods := sorted(life.pods())) > 7:
            life.end(rng.choice(pods))
        if step % 10 == 9:
            stage.lead()
        life.run(3)
    assert (seen, bool(life.evicted)) == ({2, 4}, True)
