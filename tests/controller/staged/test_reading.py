"""What the API server has stored neither ends the controller nor costs a booking."""

import asyncio
import copy

import pytest

from gpu_core.client.errors import RefusedError
from tests.support import make

ODD_JSON = {
    "deep lists": "[" * 1200 + "]" * 1200,
    "deep maps": '{"a":' * 250 + "{}" + "}" * 250,
    "a long integer": "9" * 5000,
    "a huge float": "1e999",
    "half a surrogate pair": '"\\ud800"',
}


@pytest.mark.parametrize("amount", ["1e102", "1e-102", "9" * 400, "1e2147483647"])
def test_any_quantity_in_a_pod_is_read(stage, amount):
    stage.node("a")
    stage.lead()
    stage.pod("big", nodeName="a", limits={}, overhead={"ephemeral-storage": amount})
    stage.start("bystander")
    stage.run()
    assert stage.node_of("bystander") == "a"


def test_a_huge_request_takes_the_whole_node_and_is_not_read_as_nothing(stage):
    stage.node("a")
    stage.pod("big", nodeName="a", cpu="1e102")
    stage.start("next", cpu="1")
    stage.lead()
    assert stage.reason("next") == "NodeResources"


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("odd", ODD_JSON.values(), ids=ODD_JSON)
def test_odd_json_in_an_allocated_claim_leaves_its_gpu_booked(stage, odd, listed):
    stage.node("a")
    stage.lead()
    stage.running("holder")
    foreign = {"opaque": {"driver": "other.example.com", "parameters": {"a": f"RAW:{odd}"}}}
    change = {
        "metadata": {"managedFields": [{"fieldsV1": f"RAW:{odd}"}]},
        "spec": {"devices": {"config": [foreign]}},
    }
    stage.api.patch("resourceclaims", "team/holder", change)
    if listed:
        stage.lead()
    stage.start("next")
    stage.run()
    assert stage.reason("next") == "NoRoom"


def test_a_limit_that_lies_too_deep_is_refused_and_not_dropped(stage):
    stage.node("a")
    stage.start("deep", make.mps(memory=f"RAW:{ODD_JSON['deep lists']}"))
    stage.lead()
    assert (stage.reason("deep"), stage.node_of("deep")) == ("InvalidParameters", None)


@pytest.mark.parametrize("relisted", [False, True])
def test_a_claim_that_cannot_be_read_keeps_its_booking_and_is_reported(stage, logs, relisted):
    stage.node("a")
    stage.lead()
    stage.running("holder")
    if relisted:
        stage.api.break_watches(RefusedError(410, "too old"))
    stage.api.patch("resourceclaims", "team/holder", {"spec": {"devices": "of a new kind"}})
    stage.start("next")
    stage.run()
    assert stage.reason("next") == "NoRoom"
    errors = {(line["event"], line["key"]) for line in logs if line["log_level"] == "error"}
    assert errors == {("object is unreadable", "team/holder")}
    stage.end("holder")
    stage.run()
    assert stage.node_of("next") == "a"
    logs.clear()


def test_a_handler_that_fails_is_logged_and_the_others_still_run(stage, logs):
    stage.node("a")
    stage.lead()
    stage.leader.cache.watches.pods._handlers.insert(0, lambda old, new: 1 / 0)
    stage.start("pod")
    stage.run()
    assert stage.node_of("pod") == "a"
    assert "handler failed" in {line["event"] for line in logs}
    logs.clear()


def test_after_etcd_is_restored_the_older_state_is_believed(stage):
    stage.node("a")
    stage.lead()
    stage.running("holder")
    backup = copy.deepcopy(stage.api.objects), stage.api.version
    for number in range(50):
        stage.api.patch("pods", "team/holder", {"metadata": {"labels": {"n": str(number)}}})
    stage.api.delete("pods", "team/holder")
    stage.api.patch("resourceclaims", "team/holder", {"status": None})
    stage.run()
    stage.api.restore(*backup)
    stage.run(10)
    stage.start("next")
    stage.run()
    assert stage.reason("next") == "NoRoom"


def test_a_slow_list_does_not_undo_an_allocation_that_was_written_meanwhile(stage):
    stage.node("a")
    for name in ("first", "second"):
        stage.claim(name)
    stage.lead()
    answer, watch = stage.api.request, stage.api.lines

    async def late_list(method, path, **options):
        body = await answer(method, path, **options)
        if method == "GET" and path.endswith("resourceclaims"):
            await asyncio.sleep(3)
        return body

    async def late_watch(path, *arguments):
        await asyncio.sleep(10 if path.endswith("resourceclaims") else 0)
        async for line in watch(path, *arguments):
            yield line

    stage.api.request, stage.api.lines = late_list, late_watch
    stage.api.break_watches(RefusedError(410, "too old"))
    stage.run()
    stage.pod("first", ["first"])
    stage.run(4)
    stage.pod("second", ["second"])
    stage.run()
    assert (stage.node_of("first"), stage.reason("second")) == ("a", "NoRoom")
