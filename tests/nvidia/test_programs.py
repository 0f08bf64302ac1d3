"""NVIDIA's own CDI spec, its control daemon of R555, its assembler, and an older runc."""

import dataclasses
import json
import os
import posixpath
import shutil
import stat
import subprocess
import uuid
from pathlib import Path

import pytest

from dra_driver.gpu.driver_root import TRIPLET, DriverRoot
from dra_driver.mps_supervisor.daemon import CONTROL, Daemon
from dra_driver.mps_supervisor.folders import Folders
from dra_driver.mps_supervisor.protocol import DaemonSpec, Request
from dra_driver.mps_supervisor.supervisor import Supervisor
from dra_driver.plugin.cdi import driver_edits
from dra_driver.selftest import cuda
from gpu_sandbox import programs
from tests.support import nvidia
from tests.support.cluster import need_real_kubelet

pytestmark = pytest.mark.upstream
LIBRARIES = f"/usr/lib/{TRIPLET}"


def as_installed(folder):
    """Debian's files, in the folders in which NVIDIA's installer has them."""
    debian, libraries = nvidia.whole_driver_root(), folder / LIBRARIES.lstrip("/")
    for name in (libraries / "vdpau", folder / "usr/bin", folder / "dev"):
        name.mkdir(parents=True)
    for file in debian.glob("usr/lib/*-linux-gnu/**/lib*.so*"):
        target = libraries / ("vdpau" if "vdpau" in file.name else "") / file.name
        shutil.copy(file, target, follow_symlinks=False)
    for name in ("smi", "debugdump", "cuda-mps-control", "cuda-mps-server"):
        (program,) = (
            p for p in debian.rglob(f"nvidia-{name}") if "share" not in p.relative_to(debian).parts
        )
        shutil.copy(program, folder / "usr/bin")
    for name in ("nvidia0", "nvidiactl"):
        os.mknod(folder / "dev" / name, stat.S_IFCHR | 0o600, Path(os.devnull).stat().st_rdev)
    return folder


def paths_in(edits):
    """From each path that a container gets to the name of the driver's file behind it."""
    found = {m["containerPath"]: Path(m["hostPath"]).name for m in edits["mounts"]}
    links = [a for hook in edits.get("hooks", ()) for a in hook["args"] if "::" in a]
    targets = {link: target for target, link in (entry.split("::") for entry in links)}
    for link, target in targets.items():
        path = posixpath.normpath(posixpath.join(posixpath.dirname(link), target))
        while path in targets:
            path = posixpath.normpath(posixpath.join(posixpath.dirname(path), targets[path]))
        found[link] = Path(path).name
    return found


def with_hook(node, program):
    (hook := node.folder / "host/usr/bin/nvidia-cdi-hook").parent.mkdir(parents=True)
    shutil.copy(program, hook)
    return [f"--host-root={node.folder}/host"]


@pytest.fixture(scope="module")
def real_root(tmp_path_factory):
    need_real_kubelet()  # for the right to make device nodes
    root = as_installed(tmp_path_factory.mktemp("driver"))
    yield root
    shutil.rmtree(root)


@pytest.fixture(scope="module")
def nvidias_edits(real_root):
    options = [
        "--mode=management",
        "--format=json",
        f"--driver-root={real_root}",
        f"--dev-root={real_root}",
    ]
    # It loads the real NVML, which as root would leave a /dev/nvidiactl on this machine.
    program = ["setpriv", "--bounding-set=-mknod", nvidia.toolkit() / "nvidia-ctk"]
    spec = json.loads(programs.run([*program, "cdi", "generate", *options]))
    edits = spec["containerEdits"]
    # This is no file of the driver. It tells NVIDIA's legacy runtime to add no GPU, which we say
    # with NVIDIA_VISIBLE_DEVICES=void.
    marker = "/var/run/nvidia-container-devices/void"
    return edits | {"mounts": [m for m in edits["mounts"] if m["containerPath"] != marker]}


async def our_edits(node, root, flags):
    await node.boot("t4", mps=False, flags=flags)
    host = dataclasses.replace(node.host, driver_root=DriverRoot(root, root))
    return driver_edits.common_edits(host, ())


