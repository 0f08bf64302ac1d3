"""Who gets a new node first, when only one can be asked for."""

import dataclasses

from tests.support.staged_cloud import TYPE, StagedCloud, shape


def test_a_team_within_its_guarantee_gets_a_node_before_an_older_borrower(life):
    cloud = StagedCloud(life, shape("t4x1"), shape("h100x1"), maxPlaceholders=1)
    life.stage.tuning = dataclasses.replace(life.stage.tuning, preemption=False)
    on_t4, on_h100 = ({"nodeSelector": {TYPE: kind}} for kind in ("t4x1", "h100x1"))
    cloud.add_serving("old-t4", "t4x1")
    cloud.add_serving("old-h100", "h100x1")
    life.budget("borrower")
    life.budget("owner", guaranteed="80Gi")
    life.add("lent", "borrower", **on_t4)
    life.add("lent", "borrower", **on_h100)
    life.stage.lead()
    life.run(5, tick=1)
    life.add("older", "borrower", **on_t4)
    life.run(1, tick=1)
    assert cloud.placeholders() == []
    life.add("guaranteed", "owner", **on_h100)
    life.run(10, tick=1)
    standings = life.api.objects["gpustandings"]
    queue = [standings[f"{team}/gpu"]["status"]["waiting"][0] for team in ("owner", "borrower")]
    assert [entry["place"] for entry in queue] == [1, 2]
    assert cloud.bought == ["h100x1"]
    life.run(80, tick=2)
    assert life.running() == {"lent": 2, "guaranteed": 1, "older": 1}
