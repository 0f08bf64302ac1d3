"""The plugin dies at each step of a suspension in turn, or loses its checkpoint."""

import contextlib
import errno
import itertools
import types

import pytest

from dra_driver import checkpoint
from dra_driver.errors import TransientError
from dra_driver.gpu.cuda_checkpoint import CudaCheckpoint
from dra_driver.plugin.claim_collector import ClaimCollector
from gpu_core import names
from gpu_core.api.suspension import Cause, Step
from gpu_core.k8s.objects import Metadata
from gpu_sandbox.hardware.processes import CHECKPOINTED, LOCKED, RUNNING
from tests.dra_driver.suspending.conftest import soon
from tests.dra_driver.test_crash_points import Killed, Saboteur
from tests.support import make

pytestmark = pytest.mark.slow

STEPS = [(CudaCheckpoint, name) for name in ("lock", "checkpoint", "restore", "unlock")]


async def killed_after(rig, saboteur, steps, step, **order):
    """Gives an order, and leaves a new plugin ready to start. Returns whether the old one was killed."""
    saboteur.steps_left, saboteur.struck = steps, False
    with contextlib.suppress(Killed):
        rig.order("pod", step, **order)
        await soon(lambda: rig.running.done() or rig.activity("pod").state)
    try:
        await rig.stop()
    except* Killed:
        assert saboteur.struck
    saboteur.steps_left = None
    await rig.reopen()
    return saboteur.struck


@pytest.mark.parametrize("called_off", [False, True])
async def test_after_a_kill_at_each_step_the_order_is_followed(rig, node, monkeypatch, called_off):
    await rig.boot()
    pids = await rig.add("pod", make.seats(2, "Long"), mibs=(500, 600))
    before, whole = node.reality(), node.claim(name="borrower")
    saboteur = Saboteur(monkeypatch, "kill", STEPS)
    for steps in itertools.count():
        order = {"serial": steps + 1, "cause": Cause.PREEMPTED}
        struck = await killed_after(rig, saboteur, steps, Step.SUSPENDING, **order)
        if called_off:
            rig.order("pod", Step.RESUMING, **order)
        else:
            await rig.start()
            await rig.suspend("pod", **order)
            assert rig.states(pids) == {CHECKPOINTED}
            await node.prepare("borrower", whole)
            await node.preparer.unprepare("borrower")
            struck |= await killed_after(rig, saboteur, steps, Step.RESUMING, **order)
        await rig.start()
        with pytest.raises(TransientError, match="overbooked"):
            await node.prepare("borrower", whole)
        await rig.resume("pod", **order)
        assert (rig.states(pids), node.reality()) == ({RUNNING}, before)
        assert node.host.checkpoint.state.suspensions == {}
        if not struck:
            break
    assert steps >= 8


async def test_after_a_reboot_a_suspended_pod_starts_beside_its_borrower(rig, node):
    await rig.boot()
    await rig.add("pod")
    await rig.suspend("pod")
    claim, pod = node.host.checkpoint.state.claims["pod"], rig.pod("pod")
    await rig.stop()
    node.machine.reboot()
    await rig.reopen()
    await node.prepare("borrower", node.claim(name="borrower"))
    await node.preparer.prepare("pod", claim, pod)
    await rig.start()
    assert (rig.activity("pod").state, rig.activity("pod").woke) == ("Suspended", True)
    await node.preparer.unprepare("borrower")
    await rig.resume("pod")


async def test_a_full_disk_keeps_a_pod_from_being_suspended_but_not_from_resuming(rig, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    await rig.boot()
    pids = await rig.add("pod")
    await rig.suspend("pod")
    monkeypatch.setattr(checkpoint, "write_atomically", refuse)
    await rig.resume("pod")
    answer = await rig.answer("pod", Step.SUSPENDING, serial=2)
    assert (answer.state, rig.states(pids)) == ("Running", {RUNNING})
    assert "No space left" in answer.failure


async def lose_the_checkpoint(rig):
    """The claims are found again as the API server would tell them."""
    node, claims = rig.node, rig.node.host.checkpoint.state.claims
    await rig.stop()
    (node.folder / "plugin/checkpoint.json").write_text("damaged")
    await rig.reopen()

    async def get(_, key):
        metadata = Metadata(uid=key.removeprefix("team/"))
        return types.SimpleNamespace(metadata=metadata, results_of=lambda _: True)

    async def read(claim):
        return claims[claim.metadata.uid]

    reader, client = types.SimpleNamespace(read=read), types.SimpleNamespace(get=get)
    collector = ClaimCollector(reader, node.host, client, node.node_pods, node.preparer)
    await collector.rebuild(node.specs, rig.published)
    await rig.start()
    await collector.repair()


@pytest.mark.parametrize("loses_order", [False, True])
async def test_a_suspended_pod_outlasts_the_loss_of_the_checkpoint(rig, node, loses_order):
    await rig.boot()
    pids = await rig.add("pod", make.seats(2, "Long"))
    await rig.suspend("pod")
    await rig.add("borrower", mibs=(14000,))
    if loses_order:
        await rig.stop()
        await rig.reopen()
        rig.set_condition("pod", names.SUSPENDED_CONDITION, None)
    await lose_the_checkpoint(rig)
    await rig.some_checks(2)
    assert (rig.states(pids), rig.machine.gpus()[0]["time_slice"]) == ({CHECKPOINTED}, 0)
    if not loses_order:
        assert (rig.activity("pod").state, rig.activity("pod").woke) == ("Suspended", True)
        rig.order("pod", Step.RESUMING)
    await rig.remove("borrower")
    await soon(lambda: rig.states(pids) == {RUNNING})
    assert rig.machine.gpus()[0]["time_slice"] == 3


async def test_a_pod_that_was_locked_when_the_checkpoint_was_lost_runs_again(rig):
    await rig.boot()
    pids = await rig.add("pod")
    rig.machine.set(0, hanging_call="cuCheckpointProcessCheckpoint")
    rig.order("pod", Step.SUSPENDING)
    await soon(lambda: rig.states(pids) == {LOCKED})
    await lose_the_checkpoint(rig)
    await soon(lambda: rig.activity("pod").state == "Running")
    assert rig.states(pids) == {RUNNING}
