"""The writes that are saved or put off in a burst, and the promises that have to hold all the same."""

import asyncio

import pytest

from controller.admission.mirror import Mirror
from controller.admission.translation import own_claims, templates
from gpu_core.client.errors import RefusedError, UnavailableError
from gpu_core.client.informer import Store
from gpu_core.k8s.pod import Pod
from kubectl_gpu.views.waiting import Around, Waiting
from tests.support import make
from tests.support.stage import GATE

ASK = {f"{make.GROUP}/gpu": "1"}


def annotated(stage, name, gang_size=None, **fields):
    """Adds a pod as the webhook would leave it. Returns the name of its claim."""
    pod = make.pod(name, [templates.template_name(ASK)], schedulingGates=[GATE], **fields)
    pod = own_claims.named(pod, [ASK], f"{stage.api.version:012x}")
    if gang_size:
        pod = make.annotated(pod, gang_size=str(gang_size))
        pod["metadata"]["labels"][f"{make.GROUP}/gang"] = "g"
    return stage.add("pods", pod)["spec"]["resourceClaims"][0]["resourceClaimName"]


def arrive(stage, names, size, gap_seconds):
    for name in names:
        annotated(stage, name, size)
        stage.run(gap_seconds)


def test_a_gang_that_pours_in_has_one_pod_say_why_and_why_gives_that_for_all(stage):
    for node in range(13):
        stage.node(f"n{node}", "t4:8")
    stage.lead()
    names = [f"p{number}" for number in range(100)]
    arrive(stage, names[:-1], 100, 0.05)
    assert [name for name in names[:-1] if stage.reason(name)] == ["p0"]
    pods = [Pod.model_validate(pod) for pod in stage.api.objects["pods"].values()]
    waiting = Waiting(store := Store(), Around({}, {}, {}, lambda _: False))
    for pod in pods:
        store.put(pod)
    assert {waiting.answer(pod).reason for pod in pods} == {"GangIncomplete"}
    arrive(stage, names[-1:], 100, 6)
    assert all(list(stage.events(name)) == ["Granted"] for name in names[1:])
    assert not any(map(stage.is_gated, names))
    assert len(stage.api.writes) < 5.2 * len(names)


@pytest.mark.parametrize(("count", "gap_seconds"), [(2, 0), (60, 0), (60, 0.05)])
def test_all_pods_say_why_within_two_seconds_of_when_their_gang_stops_short(
    stage, count, gap_seconds
):
    stage.node("a")
    stage.lead()
    names = [f"p{number}" for number in range(count)]
    arrive(stage, names, 100, gap_seconds)
    stage.run(1.5)
    assert set(map(stage.reason, names)) == {"GangIncomplete"}
    assert f"has {count} that" in stage.condition("p0")["message"]


def test_each_pod_of_a_gang_that_trickles_in_says_why_within_two_seconds(stage):
    stage.node("a")
    stage.lead()
    for number in range(30):
        arrive(stage, [f"p{number}"], 100, 0.25)
        assert number < 7 or stage.reason(f"p{number - 7}") == "GangIncomplete"


def test_a_gang_whose_claims_we_have_reserved_is_undone_if_one_write_fails(stage):
    async def refuse(write):
        if write.key == f"team/{claims[-1]}" and write.has('"allocation": {'):
            await asyncio.sleep(0.1)
            raise RefusedError(403, "by policy")

    stage.node("a", "t4:3")
    stage.lead()
    claims = [annotated(stage, f"p{number}", 3) for number in range(3)]
    stage.api.before_write = refuse
    stage.run(0.2)
    assert any(write.has('"reservedFor": [') for write in stage.api.writes)
    assert [stage.get("resourceclaims", name).get("status", {}) for name in claims] == [{}] * 3


