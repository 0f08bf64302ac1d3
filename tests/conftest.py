"""Clusters are shared between tests. Each test gets a namespace, and must leave nothing behind."""

import contextlib
import os
from collections import defaultdict

import pytest
from hypothesis import HealthCheck, settings

from tests.support.cluster import Cluster, eventually, need_real_kubelet

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],  # it measures the machine's load
)
settings.load_profile("seeded")
# Kubernetes' programs have small heaps here, and by default spend much of their time collecting.
os.environ.setdefault("GOGC", "400")

# The options of the clusters that outlive a file, by the fixture that gives each.
SHARED_CLUSTERS = {
    "one_node": {"gpus": "a100-40gb:1"},
    "control_plane": {"nodes": 0, "stand_in": True},
}


def _fixtures_of(items):
    return {name for item in items for name in item.fixturenames}


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Puts the longest files first, then those that share each cluster, then the largest."""
    by_file = defaultdict(list)
    for item in items:
        by_file[item.path].append(item)

    def rank(tests):
        mark, fixtures = tests[0].get_closest_marker("minutes"), _fixtures_of(tests)
        minutes = mark.args[0] if mark else 0
        return minutes, [name in fixtures for name in SHARED_CLUSTERS], len(tests)

    items[:] = [
        item for tests in sorted(by_file.values(), key=rank, reverse=True) for item in tests
    ]


class KeptClusters:
    """One worker's shared clusters. Each is kept for as long as one file after another uses it."""

    def __init__(self, tmp_path_factory):
        self._tmp_path_factory = tmp_path_factory
        self._clusters = {}
        self._exits = defaultdict(contextlib.ExitStack)

    def __contains__(self, name):
        return name in self._clusters

    def get(self, name):
        if name not in self:
            folder = self._tmp_path_factory.mktemp(name.replace("_", "-"))
            starting = Cluster.up(folder, **SHARED_CLUSTERS[name])
            self._clusters[name] = self._exits[name].enter_context(starting)
        return self._clusters[name]

    def keep_only(self, names):
        for name in self._clusters.keys() - names:
            del self._clusters[name]
            self._exits[name].close()


@pytest.fixture(scope="session")
def kept_clusters(tmp_path_factory):
    kept = KeptClusters(tmp_path_factory)
    yield kept
    kept.keep_only(())


@pytest.fixture(scope="module", autouse=True)
def _end_unused_clusters(request, kept_clusters):
    """Even an idle cluster takes a tenth of a core."""
    kept_clusters.keep_only(
        _fixtures_of(i for i in request.session.items if i.path == request.path)
    )


@pytest.fixture(scope="module")
def one_node(kept_clusters):
    need_real_kubelet()
    return kept_clusters.get("one_node")


@pytest.fixture
def cluster(one_node):
    """One node, with a real kubelet and containerd."""
    with one_node.test():
        yield one_node


@pytest.fixture(scope="module")
def control_plane(kept_clusters):
    """A real API server, scheduler and controller manager on loopback, our controller, and no nodes."""
    if "control_plane" in kept_clusters:
        kept_clusters.get("control_plane").reinstall()
    return kept_clusters.get("control_plane")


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
