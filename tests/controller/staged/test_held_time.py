"""The leader's counters of held GPU time."""

from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import make
from tests.support.staged_plugins import StagedPlugins


def scraped(stage, name, by=("team", "namespace")):
    text, sums = stage.loop.run_until_complete(stage.leader.scrape()).decode(), Counter()
    for sample in (s for family in text_string_to_metric_families(text) for s in family.samples):
        if sample.name == name:
            sums[tuple(sample.labels[label] for label in by)] += sample.value
    return dict(sums)


def test_one_gpu_is_one_gpu_hour_by_user_and_guaranteed_as_far_as_the_budget_goes(stage):
    stage.node("a", "h100:2")
    stage.api.put("gpubudgets", make.budget("vision", ["team"], "40Gi", userLabel="user"))
    stage.lead()
    for user, spec in {"ann": make.mps(80, "8Gi"), "bo": make.mps(20, "64Gi")}.items():
        stage.running(user, spec | make.on_index(0), labels={"user": user})
    stage.running("guest", None, "other")
    name = "gpu_dra_held_gpu_seconds_total"
    before = {by: Counter(scraped(stage, name, by)) for by in (("user",), ("team", "terms"))}
    stage.run(1000)
    users, terms = (dict(Counter(scraped(stage, name, by)) - old) for by, old in before.items())
    assert users == pytest.approx({("ann",): 500, ("bo",): 500, ("namespace/other",): 1000}, abs=2)
    assert (terms["", "borrowed"], ("", "guaranteed") in terms) == (
        pytest.approx(1000, abs=2),
        False,
    )
    assert terms["vision", "guaranteed"] + terms["vision", "borrowed"] == pytest.approx(1000, abs=2)
    # Its budget counts both shares in full, at 128Gi, of which 40Gi are guaranteed.
    assert terms["vision", "guaranteed"] == pytest.approx(1000 * 40 / 128, abs=2)


def test_shares_count_as_their_parts_for_the_team_of_the_time_and_outlast_their_pods(stage):
    stage.node("a", "h100:2")
    stage.lead()
    for number in range(4):
        stage.start(f"quarter-{number}", make.mps(25))
    stage.start("instance", make.mig("3g.40gb"), "other")
    stage.run()
    for number in range(4):
        stage.bind(f"quarter-{number}")
    stage.bind("instance", "other")
    stage.run(1800)
    stage.api.put("gpubudgets", make.budget("vision", ["team"]))
    stage.end("instance", "other")
    stage.run(1800)
    assert scraped(stage, "gpu_dra_held_gpu_seconds_total") == pytest.approx(
        {("", "team"): 1800, ("vision", "team"): 1800, ("", "other"): 900}, abs=2
    )
    assert scraped(stage, "gpu_dra_inherited_gpus") == {}
    stage.lead(10)
    assert scraped(stage, "gpu_dra_inherited_gpus") == {("vision", "team"): 1}
    held = scraped(stage, "gpu_dra_held_gpu_seconds_total")
    assert held == pytest.approx({("vision", "team"): 10}, abs=0.5)


def test_suspended_time_is_not_held_and_is_won_back_while_others_have_the_room(life):
    stage, plugins, lab = life.stage, StagedPlugins(life), ("lab", "lab")
    stage.node("a", "h100:1")
    life.budget("lab")
    stage.lead()
    life.add("notebook", "lab")
    life.run()
    plugins.ask("notebook", "suspend")
    life.run(10)
    held = scraped(stage, "gpu_dra_held_gpu_seconds_total")[lab]
    life.run(100)
    assert scraped(stage, "gpu_dra_won_back_gpu_seconds_total") == {}
    life.add("batch", "other", spec=make.mps(25))
    life.run(200)
    assert scraped(stage, "gpu_dra_held_gpu_seconds_total")[lab] == held
    assert scraped(stage, "gpu_dra_suspended_gpu_seconds_total") == pytest.approx({lab: 305}, abs=5)
    assert scraped(stage, "gpu_dra_won_back_gpu_seconds_total") == pytest.approx({lab: 50}, abs=1)
    stage.lead(10)
    assert scraped(stage, "gpu_dra_inherited_gpus") == {("", "other"): 0.25}
    assert scraped(stage, "gpu_dra_inherited_suspended_gpus") == {lab: 1}
    assert scraped(stage, "gpu_dra_inherited_won_back_gpus") == {lab: 0.25}
    assert scraped(stage, "gpu_dra_suspended_pods") == {lab: 1}
    booked = stage.loop.run_until_complete(stage.leader.scrape()).decode()
    assert ('pod="batch-' in booked, 'pod="notebook-' in booked) == (True, False)
