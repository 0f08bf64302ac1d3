import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dra_driver.errors import NodeError, TransientError
from dra_driver.plugin.allocator import AllocatorMode
from dra_driver.plugin.claims import ClaimReader
from gpu_core.api.grant import allocation_for
from gpu_core.k8s.objects import Claim
from gpu_sandbox.hardware import nvml
from gpu_sandbox.hardware.models import MODELS
from gpu_sandbox.hardware.state import library_folder
from tests.dra_driver.conftest import targets
from tests.support import make
from tests.support.cluster import eventually


async def test_every_models_mig_profiles_are_read_from_nvml_while_the_mode_is_off(node):
    await node.boot(",".join(MODELS), mps=False)
    for gpu, model in zip(node.inventory.gpus, MODELS.values(), strict=True):
        found = {(p.name, p.starts, p.memory_mib) for p in gpu.mig.profiles} if gpu.mig else set()
        assert found == {(p.name, p.starts, p.memory_mib) for p in model.profiles}
        assert bool(gpu.mig and gpu.mig.switchable) == (model.capability >= (9, 0))


async def test_device_names_follow_the_uuid_when_indexes_change(node):
    await node.boot("t4:3", mps=False)
    before = {gpu.name: gpu.index for gpu in node.inventory.gpus}
    node.machine.reboot(shuffle=True)
    await node.restart()
    assert {gpu.name: (gpu.index + 1) % 3 for gpu in node.inventory.gpus} == before


async def test_a_memory_limit_is_keyed_by_the_clients_ordinal_not_the_gpus_index(node):
    await node.boot("a100-40gb:4")
    edits = await node.prepare("uid", node.claim(make.on_index(3) | make.mps(memory="10Gi")))
    assert "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=10240M" in edits["env"]
    assert {n["path"] for n in edits["deviceNodes"]} == {
        "/dev/nvidia3",
        "/dev/nvidiactl",
        "/dev/nvidia-uvm",
        "/dev/nvidia-uvm-tools",
        "/dev/dri/card4",
        "/dev/dri/renderD131",
    }
    assert {
        "/tmp/nvidia-mps",
        "/dev/shm",
        "/usr/bin/nvidia-smi",
        "/usr/lib64/libcuda.so.1",
    } <= targets(edits).keys()
    await node.preparer.unprepare("uid")
    assert (
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=9536M"
        in (await node.prepare("uid", node.claim(make.mps(memory="10G"))))["env"]
    )


async def test_a_second_allocation_of_one_gpu_is_refused_until_the_first_is_gone(node):
    await node.boot("t4", mps=False)
    await node.prepare("first", node.claim(name="first"))
    with pytest.raises(TransientError, match=r"would be overbooked .* held by team/first"):
        await node.prepare("second", node.claim())
    await node.preparer.unprepare("first")
    assert await node.prepare("second", node.claim())


async def test_only_the_controllers_grant_for_this_node_is_trusted(node):
    await node.boot("t4", mps=False)
    asked = Claim.model_validate(make.claim("claim", make.devices()))
    allocation = allocation_for(asked, node.claim().grants, "2026-01-01T00:00:00Z")
    claim = Claim.model_validate({"status": {"allocation": allocation}})

    def read(claim, node_name):
        return ClaimReader(node_name, lambda key: [], AllocatorMode()).read(claim)

    assert (await read(claim, "node-0")).grants == node.claim().grants
    with pytest.raises(NodeError, match="granted on node node-0, not other"):
        await read(claim, "other")
    allocation["devices"]["config"][0]["source"] = "FromClaim"
    with pytest.raises(NodeError, match="not allocated by the GPU controller"):
        await read(Claim.model_validate({"status": {"allocation": allocation}}), "node-0")


async def test_a_gpu_goes_back_to_the_compute_mode_it_was_found_in(node):
    await node.boot("t4")
    node.machine.set(0, compute_mode=3)
    await node.prepare("uid", node.claim(make.seats(2)))
    assert node.machine.gpus()[0]["compute_mode"] == 0
    await node.preparer.unprepare("uid")
    assert node.machine.gpus()[0]["compute_mode"] == 3


