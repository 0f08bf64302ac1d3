"""Writes that are slow, refused or unanswered."""

import asyncio

import pytest

from gpu_core.client.errors import RefusedError, ThrottledError, UnavailableError
from tests.support import make

FINALIZER = "resource.kubernetes.io/delete-protection"


def half_written(stage, name, device_class):
    stage.claim(name, make.devices(device_class=device_class))
    stage.api.patch("resourceclaims", f"team/{name}", {"metadata": {"finalizers": [FINALIZER]}})


def test_a_new_leader_fences_our_half_written_claims_and_no_others(stage):
    stage.node("a")
    stage.api.put("deviceclasses", make.device_class("nic", "device.driver == 'dra.net'"))
    half_written(stage, "ours", make.DRIVER)
    half_written(stage, "theirs", "nic")
    stage.lead()
    assert [write.key for write in stage.api.writes] == ["team/ours"]


@pytest.mark.parametrize("error", [RefusedError(403, "by policy"), UnavailableError("no answer")])
def test_a_claim_that_cannot_be_fenced_is_logged_and_stops_nobody(stage, logs, error):
    async def refuse(write):
        if write.key == "team/locked":
            raise error

    stage.node("a")
    stage.api.before_write = refuse
    half_written(stage, "locked", make.DRIVER)
    stage.start("bystander", namespace="other")
    stage.lead(15)
    assert stage.node_of("bystander", "other") == "a"
    assert "team/locked" in {line.get("key") for line in logs if line["log_level"] == "warning"}
    assert sum(write.key == "team/locked" for write in stage.api.writes) < 15


@pytest.mark.parametrize("second", [RefusedError(403, "no"), ThrottledError("busy")])
def test_an_allocation_that_did_not_land_is_not_taken_for_one_that_did(stage, second):
    errors, ungated_with = [UnavailableError("503"), second], []

    async def fail(write):
        if write.has('"allocation": {') and errors:
            raise errors.pop(0)
        if write.has("schedulingGates"):
            ungated_with.append(stage.node_of("pod"))

    stage.node("a")
    stage.api.before_write = fail
    stage.start("pod")
    stage.lead(5)
    assert (errors, ungated_with, stage.node_of("pod")) == ([], ["a"], "a")


def test_room_goes_by_priority_even_while_a_pods_reason_is_being_written(stage):
    async def slowly(write):
        if write.key == "team/urgent":
            await asyncio.sleep(0.5)

    stage.node("a")
    stage.lead()
    stage.running("holder")
    stage.start("idle", make.mps(90))
    stage.run()
    stage.api.before_write = slowly
    stage.start("urgent", priority=1000)
    stage.run(0.2)
    stage.end("holder")
    stage.run(5)
    assert (stage.node_of("urgent"), stage.node_of("idle")) == ("a", None)


def test_a_new_leader_gives_room_by_priority_across_namespaces(stage):
    stage.node("a", "t4:16")
    for number in range(16):
        stage.start(f"idle-{number}", namespace=f"other-{number}")
    for number in range(16):
        stage.start(f"urgent-{number}", priority=1000)
    stage.lead(5)
    assert all(stage.node_of(f"urgent-{number}") for number in range(16))


def test_one_namespaces_slow_writes_do_not_hold_up_another(stage):
    async def slowly(write):
        if write.key.startswith("slow/"):
            await asyncio.sleep(10)

    stage.node("a")
    stage.lead()
    stage.api.before_write = slowly
    for number in range(100):
        stage.start(f"p{number}", namespace="slow", request={"count": 2})
    stage.run()
    stage.start("bystander")
    stage.run()
    assert not stage.is_gated("bystander")


def test_a_pod_that_goes_before_its_allocation_is_written_leaves_nothing_booked(stage):
    async def slowly(write):
        await asyncio.sleep(0.5)

    stage.node("a")
    stage.lead()
    stage.api.before_write = slowly
    stage.start("brief")
    stage.run(0.2)
    stage.end("brief")
    stage.start("next")
    stage.run(5)
    assert stage.node_of("next") == "a"


def test_a_refused_allocation_is_told_to_the_pod_and_keeps_no_gpu_from_others(stage):
    async def refuse(write):
        if write.key == "team/refused" and write.plural == "resourceclaims":
            raise RefusedError(403, "by policy")

    stage.node("a")
    stage.api.before_write = refuse
    stage.start("refused", priority=1000)
    stage.start("next")
    stage.lead(10)
    assert "by policy" in stage.events("refused")["AllocationRefused"]
    assert stage.node_of("next") == "a"
    assert sum(write.key == "team/refused" for write in stage.api.writes) < 20
