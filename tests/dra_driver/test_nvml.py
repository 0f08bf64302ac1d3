"""A driver that is slow, hangs, or has to be let go of."""

import asyncio
import subprocess
import time

import pytest

from dra_driver.errors import TransientError
from dra_driver.gpu import nvml
from dra_driver.gpu.health import XidFault
from gpu_core.api.inventory import GpuNodeSpec
from gpu_sandbox.hardware import state as store
from tests.controller.placement.world import World
from tests.support import make


def workers(node):
    return store.nvml_clients(node.machine.folder)


def started_workers(node):
    return len(list(node.machine.folder.glob("clients/nvml-*")))


async def problems(node):
    await node.monitor.scan()
    return [gpu.problem for gpu in node.monitor.inventory.gpus]


async def raise_xid(node, *xid):
    await node.monitor.scan()
    watching = asyncio.create_task(node.monitor.watch_xids())
    node.machine.raise_xid(*xid)
    async with asyncio.timeout(60):
        while not (node.events or node.host.checkpoint.state.faults.xids):
            await asyncio.sleep(0.02)
    watching.cancel()


async def test_a_reset_is_refused_until_the_node_is_in_maintenance(node):
    await node.boot("a100-40gb", mps=False)
    claim = node.claim()
    switch = [node.machine.driver_root / "usr/bin/nvidia-smi", "-i", "0", "-mig", "1"]
    assert b"In use by another client" in subprocess.run(switch, capture_output=True).stderr
    node.monitor.follow_maintenance(GpuNodeSpec(maintenance=True))
    await node.monitor.scan()
    node.inventory = node.monitor.inventory
    assert (node.inventory.in_maintenance, len(node.inventory.gpus)) == (True, 1)
    with pytest.raises(TransientError, match="in maintenance"):
        await node.prepare("uid", claim)
    await node.monitor.scan()
    assert started_workers(node) == 1
    subprocess.run(switch, check=True)
    node.monitor.follow_maintenance(GpuNodeSpec())
    await node.monitor.scan()
    assert (node.monitor.inventory.problem, node.monitor.inventory.gpus[0].mig.enabled) == (
        None,
        True,
    )


async def test_a_cold_start_may_take_longer_than_any_other_call(node, monkeypatch):
    await node.boot("t4", mps=False)
    monkeypatch.setattr(nvml, "CALL_SECONDS", 1)
    with store.changing(node.machine.folder) as state:
        state["nvml_start_seconds"] = 1.5
    await node.restart()
    assert (node.inventory.problem, started_workers(node)) == (None, 2)


async def test_a_gpu_is_not_looked_up_by_uuid_again_and_again(node):
    await node.boot("t4")
    node.machine.fail_call(0, "nvmlDeviceGetHandleByUUID")
    assert await node.prepare("uid", node.claim(make.mps(10)))


async def test_a_gpu_that_hangs_goes_at_the_third_scan_and_no_process_piles_up(node, monkeypatch):
    await node.boot("t4:2", mps=False)
    monkeypatch.setattr(nvml, "CALL_SECONDS", 1)
    node.machine.set(1, hangs=True)
    seen = [[bool(problem) for problem in await problems(node)] for _ in range(6)]
    assert seen == [[False, False]] * 2 + [[False, True]] * 4
    assert started_workers(node) == 1
    node.machine.repair(1)
    async with asyncio.timeout(60):
        while any(await problems(node)):
            await asyncio.sleep(0.05)


async def test_a_lost_gpu_goes_at_once_and_workers_are_replaced_ever_more_rarely(node):
    await node.boot("t4:2", mps=False)
    node.machine.set(1, lost=True)
    for _ in range(20):
        assert [bool(problem) for problem in await problems(node)] == [False, True]
    assert 2 <= started_workers(node) <= 7


async def test_no_worker_starts_beside_three_that_the_driver_holds(node, monkeypatch):
    await node.boot("t4", mps=False)
    with monkeypatch.context() as patch:
        patch.setattr(nvml._Worker, "_kill", lambda worker: None)
        for minor in range(5):
            node.machine.install_driver(f"570.{minor}")
            await node.scan()
        assert (len(workers(node)), "stuck in the driver" in node.inventory.problem) == (3, True)


