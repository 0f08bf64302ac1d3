"""`kubectl gpu why` when kube-scheduler allocates, and the controller gives no reasons."""

import pytest

from tests.support import make
from tests.support.cluster import Cluster, eventually
from tests.support.hardware import add_node


@pytest.mark.slow
def test_it_does_not_clear_the_gpu_or_blame_the_scheduler_for_a_claim(tmp_path):
    options = {"nodes": 0, "stand_in": True, "settings": ["allocator=scheduler"]}
    with Cluster.up(tmp_path, **options) as api, api.test():
        add_node(api, "a", "t4:1")
        api.create(make.asking(make.pod("large"), "2"), make.pod("vm", claims=["refused"]))
        eventually(lambda: "cannot allocate" in api.why("large")["details"][0])
        assert api.why("large")["headline"] == "is waiting for a GPU or another device"
        eventually(lambda: api.why("vm")["reason"] == "MissingClaim")
        assert "refused does not exist" in api.why("vm")["details"][0]