async def test_an_administrators_instances_and_mode_are_never_touched(node):
    await node.boot("a100-40gb+mig,a100-40gb", mps=False)
    node.machine.add_instance(0, "3g.20gb", 4)
    node.machine.add_instance(0, "1g.5gb", 0)
    node.machine.set(1, mig_pending=True)
    before = node.machine.gpus()
    await node.restart()
    assert [gpu.mig.pending for gpu in node.inventory.gpus] == [False, True]
    for profile in ("3g.20gb", "2g.10gb"):
        edits = await node.prepare("uid", node.claim(make.mig(profile)))
        assert sum("nvidia-caps" in entry["path"] for entry in edits["deviceNodes"]) == 2
        await node.preparer.unprepare("uid")
    await node.preparer.tidy()
    assert node.machine.gpus() == before


async def test_a_mode_switch_that_stays_pending_is_undone_and_not_tried_again(node):
    await node.boot("h100", mps=False)
    node.machine.set(0, mig_stuck=True)
    with pytest.raises(NodeError, match="did not change its MIG mode"):
        await node.prepare("uid", node.claim(make.mig("1g.10gb")))
    await node.restart()
    assert (node.inventory.gpus[0].mig.switchable, node.machine.gpus()[0]["mig_pending"]) == (
        False,
        False,
    )
    node.machine.repair(0)
    await node.monitor.scan()
    assert not node.monitor.inventory.gpus[0].mig.switchable
    node.monitor.clear_faults("1")
    await node.scan()
    await node.preparer.unprepare("uid")
    assert await node.prepare("again", node.claim(make.mig("1g.10gb")))


@pytest.mark.parametrize("policy", range(6))
async def test_each_cgpu_policy_is_set_on_idle_gpus_and_read_back(node, policy):
    await node.boot("t4:2", mps=False, cgpu=True, flags=[f"--cgpu-policy={policy}"])
    await node.prepare("uid", node.claim(make.on_index(1) | make.cgpu("1Gi")))
    node.discovery.apply_cgpu_policy(node.inventory)
    assert [gpu.cgpu.policy for gpu in (await node.scan()).gpus] == [policy, 5]
    assert not node.inventory.cgpu.restart_required


async def test_unprepare_needs_no_driver_and_the_rest_is_undone_when_it_returns(node):
    await node.boot("h100:2")
    idle = node.reality()
    await node.prepare("mig", node.claim(make.on_index(0) | make.mig("1g.10gb")))
    await node.prepare("mps", node.claim(make.on_index(1) | make.mps(10)))
    node.machine.remove_driver()
    await node.restart()
    assert (node.inventory.gpus, "no GPU driver" in node.inventory.problem) == ((), True)
    for uid in ("mig", "mps", "never-prepared"):
        await node.preparer.unprepare(uid)
    assert (node.reality()["files"], node.reality()["daemons"]) == ([], 0)
    node.machine.install_driver()
    await node.preparer.tidy()
    assert (node.reality(), len((await node.scan()).gpus)) == (idle, 2)


async def test_specs_follow_device_nodes_and_libraries_that_appear_later(node):
    await node.boot("t4", mps=False)
    node.machine.remove_device_nodes()
    with pytest.raises(TransientError, match="nvidia-uvm is not loaded"):
        await node.prepare("uid", node.claim())
    node.machine.install_driver()
    assert targets(await node.prepare("uid", node.claim()))["/usr/lib64/libcuda.so.1"].endswith(
        ".570.86.15"
    )
    node.machine.install_driver("580.65.06")
    await node.scan()
    await node.preparer.repair("uid")
    assert "libcuda.so.580.65.06" in next((node.folder / "cdi").iterdir()).read_text()
    assert node.inventory.driver_version == "580.65.06"


@pytest.mark.parametrize(
    ("libraries", "programs"),
    [
        ("usr/lib64", "usr/bin"),
        (f"usr/lib/{os.uname().machine}-linux-gnu", "usr/sbin"),
        ("lib64", "bin"),
        ("usr/local/glibc/usr/lib", "usr/local/bin"),
    ],
    ids=["host", "operator", "gke", "talos"],
)
async def test_mps_works_from_each_kind_of_driver_root_and_cdi_holds_host_paths(
    node, libraries, programs
):
    await node.boot("t4", flags=["--host-driver-root=/on/the/host"])
    root, aside = node.machine.driver_root, node.folder / "aside"
    aside.mkdir()
    moves = {
        libraries: shutil.move(library_folder(node.machine.folder), aside),
        programs: shutil.move(root / "usr/bin", aside),
    }
    for target, source in moves.items():
        shutil.copytree(source, root / target, symlinks=True, dirs_exist_ok=True)
    (root / libraries / "libnvidia-ml.so.1").unlink()
    (root / libraries / "libnvidia-ml.so.1").symlink_to(f"/{libraries}/libnvidia-ml.so.570.86.15")
    await node.restart()
    await node.preparer.prepare("uid", node.claim(make.mps(10)))
    common = json.loads(next((node.folder / "cdi").iterdir()).read_text())["containerEdits"]
    assert (
        targets(common)["/usr/lib64/libnvidia-ml.so.1"]
        == f"/on/the/host/{libraries}/libnvidia-ml.so.570.86.15"
    )
    assert targets(common)["/usr/bin/nvidia-smi"] == f"/on/the/host/{programs}/nvidia-smi"
    assert len(node.machine.mps_daemon_pids()) == 1


