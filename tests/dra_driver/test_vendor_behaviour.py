"""The plugin beside a driver that answers as NVIDIA's source and issue threads say it does."""

import pytest

from dra_driver.errors import NodeError
from gpu_sandbox.hardware import nvml
from gpu_sandbox.hardware import state as store
from gpu_sandbox.hardware.models import MODELS
from tests.controller.placement.world import World
from tests.support import make


def multiprocessors(gpu, instance):
    model = MODELS[gpu["model"]]
    return model.compute_profiles(model.profile(instance["profile"]))[instance["compute_profile"]][
        1
    ]


async def test_a_time_slice_that_is_refused_blocks_no_later_claim_and_is_not_offered_again(node):
    await node.boot("p4", mps=False)
    idle = node.reality()
    with pytest.raises(NodeError, match="Not Supported"):
        await node.prepare("long", node.claim(make.seats(2, "Long")))
    await node.preparer.unprepare("long")
    assert node.reality() == idle
    await node.scan()
    assert await node.prepare("default", node.claim(make.seats(2)))
    assert "cannot set a time slice" in World(node.inventory).ask(make.seats(2, "Long")).message


async def test_a_time_slice_that_an_earlier_release_could_not_undo_is_forgotten(node):
    await node.boot("p4", mps=False)
    node.host.checkpoint.note(node.inventory.gpus[0].uuid, time_slice_set=True)
    assert await node.prepare("uid", node.claim())


async def test_a_compute_mode_that_is_refused_blocks_no_later_claim(node):
    await node.boot("t4")
    node.machine.fail_call(0, "nvmlDeviceSetComputeMode", nvml.NOT_SUPPORTED)
    with pytest.raises(NodeError, match="Not Supported"):
        await node.prepare("mps", node.claim(make.mps(10)))
    await node.preparer.unprepare("mps")
    assert await node.prepare("whole", node.claim())
    assert "Not Supported" in (await node.scan()).gpus[0].mps_problem


async def test_a_gpu_whose_setting_cannot_be_put_back_is_withdrawn_until_it_can(node):
    await node.boot("t4")
    whole = node.claim()
    await node.prepare("mps", node.claim(make.mps(10)))
    node.machine.fail_call(0, "nvmlDeviceSetComputeMode")
    await node.preparer.unprepare("mps")
    with pytest.raises(NodeError, match="set_compute_mode"):
        await node.prepare("whole", whole)
    assert "set_compute_mode" in (await node.scan()).gpus[0].problem
    node.machine.repair(0)
    await node.preparer.tidy()
    assert (await node.scan()).gpus[0].problem is None


async def test_an_instance_that_is_held_open_keeps_only_its_own_place(node):
    await node.boot("h100", mps=False)
    idle, found, whole = node.reality(), node.inventory, node.claim(name="whole")
    first = node.claim(make.mig("3g.40gb"))
    await node.prepare("first", first)
    node.machine.hold_instances_open(0)
    await node.preparer.unprepare("first")
    with pytest.raises(NodeError):
        await node.prepare("whole", whole)
    await node.preparer.unprepare("whole")
    await node.scan()
    second = node.claim(make.mig("3g.40gb"))
    assert second.grants[0].device != first.grants[0].device
    assert await node.prepare("second", second)
    assert World(node.inventory).ask().reason == "StrategyUnavailable"
    node.machine.repair(0)
    await node.preparer.unprepare("second")
    assert (node.reality(), await node.scan()) == (idle, found)


@pytest.mark.parametrize("model", ["a100-40gb+mig", "h100", "b200"])
async def test_each_instance_gets_the_multiprocessors_that_are_advertised(node, model):
    await node.boot(model, mps=False)
    idle = node.reality()
    for profile in node.inventory.gpus[0].mig.profiles:
        await node.prepare("uid", node.claim(make.mig(profile.name)))
        (gpu,) = node.machine.gpus()
        assert multiprocessors(gpu, *gpu["instances"]) == profile.multiprocessors, profile.name
        await node.preparer.unprepare("uid")
        assert node.reality() == idle


async def test_an_administrators_double_memory_instance_is_offered(node):
    await node.boot("h100+mig", mps=False)
    node.machine.add_instance(0, "1g.20gb", 0)
    (instance,) = (await node.scan()).gpus[0].mig.instances
    assert instance.uuid == node.machine.gpus()[0]["instances"][0]["uuid"]