SPREAD = [
    {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule"}
]


@pytest.mark.parametrize(
    ("fields", "is_reserved", "nominated"),
    [
        ({}, True, "a"),
        ({"topologySpreadConstraints": SPREAD}, True, None),
        ({"preemptionPolicy": "Never"}, True, None),
        ({"schedulerName": "other"}, False, None),
    ],
)
def test_we_take_kube_schedulers_first_steps_only_where_nothing_hangs_on_them(
    stage, fields, is_reserved, nominated
):
    stage.node("a")
    stage.lead()
    claim = annotated(stage, "p", **fields)
    stage.run()
    assert ("reservedFor" in stage.get("resourceclaims", claim)["status"]) == is_reserved
    assert stage.get("pods", "p").get("status", {}).get("nominatedNodeName") == nominated
    stage.run(31)
    assert (stage.reason("p"), stage.node_of(claim)) == ("NoScheduler", None)


def test_a_refused_claim_is_tried_ever_more_slowly_and_a_new_leader_has_no_waiting_claim_to_fence(
    stage,
):
    async def refuse(write):
        if write.method == "POST" and write.plural == "resourceclaims":
            raise RefusedError(403, "exceeded quota")

    stage.node("a")
    stage.lead()
    stage.running("holder")
    stage.api.before_write = refuse
    annotated(stage, "p")
    stage.run(300)
    assert "exceeded quota" in stage.condition("p")["message"]
    assert sum(w.method == "POST" and w.plural == "resourceclaims" for w in stage.api.writes) < 12
    stage.api.before_write = None
    stage.run(61)
    assert stage.reason("p") == "NoRoom"
    stage.api.writes.clear()
    stage.lead()
    assert [write for write in stage.api.writes if write.plural == "resourceclaims"] == []


def test_an_event_waits_five_seconds_at_most_for_other_work_and_a_warning_not_at_all(stage):
    async def slowly(write):
        if write.key.startswith("slow/"):
            await asyncio.sleep(25)

    stage.node("a", "t4:3")
    stage.lead()
    stage.api.before_write = slowly
    stage.start("busy", namespace="slow")
    annotated(stage, "p")
    stage.run(4)
    assert (stage.is_gated("p"), stage.events("p")) == (False, {})
    stage.run(2)
    assert "Granted" in stage.events("p")
    annotated(stage, "q")
    stage.run(0.5)
    stage.start("huge", request={"count": 8})
    stage.run(1)
    assert (list(stage.events("q")), list(stage.events("huge"))) == (["Granted"], ["TooLarge"])


def test_the_webhook_asks_the_api_server_for_as_long_as_its_watch_is_broken(stage):
    def seen():
        found = stage.loop.run_until_complete(mirror.limit_ranges("team"))
        return [item.metadata.name for item in found]

    stage.lead()
    mirror = Mirror(stage.client())
    watching = stage.loop.create_task(mirror.run())
    stage.run()
    stage.api.break_watches(UnavailableError("the connection broke"))
    stage.run(0.001)
    name = stage.add("limitranges", make.limit_range(max={"cpu": "1"}))["metadata"]["name"]
    assert seen() == [name]
    stage.run()
    stage.api.objects["limitranges"].clear()  # with no event, so only the copy still has it
    assert seen() == [name]
    watching.cancel()
    stage.run()


@pytest.mark.parametrize(("shared", "warns"), [(False, False), (True, True)])
def test_a_pods_own_claim_is_not_taken_for_a_shared_one_on_an_old_kubelet(stage, shared, warns):
    stage.node("a", "t4:2")
    stage.api.patch("nodes", "a", {"status": {"nodeInfo": {"kubeletVersion": "v1.34.3"}}})
    stage.lead()
    stage.claim("second")
    pod = make.pod("p", [templates.template_name(ASK), "t"], schedulingGates=[GATE])
    pod = own_claims.named(pod, [ASK], "0" * 12)
    made = {"name": "t", "resourceClaimName": "second"}
    if shared:
        pod["spec"]["resourceClaims"][1] = made
    stage.add("pods", pod | {"status": {"resourceClaimStatuses": [made]}})
    stage.run()
    assert ("Granted" in stage.events("p"), "OldKubelet" in stage.events("p")) == (True, warns)
