"""Seeded odd objects go to a real API server, and the controller must read all that it stores."""

import contextlib
import random
from collections import Counter

import pytest

from tests.support import make
from tests.support.cluster import Cluster, eventually
from tests.support.hardware import add_node
from tests.support.memory_api import encode
from tests.support.odd_objects import OddObjects
from tests.support.pods import bound

pytestmark = pytest.mark.slow
ROUNDS = 150
NODES = ["odd-1", "odd-2"]
ON_HELD = {"nodeSelector": {"kubernetes.io/hostname": "held"}}


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    """With no webhook, which would refuse the oddest of our own parameters."""
    folder, settings = tmp_path_factory.mktemp("fuzz"), ["webhook.enabled=false"]
    with Cluster.up(folder, nodes=0, stand_in=True, settings=settings) as cluster:
        yield cluster


def send(api, method, path, body=None):
    """Returns whether it was accepted. The answer is not parsed, as Python may be unable to."""
    content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
    with contextlib.closing(api.connect()) as connection:
        connection.request(method, path, body and encode(body), {"Content-Type": content_type})
        return connection.getresponse().status < 300


def feed(api, chance):
    odd, stored, claims = OddObjects(chance), Counter(), []

    def offer(kind, method, plural, name, body):
        accepted = send(api, method, api.path(plural, name), body)
        stored[kind] += accepted
        return accepted

    for number in range(ROUNDS):
        name = f"odd-{number}"
        if offer("claims", "POST", "resourceclaims", "", odd.claim(name)):
            claims.append(name)
            if number % 4 == 0:
                status = {"status": odd.foreign_allocation()}
                offer("allocations", "PATCH", "resourceclaims", f"{name}/status", status)
        offer("pods", "POST", "pods", "", odd.pod(name, claims[-5:], [*NODES, "nowhere"]))
        offer("statuses", "PATCH", "pods", f"{name}/status", {"status": odd.pod_status()})
        node = chance.choice(NODES) + chance.choice(["", "/status"])
        offer("nodes", "PATCH", "nodes", node, odd.node_change())
        offer("holders", "PATCH", "resourceclaims", "held", {"metadata": odd.metadata()})
    return stored


@pytest.mark.parametrize("seed", [1, *(pytest.param(s, marks=pytest.mark.nightly) for s in (2, 3))])
def test_the_controller_never_exits_and_never_loses_a_booking(api, seed):
    def assert_serving(namespace):
        api.start("rival", namespace=namespace, **ON_HELD)
        eventually(lambda: api.condition("rival", namespace))
        assert (api.grants("rival", namespace), api.metric(booked)) == ([], 1)
        # It names its node, which no odd pod's anti-affinity can then keep it from.
        api.start("plain", make.mps(1), namespace, nodeName="spare")
        eventually(lambda: api.grants("plain", namespace))

    (gpu,) = add_node(api, "held", "t4:1").gpus
    booked = f'gpu_dra_booked_ratio{{gpu="{gpu.name}"'
    api.add_for_test(make.device_class("nic", "device.driver == 'dra.net'"))
    api.create(make.claim("held", make.devices()), make.pod("holder", claims=["held"]))
    bound(api, "holder")
    for name in NODES:
        add_node(api, name, "h100:8")
    add_node(api, "spare", "t4:2")
    api.patch("nodes", "spare", {"spec": {"taints": [{"key": "spare", "effect": "NoSchedule"}]}})
    terms = api.log("controller").count("became the leader")
    try:
        stored = feed(api, random.Random(seed))
        assert (len(stored), min(stored.values()) >= 10) == (6, True), stored
        assert_serving(api.new_namespace())
        assert api.log("controller").count("became the leader") == terms
        api.sandbox.stop("controller")
        api.sandbox.start("controller")  # a new leader gets them all in lists
        assert_serving(api.new_namespace())
        assert f"{api.namespace}/holder" in api.gpu("list")
        assert '"level": "error"' not in api.log("controller")
    finally:
        for plural in ("pods", "resourceclaims"):
            send(api, "DELETE", api.path(plural) + "?gracePeriodSeconds=0")
        for name in NODES:
            send(api, "DELETE", api.path("nodes", name))
        for number in range(ROUNDS):
            gone = {"metadata": {"finalizers": None}}
            send(api, "PATCH", api.path("resourceclaims", f"odd-{number}"), gone)
