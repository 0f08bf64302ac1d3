"""What a pod that asks by the annotation costs the API server. Most of a burst's time goes there."""

import dataclasses
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from controller import chart_secrets
from gpu_sandbox.request_counts import RequestCounts
from tests.support import make
from tests.support.cluster import Cluster, eventually
from tests.support.hardware import add_node

pytestmark = pytest.mark.each_release

PODS = 12


@pytest.fixture(scope="module")
def quiet(tmp_path_factory):
    """A cluster of its own, as an earlier test's namespace takes many requests to delete."""
    folder = tmp_path_factory.mktemp("requests")
    with Cluster.up(folder, nodes=0, stand_in=True) as cluster, cluster.test():
        discover_our_kinds(cluster)
        for number in range(20):
            add_node(cluster, f"n{number}", "t4:8")
        cluster.add_sizes()
        cluster.create(make.parameters("half", make.mps(50)), make.limit_range(max={"cpu": "4"}))
        cost_of(cluster, [make.asking(make.pod("first"), "1")])
        yield cluster


def discover_our_kinds(cluster):
    """Has kube-controller-manager list them now, and not in a burst up to 30 seconds later."""
    cluster.sandbox.stop("controller-manager")
    cluster.sandbox.start("controller-manager")
    # Its garbage collector deletes nothing until it has listed every kind.
    orphan = make.parameters("orphan", make.mps(50))
    owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": "gone", "uid": "gone"}
    orphan["metadata"]["ownerReferences"] = [owner]
    cluster.create(orphan)
    eventually(lambda: not cluster.list("gpuclaimparameters"))


def cost_of(cluster, pods):
    def counts():
        return RequestCounts.of(cluster.call("GET", "/metrics"))

    def is_over():
        writes = counts().since(before).writes
        return writes["POST pods/binding"] == len(pods) and writes["POST events"] >= 2 * len(pods)

    started = time.monotonic()
    before = counts()
    with ThreadPoolExecutor(len(pods)) as pool:
        list(pool.map(cluster.create, pods))
    eventually(is_over)
    cost = counts().since(before)
    # The controller checks its Secret by the clock, so a slow burst is sure to meet a check.
    checks = 1 + int((time.monotonic() - started) / chart_secrets.CHECK_SECONDS)
    return dataclasses.replace(cost, reads=cost.reads - Counter({"GET secrets": checks}))


def burst(name, value, is_gang):
    for number in range(PODS):
        labels = {f"{make.GROUP}/gang": name} if is_gang else {}
        pod = make.asking(make.pod(f"{name}-{number}", labels=labels), value)
        yield make.noted(pod, {f"{make.GROUP}/gang-size": str(PODS)}) if is_gang else pod


@pytest.mark.parametrize(
    ("value", "is_gang"),
    [("1", False), ("25%", False), ("small", False), ("half", False), ("1", True)],
)
def test_a_pod_costs_nine_writes_at_most_no_read_and_two_calls(quiet, value, is_gang):
    # A stalled machine can only add requests, as when it splits a gang, so the least of three counts.
    for attempt in range(3):
        name = f"{value.strip('%')}-{int(is_gang)}-{attempt}"
        cost = cost_of(quiet, list(burst(name, value, is_gang)))
        if cost.writes.total() <= 9 * PODS and not cost.reads:
            break
    assert cost.writes.total() <= 9 * PODS, cost.writes
    assert cost.reads == {}
    assert cost.webhook_calls == {"annotation": PODS, "served": PODS}
    assert cost.writes["POST resourceclaims"] == cost.writes["PATCH resourceclaims/status"] == PODS