async def test_with_the_toolkit_a_container_gets_all_that_nvidias_spec_gives(
    node, real_root, nvidias_edits
):
    ours = await our_edits(node, real_root, with_hook(node, nvidia.toolkit() / "nvidia-cdi-hook"))
    theirs, given = paths_in(nvidias_edits), paths_in(ours)
    assert len(theirs) > 30
    assert {path: file for path, file in theirs.items() if given.get(path) != file} == {}
    steps = [[hook["args"][1] for hook in edits["hooks"]] for edits in (nvidias_edits, ours)]
    assert set(steps[0]) == set(steps[1])


async def test_without_it_a_container_gets_the_same_but_for_names_that_nothing_opens(
    node, real_root, nvidias_edits
):
    given = paths_in(await our_edits(node, real_root, [f"--host-root={node.folder}"]))
    theirs = paths_in(nvidias_edits)
    assert set(theirs.values()) <= set(given.values())
    # With no hook each name costs a mount, so a library that has a soname is there by that alone.
    for path in theirs.keys() - given.keys():
        assert path.endswith(".so.550.163.01")
        assert any(p != path and file == theirs[path] for p, file in given.items())


async def test_the_control_daemon_of_r555_starts_in_multi_user_mode(node, monkeypatch):
    nvidia.forbid_device_nodes(monkeypatch)
    path = node.folder / "driver"
    shutil.copytree(nvidia.daemon_555(), path)
    (path / "usr/lib64").mkdir()
    (path / "usr/lib64/libnvidia-ml.so.1").touch()
    root = DriverRoot(path, path)
    assert (await Supervisor(node.folder, root, None).answer(Request(action="status"))).multi_user
    (folders := Folders(node.folder / "gpu-0")).create(None)
    spec = DaemonSpec(key="gpu-0", devices=("GPU-absent",), multi_user=True, thread_percent=30)
    daemon = Daemon(spec, folders, root.require(CONTROL), root.environment(node.folder))
    try:
        await daemon.start(private_shm=False)
        assert await daemon.ask("get_default_active_thread_percentage") == ["30.0"]
        pid = (folders.pipe / "nvidia-cuda-mps-control.pid").read_text().strip()
        assert "-multiuser-server" in Path(f"/proc/{pid}/cmdline").read_text().split("\0")
    finally:
        await daemon.stop()


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_100"])
def test_the_selftests_kernel_assembles(tmp_path, architecture):
    (tmp_path / "kernel.ptx").write_bytes(cuda.KERNEL)
    assembler = nvidia.triton() / "triton/backends/nvidia/bin/ptxas"
    programs.run([assembler, f"--gpu-name={architecture}", "kernel.ptx", "-o", "out"], cwd=tmp_path)
    assert b"squares" in (tmp_path / "out").read_bytes()


def run_in_debian_12_runc(bundle, hooks):
    runc = nvidia.debian_12_runc() / "runc"
    (bundle / "rootfs").mkdir(parents=True)
    shutil.copy(programs.node_runtime() / "usr/bin/busybox", bundle / "rootfs/true")
    programs.run([runc, "spec"], cwd=bundle)
    config = json.loads((bundle / "config.json").read_text())
    config["process"] |= {"args": ["/true"], "terminal": False, "env": ["FROM_THE_IMAGE=1"]}
    config["hooks"] = {"createContainer": hooks}
    (bundle / "config.json").write_text(json.dumps(config))
    command = [runc, f"--root={bundle}/state", "run", f"gpu-dra-test-{uuid.uuid4().hex}"]
    subprocess.run(["unshare", "--mount", *command], cwd=bundle, check=True)


async def test_an_images_variables_do_not_reach_our_hooks_under_debian_12s_runc(node, tmp_path):
    need_real_kubelet()
    seen, recorder = tmp_path / "seen", tmp_path / "recorder"
    recorder.write_text(f"#!/bin/sh\n# enable-cuda-compat\nexport >> {seen}\n")
    recorder.chmod(0o755)
    await node.boot("t4", mps=False, flags=with_hook(node, recorder))
    hooks = [
        hook | {"path": os.fspath(recorder)}
        for hook in (await node.prepare("uid", node.claim()))["hooks"]
    ]
    run_in_debian_12_runc(tmp_path / "ours", hooks)
    assert (seen.read_text().count("export PATH="), "FROM_THE_IMAGE" in seen.read_text()) == (
        3,
        False,
    )
    # This runc does have the fault.
    run_in_debian_12_runc(tmp_path / "bare", [{"path": os.fspath(recorder)}])
    assert "FROM_THE_IMAGE" in seen.read_text()
