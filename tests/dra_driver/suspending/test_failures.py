"""Whatever goes wrong, the pod runs on or is reported as Failed."""

import pytest

from dra_driver.plugin.suspending import candidates, suspender
from gpu_core.api.inventory import GpuNodeSpec
from gpu_core.api.suspension import Step
from gpu_sandbox.hardware.processes import CHECKPOINTED, LOCKED, RUNNING
from tests.dra_driver.suspending.conftest import soon
from tests.support import make


async def refusal(rig, name, pids, **order):
    answer = await rig.answer(name, Step.SUSPENDING, **order)
    assert (answer.state, rig.states(pids)) == ("Running", {RUNNING})
    assert answer.suspend_problem == answer.failure
    return answer.failure


async def test_a_pod_with_too_little_ram_is_told_so_and_is_not_touched(rig, node):
    await rig.boot()
    pids = await rig.add("pod", ram_limit_mib=2048)
    problem = await soon(lambda: rig.activity("pod").suspend_problem)
    assert "under its memory limit of 2Gi; raise that limit" in problem
    assert await refusal(rig, "pod", pids) == problem
    assert rig.meter.idle_clocks.since(rig.uid("pod"))
    rig.order("pod", Step.RESUMED)
    await rig.restart()
    assert (rig.activity("pod").serial, rig.activity("pod").suspend_problem) == (None, problem)


@pytest.mark.slow
async def test_a_limit_that_holds_only_what_is_used_now_gets_one_warning(rig, node, monkeypatch):
    monkeypatch.setattr(candidates, "_CALM_SECONDS", 0.5)
    await rig.boot()
    await rig.add("pod", ram_limit_mib=4096)
    await rig.some_checks()
    assert (node.events.reasons(), rig.published.activity) == ([("pod", "LowMemoryLimit")], ())
    for mib, has_problem in ((5000, True), (1000, False)):
        with rig.machine.changing_gpu(0) as gpu:
            gpu["processes"][0]["mib"] = mib
        await soon(lambda: bool(rig.published.activity) is has_problem)  # noqa: B023


@pytest.mark.slow
async def test_two_copies_at_once_do_not_count_on_the_same_ram(rig):
    await rig.boot("t4:2")
    rig.machine.set_node(ram_mib=4096 + 12000)
    for gpu, name in enumerate("ab"):
        await rig.add(name, mibs=(8000,), gpu=gpu)
    for name in "ab":
        rig.order(name, Step.SUSPENDING)
    await soon(lambda: all(rig.activity(name).state for name in "ab"))
    answers = sorted(map(rig.activity, "ab"), key=lambda answer: answer.state)
    assert [answer.state for answer in answers] == ["Running", "Suspended"]
    assert "its node has too little free RAM" in answers[0].failure


async def test_only_a_lone_pod_outside_mig_on_a_proved_gpu_is_touched(rig, node):
    await rig.boot("h100:3")
    pids = await rig.add("mig", make.mig("1g.10gb"))
    assert "under MIG" in await refusal(rig, "mig", pids)
    pids = await rig.add("shared", gpu=1)
    node.add_pod("other", "shared")
    assert "shares its claim" in await refusal(rig, "shared", pids)
    node.host.checkpoint.note_faults(suspend_proofs={})
    pids = await rig.add("unproved", gpu=2)
    assert "has not proved" in await refusal(rig, "unproved", pids)


async def test_a_copy_that_fails_is_rolled_back(rig):
    await rig.boot()
    pids = await rig.add("pod", mibs=(500, 600))
    rig.machine.fail_call(0, "cuCheckpointProcessCheckpoint", once=True)
    assert "cuCheckpointProcessCheckpoint" in await refusal(rig, "pod", pids)
    await rig.restart()
    await rig.some_checks()
    assert (rig.activity("pod").state, rig.states(pids)) == ("Running", {RUNNING})


async def test_managed_memory_ruins_the_process_and_that_is_reported(rig):
    await rig.boot()
    await rig.add("pod", managed=True)
    answer = await rig.answer("pod", Step.SUSPENDING)
    assert answer.state == "Failed"
    assert "NOT_SUPPORTED" in answer.failure


