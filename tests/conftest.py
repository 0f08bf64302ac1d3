"""Clusters are shared between tests. Each test gets a namespace, and must leave nothing behind."""

import pytest
from hypothesis import settings

from tests.support.cluster import Cluster, eventually, need_real_kubelet

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def one_node(tmp_path_factory):
    need_real_kubelet()
    with Cluster.up(tmp_path_factory.mktemp("one-node"), gpus="a100-40gb:1") as cluster:
        yield cluster


@pytest.fixture
def cluster(one_node):
    """One node, with a real kubelet and containerd."""
    with one_node.test():
        yield one_node


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    """A real API server, scheduler and controller manager on loopback, our controller, and no nodes."""
    with Cluster.up(tmp_path_factory.mktemp("control-plane"), nodes=0, stand_in=True) as cluster:
        yield cluster


@pytest.fixture
def api(control_plane):
    control_plane.sandbox.start("controller")  # an earlier test may have failed to clean up
    control_plane.wait_for_leader()
    with control_plane.test():
        yield control_plane
    control_plane.sandbox.start("controller")  # the test may have stopped it
    control_plane.wait_for_leader()
    # The next test's nodes have the same names, so the controller must first forget these GPUs.
    control_plane.delete("gpunodes")
    eventually(lambda: "gpu_dra_booked_ratio{" not in control_plane.fetch("controller", "/metrics"))
    for plural in ("resourceslices", "nodes"):
        control_plane.delete(plural)