async def test_only_a_gpu_that_was_lost_counts_as_reset(node):
    await node.boot("t4:2", mps=False)
    node.machine.fail_call(0, "nvmlDeviceGetFieldValues", nvml.NOT_SUPPORTED)  # as before R570
    await raise_xid(node, 0, 79)
    node.machine.fail_call(0, "nvmlDeviceGetUUID", once=True)
    assert [await problems(node) for _ in range(2)] == [["it raised Xid 79", None]] * 2
    node.machine.set(0, lost=True)
    await problems(node)
    node.machine.set(0, lost=False)
    assert await problems(node) == [None, None]


@pytest.mark.parametrize(("xid", "reason"), [(8, "GpuApplicationError"), (95, "GpuUnhealthy")])
async def test_an_xid_in_one_instance_spares_the_other_tenants(node, xid, reason):
    await node.boot("a100-40gb+mig", mps=False)
    world = World(node.inventory)
    for name in ("faulty", "other"):
        claim = node.claim(name=name, spec=make.mig("2g.10gb"))
        claim = claim.model_copy(update={"grants": tuple(world.ask(make.mig("2g.10gb")))})
        await node.prepare(name, claim)
        node.add_pod(name, name)
    faulty = node.machine.gpus()[0]["instances"][0]
    await raise_xid(node, 0, xid, faulty["id"])
    assert (await problems(node), node.events.reasons()) == ([None], [("faulty", reason)])
    closed = [place.start for place in node.monitor.inventory.gpus[0].mig.instances]
    assert closed == ([faulty["start"]] if reason == "GpuUnhealthy" else [])


@pytest.mark.parametrize(("minutes", "problem"), [(9, "it raised Xid 48"), (11, None)])
async def test_a_gpu_returns_ten_quiet_minutes_after_an_xid(node, minutes, problem):
    await node.boot("t4", mps=False)
    fault = XidFault(xid=48, at=time.time() - 60 * minutes)
    node.host.checkpoint.note_faults(xids={node.inventory.gpus[0].uuid: fault})
    assert await problems(node) == [problem]


@pytest.mark.parametrize("can_tell", [True, False], ids=["R570", "before R570"])
async def test_a_gpu_is_dead_only_after_an_xid_that_running_work_does_not_survive(node, can_tell):
    stories = [(79,), (119,), (48,), (63,), (92,), (74,), (63, 79)]
    await node.boot(f"t4:{len(stories)}", mps=False)
    await node.monitor.scan()
    for index, xids in enumerate(stories):
        if not can_tell:
            node.machine.fail_call(index, "nvmlDeviceGetFieldValues", nvml.NOT_SUPPORTED)
        for xid in xids:
            node.machine.raise_xid(index, xid)
    watching = asyncio.create_task(node.monitor.watch_xids())
    async with asyncio.timeout(60):
        while await problems(node) != [f"it raised Xid {xids[-1]}" for xids in stories]:
            await asyncio.sleep(0.02)
    watching.cancel()
    gpus = node.monitor.inventory.gpus
    dead = [xids for xids, gpu in zip(stories, gpus, strict=True) if gpu.dead_since]
    assert dead == [(79,), (119,), (48,), (63, 79)]


async def test_faults_are_cleared_only_for_the_gpu_that_is_named(node):
    await node.boot("t4:2", mps=False)
    uuids = [gpu.uuid for gpu in node.inventory.gpus]
    xids = dict.fromkeys(uuids, XidFault(xid=79, at=time.time()))
    node.host.checkpoint.note_faults(xids=xids, cgpu="the node's own")
    await node.monitor.scan()
    node.monitor.clear_faults(f"1 {uuids[0]}")
    assert await problems(node) == [None, "it raised Xid 79"]
    assert node.host.checkpoint.state.faults.cgpu == "the node's own"
    node.monitor.clear_faults("2")
    assert (await problems(node), node.host.checkpoint.state.faults.cgpu) == ([None, None], None)