async def test_an_instance_with_the_smaller_compute_profile_is_still_served_and_destroyed(node):
    """Earlier releases made these."""
    await node.boot("h100", mps=False)
    idle = node.reality()
    await node.prepare("uid", node.claim(make.mig("1g.20gb")))
    with node.machine.changing_gpu(0) as gpu:
        gpu["instances"][0]["compute_profile"] = 0
    await node.preparer.repair("uid")
    await node.preparer.unprepare("uid")
    assert node.reality() == idle


async def test_a_mode_switch_on_a_busy_gpu_leaves_nothing_pending(node):
    await node.boot("h100", mps=False)
    claim = node.claim(make.mig("1g.10gb"))
    node.machine.add_process(0, 500, None)
    with pytest.raises(NodeError, match=r"(?i)in use"):
        await node.prepare("uid", claim)
    assert not node.machine.gpus()[0]["mig_pending"]
    await node.preparer.unprepare("uid")
    node.machine.repair(0)
    assert (await node.scan()).gpus[0].mig.switchable
    assert await node.prepare("uid", claim)


async def test_a_mode_that_a_crash_left_pending_is_undone(node):
    await node.boot("h100", mps=False)
    node.host.checkpoint.note(node.inventory.gpus[0].uuid, mig_mode_before=False)
    node.machine.set(0, mig_pending=True)
    await node.preparer.tidy()
    assert not node.machine.gpus()[0]["mig_pending"]


async def test_two_profiles_that_need_the_media_engines_are_not_booked_together(node):
    await node.boot("a30+mig", mps=False)
    world = World(node.inventory)
    world.share(make.mig("1g.6gb+me"))
    assert "media engines" in world.ask(make.mig("2g.12gb+me")).message
    assert world.share(make.mig("2g.12gb")).mig


async def test_a_vgpu_guest_is_never_switched(node):
    await node.boot("h100", mps=False)
    node.machine.set(0, vgpu=True)
    assert not (await node.scan()).gpus[0].mig.switchable


async def test_success_with_no_utilization_samples_is_no_error(node):
    await node.boot("t4")
    await node.prepare("uid", node.claim(make.mps(10)))
    node.machine.set_fault("empty-samples")
    (server,) = await node.processes(0)
    assert (server.memory_mib, server.compute_percent) == (28, None)


async def test_pascal_gets_a_daemon_for_one_user_although_the_driver_has_multi_user_mode(node):
    await node.boot("p4,t4", mps_multi_user=True)
    users = [node.claim(make.on_index(n) | make.mps()).grants[0].share.user for n in range(2)]
    assert [user is None for user in users] == [False, True]


@pytest.mark.parametrize("driver", ["570.86.15", "580.65.06"])
async def test_multi_user_mode_is_asked_for_as_each_driver_spells_it(node, driver):
    await node.boot("t4", mps_multi_user=True, driver=driver)
    claim = node.claim(make.mps(10))
    await node.prepare("uid", claim)
    assert (claim.grants[0].share.user, len(node.machine.mps_daemon_pids())) == (None, 1)


async def test_gpus_whose_uuids_differ_only_at_the_end_never_pass_for_one(node):
    await node.boot("t4:2", mps=False)
    for index in range(2):
        node.machine.set(index, uuid=f"GPU-12345678-1234-1234-1234-12345678900{index}")
    await node.restart()
    first, second = node.inventory.gpus
    assert first.problem is None
    assert first.uuid in second.problem


async def test_a_host_with_no_device_nodes_gets_them_by_number(node):
    await node.boot("t4:2", mps=False)
    node.machine.remove_device_nodes()
    await node.monitor.scan()
    node.flags = [f"--host-root={node.folder}"]  # this machine's own /dev must have no say
    await node.restart()
    edits = await node.prepare("uid", node.claim(make.on_index(1)))
    assert {n["path"]: (n["major"], n["minor"]) for n in edits["deviceNodes"]} == {
        "/dev/nvidia1": (195, 1),
        "/dev/nvidiactl": (195, 255),
        "/dev/nvidia-uvm": (store.UVM_MAJOR, 0),
        "/dev/nvidia-uvm-tools": (store.UVM_MAJOR, 1),
    }


async def test_no_gpu_is_offered_while_the_uvm_module_cannot_be_loaded(node):
    await node.boot("t4", mps=False)
    node.machine.remove_device_nodes()
    node.machine.set_fault("no-uvm")
    await node.monitor.scan()
    assert "nvidia-uvm" in node.monitor.inventory.problem