def test_probe_lists_the_paths_tried_under_a_wrong_root(tmp_path):
    command = [
        Path(sys.executable).with_name("gpu-dra-plugin"),
        "probe",
        f"--driver-root={tmp_path}",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, f"{tmp_path}/usr/lib64" in json.loads(done.stdout)["problem"]) == (
        1,
        True,
    )


OPTIONAL_QUERIES = (
    "GetName GetBrand GetArchitecture GetCudaComputeCapability GetMemoryInfo GetMemoryInfo_v2 GetPciInfo_v3 "
    "GetNvLinkState GetNvLinkRemotePciInfo_v2 GetFieldValues GetMigMode GetGpuInstanceProfileInfo "
    "GetGpuInstancePossiblePlacements_v2 GetComputeMode RegisterEvents GetComputeRunningProcesses_v3"
)


async def test_whole_gpus_work_whichever_optional_query_is_not_supported(node):
    await node.boot("h100")
    for names in [*([name] for name in OPTIONAL_QUERIES.split()), OPTIONAL_QUERIES.split()]:
        node.machine.repair(0)
        for name in names:
            node.machine.fail_call(0, f"nvmlDevice{name}", nvml.NOT_SUPPORTED)
        (gpu,) = (await node.scan()).gpus
        assert gpu.problem is None
        assert (await node.prepare("uid", node.claim()))["deviceNodes"]
        await node.preparer.unprepare("uid")
    assert (gpu.memory_mib, gpu.mig) == (None, None)


async def test_daemons_come_back_in_the_same_folder_after_the_supervisor_is_killed(node):
    await node.boot("t4")
    claim = node.claim(make.mps(50, clients=3))
    pipe = Path(targets(await node.prepare("uid", claim))["/tmp/nvidia-mps"])
    inode, before = pipe.stat().st_ino, node.machine.mps_daemon_pids()
    node.supervisor.kill()
    node.supervisor.join()
    eventually(lambda: not node.machine.mps_daemon_pids())
    node.start_supervisor()
    assert eventually(node.machine.mps_daemon_pids) != before
    control = node.machine.driver_root / "usr/bin/nvidia-cuda-mps-control"
    environment = {"CUDA_MPS_PIPE_DIRECTORY": str(pipe)}
    answer = subprocess.run(
        [control],
        input=b"get_default_active_thread_percentage\n",
        env=environment,
        capture_output=True,
    )
    assert (answer.stdout, pipe.stat().st_ino) == (b"50.0\n", inode)


async def test_links_that_a_tenant_leaves_in_the_pipe_folder_are_not_followed(node):
    await node.boot("t4:2")
    claims = [node.claim(make.on_index(index) | make.mps(10)) for index in range(2)]
    mine, theirs = [
        Path(targets(await node.prepare(f"u{n}", c))["/tmp/nvidia-mps"])
        for n, c in enumerate(claims)
    ]
    (mine / "control").unlink()
    (mine / "control").symlink_to(theirs / "control")
    (mine / "folder").symlink_to(theirs)
    (mine / "nvidia-cuda-mps-control.pid").write_text(
        (theirs / "nvidia-cuda-mps-control.pid").read_text()
    )
    await node.preparer.unprepare("u0")
    assert node.machine.mps_daemon_pids() == [
        int((theirs / "nvidia-cuda-mps-control.pid").read_text())
    ]


async def test_a_compute_quota_is_refused_if_the_policy_has_changed_under_it(node):
    await node.boot("t4", mps=False, cgpu=True)
    claim = node.claim(make.cgpu("4Gi"))
    share = dataclasses.replace(claim.grants[0].share, compute_percent=30)
    claim = claim.model_copy(
        update={"grants": (claim.grants[0].model_copy(update={"share": share}),)}
    )
    with pytest.raises(NodeError, match="policy 5 cannot enforce"):
        await node.prepare("uid", claim)
