"""What takes minutes or days in a cluster."""

from datetime import timedelta

import pytest

from gpu_core.client.errors import DisruptionBudgetError
from tests.support import make
from tests.support.memory_api import START

OWNED = {"metadata": {"ownerReferences": [make.owner()]}}
ONLY_COLLECTED = {"metadata": {"ownerReferences": [make.owner(controller=False)]}}


def test_a_pod_whose_scheduler_is_absent_keeps_its_gpu_for_half_a_minute(stage):
    stage.node("a")
    stage.start("lost", schedulerName="hami-scheduler")
    stage.lead(29)
    assert stage.node_of("lost") == "a"
    stage.run(3)
    assert (stage.node_of("lost"), stage.reason("lost")) == (None, "NoScheduler")
    assert "hami-scheduler" in stage.condition("lost")["message"]
    stage.lead(600)
    assert stage.node_of("lost") is None


def test_a_node_that_the_scheduler_refused_is_avoided_for_a_minute(stage):
    stage.node("a")
    stage.start("pod")
    stage.lead()
    stage.api.patch("resourceclaims", "team/pod", {"status": None})
    stage.run(58)
    assert (stage.node_of("pod"), stage.reason("pod")) == (None, "SchedulerRefused")
    stage.run(4)
    assert stage.node_of("pod") == "a"


def test_a_toleration_that_runs_out_while_the_pod_waits_admits_it_no_longer(stage):
    stage.node("a")
    stage.lead()
    stage.running("holder")
    rule = make.taint_rule(taint={"timeAdded": START.isoformat()}, pool="a")
    stage.api.put("devicetaintrules", rule)
    stage.start("patient", request=make.tolerating(tolerationSeconds=60))
    stage.run()
    assert stage.reason("patient") == "NoRoom"
    stage.run(60)
    stage.end("holder")
    stage.run()
    assert (stage.node_of("patient"), stage.reason("patient")) == (None, "DeviceTaint")


@pytest.mark.parametrize(("owners", "owned"), [({}, False), (ONLY_COLLECTED, False), (OWNED, True)])
def test_a_pod_that_is_bound_away_from_its_gpus_is_replaced_if_it_has_an_owner(
    stage, owners, owned
):
    stage.node("a")
    stage.start("pod")
    stage.lead()
    stage.api.patch("pods", "team/pod", {"spec": {"nodeName": "b"}} | owners)
    stage.run()
    assert "its GPUs are on a" in stage.events("pod")["Evicted" if owned else "CannotStart"]
    assert ("team/pod" in stage.api.objects["pods"]) != owned


def test_a_pod_that_fails_to_prepare_is_evicted_in_time_and_as_its_budget_allows(stage):
    async def keep(write):
        if write.subresource == "eviction":
            raise DisruptionBudgetError(429, "the budget")

    stage.node("a")
    stage.lead()
    stage.running("pod")
    stage.api.patch("pods", "team/pod", OWNED)
    since = START + timedelta(seconds=stage.loop.time())
    uid = stage.get("resourceclaims", "pod")["metadata"]["uid"]
    failure = {"claimUid": uid, "message": "no daemon", "since": since.isoformat()}
    stage.api.patch("gpunodes", "a", {"status": {"prepareFailures": [failure]}})
    stage.api.before_write = keep
    stage.run(179)
    assert (stage.reason("pod"), "EvictionBlocked" in stage.events("pod")) == (
        "PrepareFailed",
        False,
    )
    stage.run(2)
    assert "disruption budget" in stage.events("pod")["EvictionBlocked"]
    stage.api.before_write = None
    stage.run(11)
    assert "team/pod" not in stage.api.objects["pods"]


def owners(stage):
    references = stage.api.objects["gpunodes"]["a"]["metadata"].get("ownerReferences", ())
    return [owner["uid"] for owner in references]


@pytest.fixture
def cordoned(stage):
    found = stage.node("a")
    owner = {"kind": "Node", "name": "a", "uid": stage.api.objects["nodes"]["a"]["metadata"]["uid"]}
    change = {
        "metadata": {"ownerReferences": [owner]},
        "spec": {"cordonedGpus": [found.gpus[0].uuid]},
    }
    stage.api.patch("gpunodes", "a", change)
    stage.lead()
    return stage


def test_a_gpu_node_belongs_to_its_node_only_while_it_has_no_settings(cordoned):
    assert owners(cordoned) == []
    cordoned.api.patch("gpunodes", "a", {"spec": None})
    cordoned.run()
    assert owners(cordoned) == [cordoned.api.objects["nodes"]["a"]["metadata"]["uid"]]


def test_settings_outlive_their_node_by_a_day(cordoned):
    cordoned.api.delete("nodes", "a")
    cordoned.run(23 * 3600)
    kept = cordoned.api.objects["gpunodes"]["a"]
    assert (len(kept["spec"]["cordonedGpus"]), kept["status"].get("gpus")) == (1, None)
    cordoned.run(2 * 3600)
    assert "a" not in cordoned.api.objects["gpunodes"]
