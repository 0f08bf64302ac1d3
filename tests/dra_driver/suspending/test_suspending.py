"""A pod gives up its GPU, others use that, and the pod gets it back."""

import json
from datetime import UTC, datetime

import pytest

from dra_driver.errors import TransientError
from dra_driver.plugin.suspending import orders
from gpu_core import names
from gpu_core.api.inventory import PodActivity
from gpu_core.api.suspension import Cause, Step
from gpu_sandbox.hardware.processes import CHECKPOINTED, RUNNING
from tests.dra_driver.suspending.conftest import soon
from tests.support import make


def stored_version(node):
    return json.loads((node.folder / "plugin/checkpoint.json").read_text())["version"]


def settings(node):
    """The compute mode, the time slice and the count of MPS daemons."""
    found = node.reality()
    return (*found["gpus"][0][:2], found["daemons"])


def test_work_that_is_under_way_costs_no_write():
    under_way = {"uid": PodActivity(pod_uid="uid", serial=1)}
    asleep = PodActivity(pod_uid="uid", serial=1, state="Suspended", woke=True)
    assert orders.to_publish(under_way, {}, ()) == ()
    assert orders.to_publish({"uid": asleep}, {}, ()) == (asleep,)
    assert orders.to_publish(under_way, {}, [asleep]) == (asleep,)


async def test_a_pod_lends_its_gpu_and_is_restored_only_once_that_is_free(rig, node):
    await rig.boot("h100", mps=True)
    pids = await rig.add("notebook", make.seats(2, "Long"), mibs=(30000, 20000))
    before, borrower = node.reality(), node.claim(make.mps(50, "40Gi"), name="borrower")
    with pytest.raises(TransientError, match="overbooked"):
        await node.prepare("borrower", borrower)

    await rig.suspend("notebook")
    assert rig.states(pids) == {CHECKPOINTED}
    assert (await node.processes(0), stored_version(node)) == ([], 5)
    with pytest.raises(TransientError, match="kept out of MIG mode"):
        await node.prepare("mig", node.claim(make.mig("1g.10gb")))
    await rig.add("borrower", make.mps(50, "40Gi"), mibs=(40000,))
    await node.preparer.repair("notebook")
    await node.preparer.tidy()
    assert settings(node) == (3, 0, 1)
    assert not rig.activity("notebook").woke

    rig.order("notebook", Step.RESUMING)
    await rig.some_checks()
    assert (rig.activity("notebook").state, settings(node)) == (None, (3, 0, 1))
    leftover = rig.machine.add_process(0, 40000, None)
    await rig.remove("borrower")
    with pytest.raises(TransientError, match="overbooked"):
        await node.prepare("borrower", borrower)
    await rig.some_checks()
    assert rig.states(pids) == {CHECKPOINTED}

    rig.machine.end_process(leftover)
    await rig.resume("notebook")
    assert rig.states(pids) == {RUNNING}
    assert (node.reality(), stored_version(node), rig.published.activity) == (before, 2, ())


async def test_a_suspended_pod_is_neither_idle_nor_busy_and_its_idle_time_begins_anew(rig):
    await rig.boot()
    await rig.add("pod")
    uid, clocks = rig.uid("pod"), rig.meter.idle_clocks
    since = clocks.since(uid)
    await rig.suspend("pod")
    assert clocks.since(uid) is None
    await rig.measure()
    (usage,) = rig.meter.usage.gpus[0].pods
    assert (usage.suspended, usage.compute_percent, usage.history.idle_seconds) == (True, None, 0)
    counted = rig.meter.history.idle.totals()
    for _ in range(2):
        await rig.measure()
    assert rig.meter.history.idle.totals() == counted
    await rig.resume("pod")
    assert await soon(lambda: clocks.since(uid)) > since


async def test_a_process_that_starts_in_a_suspended_pod_is_suspended_and_wakes_it(rig):
    await rig.boot()
    await rig.add("pod", mibs=())
    await rig.suspend("pod")
    assert not rig.activity("pod").woke
    pid = rig.machine.add_process(0, 700, rig.uid("pod"))
    await soon(lambda: rig.states([pid]) == {CHECKPOINTED})
    assert (rig.activity("pod").state, rig.activity("pod").woke) == ("Suspended", True)
    await rig.resume("pod")
    assert rig.states([pid]) == {RUNNING}

    await rig.suspend("pod", serial=2, cause=Cause.PREEMPTED)
    assert (rig.activity("pod").serial, rig.activity("pod").woke) == (2, None)
    rig.machine.add_process(0, 700, rig.uid("pod"), managed=True)
    await soon(lambda: rig.activity("pod").state == "Failed")


async def test_a_little_cpu_time_wakes_a_pod_even_while_the_plugin_is_away(rig):
    await rig.boot()
    (pid,) = await rig.add("pod")
    await rig.suspend("pod")
    await rig.restart()
    await rig.some_checks()
    assert (rig.activity("pod").state, rig.activity("pod").woke) == ("Suspended", None)
    await rig.stop()
    rig.use_cpu(pid, 0.1)
    await rig.restart()
    await soon(lambda: rig.activity("pod").woke)
    await rig.restart()
    assert rig.activity("pod").woke


@pytest.mark.parametrize(("cause", "woke"), [(Cause.IDLE, True), (Cause.PREEMPTED, None)])
async def test_a_pod_that_was_taken_for_idle_and_has_just_become_busy_has_woken(rig, cause, woke):
    await rig.boot()
    (pid,) = await rig.add("pod")
    rig.machine.set_busy(pid, 1)
    assert (await rig.answer("pod", Step.SUSPENDING, cause=cause)).woke is woke


async def test_a_pod_that_is_deleted_while_suspended_is_not_restored_and_leaves_nothing(rig, node):
    await rig.boot()
    idle = node.reality()
    pids = await rig.add("pod", make.seats(2, "Short"))
    await rig.suspend("pod")
    rig.change("pod", deletion_timestamp=datetime.now(UTC))
    rig.set_condition("pod", names.SUSPENDED_CONDITION, None)
    await rig.some_checks()
    assert rig.states(pids) == {CHECKPOINTED}
    await rig.remove("pod")
    await soon(lambda: not rig.published.activity)
    assert (node.reality(), node.host.checkpoint.state.suspensions) == (idle, {})


@pytest.mark.slow
async def test_a_pod_whose_order_vanishes_runs_again(rig):
    await rig.boot()
    pids = await rig.add("pod")
    await rig.suspend("pod")
    rig.set_condition("pod", names.SUSPENDED_CONDITION, "unreadable")
    await soon(lambda: not rig.published.activity)
    assert rig.states(pids) == {RUNNING}


async def test_a_pod_that_was_never_suspended_is_resumed_at_once(rig):
    await rig.boot()
    await rig.add("pod")
    await rig.resume("pod")


@pytest.mark.slow
async def test_a_gpu_that_was_found_in_mig_mode_stays_out_of_it_for_a_suspended_pod(rig, node):
    await rig.boot("h100+mig")
    await rig.add("pod")
    await rig.suspend("pod")
    await rig.add("borrower", mibs=())
    await rig.remove("borrower")
    await node.preparer.tidy()
    await rig.resume("pod")
    await rig.remove("pod")
    assert rig.machine.gpus()[0]["mig"]
