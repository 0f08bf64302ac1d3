"""Nodes are asked for in any of the types that a pod lists, and in no other."""

import pytest

from tests.support import make
from tests.support.staged_cloud import StagedCloud, shape
from tests.support.translating import claims_of

T4, H100 = "nvidia-tesla-t4", "nvidia-h100-80gb"


@pytest.mark.parametrize(
    ("types", "limit", "bought"),
    [
        (f"nvidia-l4, {H100}", {}, ["h100x1"]),
        (f"{T4},nvidia-l4", {}, ["t4x1"]),
        (f"{T4},{H100}", {"gpus": {T4: 0}}, ["h100x1"]),
        ("nvidia-l4,nvidia-b200", {}, []),
    ],
)
def test_the_node_that_is_bought_is_of_a_listed_type_within_the_budget(life, types, limit, bought):
    cloud = StagedCloud(life, shape("t4x1"), shape("h100x1"))
    life.budget("team", limit=limit or None)
    life.stage.lead()
    (devices,) = claims_of(make.asking(make.annotated(make.pod("p"), gpu_type=types), "1")).values()
    life.add("web", devices=devices)
    life.run(40, tick=1)
    assert (cloud.bought, sum(life.running().values())) == (bought, len(bought))
