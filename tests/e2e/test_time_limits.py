"""A time limit ends a pod after its warning, and a short pod runs in held room, on the real kubelet."""

from datetime import datetime

import pytest

from gpu_core import names
from tests.controller.test_time_limits import gpu_pod, limited
from tests.support import grace_periods, make
from tests.support.cluster import eventually

pytestmark = pytest.mark.slow


def moment(text):
    return datetime.fromisoformat(text).timestamp()


def ended(cluster, name):
    """Returns the pod's status, and how its container has ended."""
    eventually(lambda: cluster.get("pods", name)["status"]["phase"] == "Failed", 90)
    status = cluster.get("pods", name)["status"]
    return status, status["containerStatuses"][0]["state"]["terminated"]


def deaf(name, limit=None, **fields):
    container = make.container(command=["sh", "-c", grace_periods.DEAF])
    return gpu_pod(name, limit, containers=[container], **fields)


def test_a_pod_is_warned_and_ended_and_only_then_is_its_gpu_given_away(cluster):
    cluster.use_gpus("a100-40gb:1")
    cluster.create(deaf("short", "6s", terminationGracePeriodSeconds=2))
    cluster.running("short")
    cluster.create(gpu_pod("next"))
    status, container = ended(cluster, "short")
    cluster.running("next")

    def when(name, reason):
        found = cluster.list("events", None, f"fieldSelector=involvedObject.name={name}")
        (event,) = (event for event in found if event["reason"] == reason)
        return moment(event["firstTimestamp"])

    limit_at, stopped_at = moment(status["startTime"]) + 6, moment(container["finishedAt"])
    assert when("short", "TimeLimitNear") < limit_at <= stopped_at <= when("next", "Granted")
    assert (status["reason"], container["exitCode"]) == ("DeadlineExceeded", 137)
    why = cluster.why("short")
    assert why["headline"] == "has ended at its time limit of 6s"
    assert why["details"][0] == f"that is its annotation {names.MAX_RUNTIME}"


def test_a_short_pod_runs_in_room_that_is_held_for_a_large_one(cluster):
    cluster.use_gpus("t4:2")
    cluster.create(gpu_pod("first", "1h"))
    cluster.running("first")
    cluster.create(limited(make.asking(make.pod("large"), "2"), "1h"))
    told = eventually(lambda: cluster.why("large").get("startsBy"))
    cluster.create(gpu_pod("long", "2h"))
    cluster.waiting("long", "Held")
    cluster.create(gpu_pod("short", "30m"))
    cluster.running("short")
    assert cluster.why("large")["startsBy"] == told
    cluster.remove("short", "first")
    assert moment(cluster.running("large")["status"]["startTime"]) <= moment(told)
    assert cluster.get("pods", "long")["spec"]["schedulingGates"]


def test_no_grace_period_hook_or_finalizer_keeps_a_gpu_past_the_budgets_limit(cluster):
    cluster.use_gpus("t4:3")
    cluster.add_for_test(make.budget("team", [cluster.namespace], maxRuntime="8s"))
    eventually(lambda: cluster.get("gpustandings", "gpu"))
    slow, hook, deleted = (
        deaf(name, terminationGracePeriodSeconds=grace_periods.DAY)
        for name in ("slow", "hook", "deleted")
    )
    hook["spec"]["containers"][0]["lifecycle"] = {
        "preStop": {"exec": {"command": ["sleep", "9999"]}}
    }
    deleted["metadata"]["finalizers"] = ["example.com/keep"]
    cluster.create(slow, hook, deleted)
    try:
        cluster.running("deleted")
        cluster.delete("pods", "deleted")
        cluster.create(make.asking(make.pod("next"), "3"))
        for name in ("slow", "hook", "deleted"):
            status, container = ended(cluster, name)
            assert 38 <= moment(container["finishedAt"]) - moment(status["startTime"]) <= 55
        assert "GpuBudget team allows at most 8s" in cluster.why("slow")["details"][0]
        cluster.event("next", "Granted")
    finally:
        cluster.patch("pods", "deleted", {"metadata": {"finalizers": None}})