@pytest.mark.slow
async def test_a_process_that_starts_during_the_copy_is_suspended_too(rig):
    await rig.boot()
    pids = await rig.add("pod", mibs=(500, 600))
    rig.machine.set(0, hanging_call="cuCheckpointProcessCheckpoint")
    rig.order("pod", Step.SUSPENDING)
    await soon(lambda: rig.states(pids) == {LOCKED})
    pids.append(rig.machine.add_process(0, 700, rig.uid("pod")))
    rig.machine.set(0, hanging_call=False)
    await soon(lambda: rig.activity("pod").state == "Suspended")
    assert rig.states(pids) == {CHECKPOINTED}


@pytest.mark.slow
async def test_a_pid_that_another_process_has_taken_is_left_alone(rig):
    await rig.boot()
    (pid,) = await rig.add("pod")
    await rig.suspend("pod")
    rig.machine.end_process(pid)
    assert rig.machine.add_process(0, 100, None, state=LOCKED) == pid
    await rig.resume("pod")
    assert rig.states([pid]) == {LOCKED}


async def test_memory_that_never_comes_free_fails_the_pod_without_a_restore(rig):
    await rig.boot()
    pids = await rig.add("pod", mibs=(10000,))
    await rig.suspend("pod")
    rig.machine.add_process(0, 4900, None)
    answer = await rig.answer("pod", Step.RESUMING, seconds=0.5)
    assert (answer.state, rig.states(pids)) == ("Failed", {CHECKPOINTED})
    assert "free that its memory needs" in answer.failure


@pytest.mark.slow
async def test_a_pod_that_filled_its_gpu_needs_no_margin_that_it_never_had(rig, node):
    await rig.boot()
    await rig.add("pod", mibs=(node.inventory.gpus[0].bookable_mib - 10,))
    await rig.suspend("pod")
    await rig.resume("pod")


@pytest.mark.slow
async def test_a_call_that_hangs_holds_up_no_other_pod(rig):
    await rig.boot("t4:2")
    pids = await rig.add("hung")
    rig.machine.set(0, hanging_call="cuCheckpointProcessCheckpoint")
    rig.order("hung", Step.SUSPENDING, seconds=600)
    await soon(lambda: rig.states(pids) == {LOCKED})
    await rig.add("other", gpu=1)
    await rig.suspend("other")
    await rig.resume("other")
    assert rig.activity("hung").state is None
    await rig.remove("hung")


@pytest.mark.slow
@pytest.mark.parametrize("call", ["Lock", "Checkpoint"])
async def test_a_pod_runs_on_after_a_call_has_hung_until_its_deadline(rig, call):
    await rig.boot()
    pids = await rig.add("pod")
    rig.machine.set(0, hanging_call=f"cuCheckpointProcess{call}")
    await refusal(rig, "pod", pids, seconds=2)


@pytest.mark.slow
@pytest.mark.parametrize("call", ["GetState", "Restore", "Unlock"])
async def test_a_call_that_hangs_on_the_way_back_fails_the_pod(rig, monkeypatch, call):
    monkeypatch.setattr(suspender, "_LEAST_SECONDS_BACK", 1)
    await rig.boot()
    await rig.add("pod")
    await rig.suspend("pod")
    rig.machine.set(0, hanging_call=f"cuCheckpointProcess{call}")
    assert (await rig.answer("pod", Step.RESUMING, seconds=1.5)).state == "Failed"


@pytest.mark.slow
async def test_a_restore_that_fails_is_not_tried_again(rig):
    await rig.boot()
    await rig.add("pod")
    await rig.suspend("pod")
    for fault in ("restore-runs-out", "failed-restore-hidden"):
        rig.machine.set_fault(fault)
    assert "OUT_OF_MEMORY" in (await rig.answer("pod", Step.RESUMING)).failure
    await rig.restart()
    assert rig.activity("pod").state == "Failed"


@pytest.mark.slow
async def test_maintenance_waits_for_a_suspended_pod_and_does_not_restore_it(rig, node):
    await rig.boot()
    pids = await rig.add("pod")
    await rig.suspend("pod")
    own = node.inventory.gpus[0].uuid
    for cordoned, lets_go in ((["GPU-another"], True), ([own], False), ([], False)):
        node.monitor.follow_maintenance(GpuNodeSpec(maintenance=True, cordoned_gpus=cordoned))
        await node.monitor.scan()
        assert node.monitor.inventory.in_maintenance == lets_go
    rig.order("pod", Step.RESUMING)
    await rig.some_checks()
    assert rig.states(pids) == {CHECKPOINTED}
    node.host.nvml.set_maintenance(False)
    await rig.resume("pod")
