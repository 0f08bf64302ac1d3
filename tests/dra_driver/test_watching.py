"""What the plugin makes of running processes, of MPS daemons, and of a lost checkpoint."""

import asyncio
import os
import signal

from dra_driver.errors import TransientError
from dra_driver.plugin.allocator import AllocatorMode
from dra_driver.plugin.claim_collector import ClaimCollector
from dra_driver.plugin.claims import ClaimReader
from dra_driver.plugin.mps_watch import MpsWatch
from dra_driver.plugin.scheduler_allocator import ForScheduler
from dra_driver.plugin.slices import slice_specs
from dra_driver.plugin.usage_meter import UsageMeter
from gpu_core.api import devices
from gpu_core.api.grant import allocation_for
from gpu_core.k8s.objects import Claim
from tests.support import make


def meter_of(node, changes):
    meter = UsageMeter(node.host, node.node_pods, lambda: node.inventory, lambda: changes.append(1))

    async def measured():
        await meter.measure()
        return meter.annotate(node.inventory).gpus[0]

    return measured


async def test_only_memory_that_no_claim_owns_is_published_and_jitter_is_not(node):
    await node.boot("a100-40gb:1")
    await node.prepare("uid", node.claim(make.mps(50, "4Gi")))
    node.machine.add_process(0, 3000, node.add_pod("pod", "claim").metadata.uid)
    measured = meter_of(node, changes := [])
    assert (await measured()).unowned_mib == 0
    node.machine.add_process(0, 30000, None)
    assert (await measured()).unowned_mib == 30080
    with node.machine.changing_gpu(0) as gpu:
        gpu["processes"][-1]["mib"] = 29900
    assert ((await measured()).unowned_mib, len(changes)) == (30080, 1)
    node.machine.repair(0)
    assert (await measured()).unowned_mib == 0


async def test_kube_scheduler_is_not_offered_a_gpu_with_a_large_stray(node):
    await node.boot("t4:2", mps=False)
    node.machine.add_process(0, 2000, None)
    node.machine.add_process(1, 200, None)
    meter = UsageMeter(node.host, node.node_pods, lambda: node.inventory, lambda: None)
    await meter.measure()
    (spec,) = slice_specs("node", meter.annotate(node.inventory), (), 1, ForScheduler()).values()
    assert [device["name"] for device in spec["devices"]] == [node.inventory.gpus[1].name]


async def test_a_stray_in_an_administrators_instance_closes_that_instance_alone(node):
    await node.boot("a100-40gb+mig:1", mps=False)
    for start in (0, 4):
        node.machine.add_instance(0, "3g.20gb", start)
    node.machine.add_process(0, 500, None, device=node.machine.gpus()[0]["instances"][0]["uuid"])
    await node.scan()
    assert [place.start for place in devices.placements(await meter_of(node, [])())] == [4]


async def restart_daemon(node):
    async def started_at():
        (daemon,) = (await node.host.supervisor.status()).daemons.values()
        return daemon.started_at

    (pid,), before = node.machine.mps_daemon_pids(), await started_at()
    os.kill(pid, signal.SIGKILL)
    while await started_at() == before:
        await asyncio.sleep(0.05)


async def test_an_old_restart_is_not_reported_as_new(node, monkeypatch):
    async def no_answer():
        raise TransientError("the MPS supervisor did not answer")

    await node.boot("l4:1")
    await node.prepare("uid", node.claim(make.mps(50, "4Gi")))
    node.add_pod("pod", "claim", container_id="a")
    await restart_daemon(node)
    watch = MpsWatch(node.host, node.node_pods, 120, lambda: None)
    await watch.check()
    with monkeypatch.context() as patch:
        patch.setattr(node.host.supervisor, "status", no_answer)
        await watch.check()
    await watch.check()
    assert node.events == []
    await restart_daemon(node)
    await watch.check()
    assert node.events.reasons() == [("pod", "MpsRestarted")]


async def test_a_rebuild_keeps_a_claim_that_it_cannot_read_and_says_so(node):
    await node.boot("l4:1")
    prepared = node.claim(make.mps(50, "4Gi"))
    await node.prepare("uid", prepared)
    stored = make.claim("claim", make.devices())
    stored["metadata"] |= {"namespace": "team", "uid": "uid"}
    allocation = allocation_for(
        Claim.model_validate(stored), prepared.grants, "2026-01-01T00:00:00Z"
    )
    allocation["devices"]["config"][0]["opaque"]["parameters"]["version"] = 99

    class Api:
        async def get(self, resource, key):
            return Claim.model_validate(stored | {"status": {"allocation": allocation}})

    daemons = node.machine.mps_daemon_pids()
    (node.folder / "plugin/checkpoint.json").unlink()
    await node.restart()
    node.add_pod("pod", "claim", container_id="a")
    checkpoint = node.host.checkpoint
    reader = ClaimReader("node-0", node.node_pods.pods_of, AllocatorMode())
    claim_collector = ClaimCollector(reader, node.host, Api(), node.node_pods, node.preparer)
    await claim_collector.rebuild(node.specs, node.inventory)
    await claim_collector.sweep()
    ((_, held),) = checkpoint.state.grants_on(node.inventory.gpus[0].uuid)
    assert (held.share.whole, node.events.reasons()) == (True, [("pod", "ClaimUnreadable")])
    assert (node.machine.mps_daemon_pids(), node.specs.claim_uids()) == (daemons, ["uid"])
