"""API priority and fairness, on a real API server that is told to turn the controller away."""

import contextlib
import http.client
import json
import re
import ssl
import time
from unittest import mock

import pytest

from gpu_core.client import resources
from gpu_core.client.client import Client, connect
from gpu_core.client.errors import DisruptionBudgetError, ThrottledError
from gpu_core.client.leader import NotLeaderError
from tests.support import make
from tests.support.cluster import eventually
from tests.support.hardware import add_node
from tests.support.pods import bound

pytestmark = [pytest.mark.slow, pytest.mark.each_release]
ACCOUNT = {"name": "gpu-dra-driver-controller", "namespace": "gpu-dra-driver"}


def requests(api, outcome, schema):
    pattern = (
        rf'(?m)^apiserver_flowcontrol_{outcome}_requests_total{{.*flow_schema="{schema}".*}} (\S+)$'
    )
    return sum(map(float, re.findall(pattern, api.call("GET", "/metrics"))))


@contextlib.contextmanager
def seat_taken(api):
    """By a request of the controller's account, whose body never comes."""
    folder = api.sandbox.folder / "tls"
    token = json.loads((folder / "controller.kubeconfig").read_text())["users"][0]["user"]["token"]
    context = ssl.create_default_context(cafile=folder / "tls.crt")
    connection = http.client.HTTPSConnection("127.0.0.1", api.sandbox.ports["api"], context=context)
    headers = {
        "Authorization": f"Bearer {token}",
        "Content-Type": "application/merge-patch+json",
        "Content-Length": "9",
    }
    with contextlib.closing(connection):
        connection.request("PATCH", api.path("pods", "none"), headers=headers)
        yield


def throttle(api):
    """Puts the controller's writes on a level that runs one at a time, and answers the rest with 429."""
    limited = {
        "nominalConcurrencyShares": 0,
        "borrowingLimitPercent": 0,
        "limitResponse": {"type": "Reject"},
    }
    rule = {
        "apiGroups": ["*"],
        "resources": ["*"],
        "verbs": ["create", "patch"],
        "namespaces": ["*"],
    }
    schema = {
        "priorityLevelConfiguration": {"name": "full"},
        "matchingPrecedence": 300,
        "rules": [
            {
                "subjects": [{"kind": "ServiceAccount", "serviceAccount": ACCOUNT}],
                "resourceRules": [rule],
            }
        ],
    }
    head = {"apiVersion": "flowcontrol.apiserver.k8s.io/v1", "metadata": {"name": "full"}}
    api.add_for_test(
        head
        | {"kind": "PriorityLevelConfiguration", "spec": {"type": "Limited", "limited": limited}},
        head | {"kind": "FlowSchema", "spec": schema},
    )
    api.run("kubectl", "wait", "--for=condition=Dangling=False", "flowschema/full")


def test_a_throttled_allocation_is_paced_warns_nobody_and_leaves_the_lease_alone(api):
    add_node(api, "a")
    throttle(api)
    before = requests(api, "rejected", "full")
    renewals = requests(api, "dispatched", "gpu-dra-driver-lease")
    with seat_taken(api):
        started = time.monotonic()
        api.start("patient")
        eventually(lambda: requests(api, "rejected", "full") >= before + 3)
        assert time.monotonic() - started >= 2, "the server asks for a second between tries"
        eventually(lambda: requests(api, "dispatched", "gpu-dra-driver-lease") >= renewals + 4)
        assert "nodeName" not in api.get("pods", "patient")["spec"]
    api.run("kubectl", "delete", "flowschema/full")
    bound(api, "patient")
    assert api.event("patient", "Granted")
    assert "AllocationRefused" not in api.events("patient")


async def test_a_busy_server_is_told_from_a_disruption_budget(api):
    add_node(api, "a")
    api.create(make.pod("kept", labels={"app": "kept"}, nodeName="a"))
    ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    api.patch("pods", "kept/status", {"status": ready})
    api.create(make.disruption_budget("b", "kept"))
    async with connect("test", str(api.sandbox.folder / "tls/controller.kubeconfig")) as client:
        (pod,), _ = await client.list(resources.PODS, namespace=api.namespace)
        with pytest.raises(DisruptionBudgetError):
            await client.evict(pod)
        throttle(api)
        with seat_taken(api):
            eventually(
                lambda: (
                    'current_executing_requests{flow_schema="full",priority_level="full"} 1'
                    in api.call("GET", "/metrics")
                )
            )
            with pytest.raises(ThrottledError):
                await client.evict(pod)
            # A write that is sent again must be stopped if the lease has passed on meanwhile.
            leader = Client(client.transport, mock.Mock(side_effect=[None, NotLeaderError]))
            with pytest.raises(NotLeaderError):
                await leader.evict(pod)
