"""The supervisor must never end a daemon whose clients can still be served."""

import asyncio
import functools
import os
import signal

import anyio
import pytest
import structlog

from dra_driver.gpu import device_numbers
from dra_driver.gpu.driver_root import DriverRoot
from dra_driver.mps_supervisor import daemon
from dra_driver.mps_supervisor.folders import Folders
from dra_driver.mps_supervisor.protocol import DaemonSpec, Request
from dra_driver.mps_supervisor.supervisor import Supervisor
from gpu_sandbox.hardware.state import CAPS_MAJOR
from tests.support import make
from tests.support.cluster import eventually, need_real_kubelet


@pytest.fixture
async def ensure(node):
    """Asks a supervisor again for a daemon that it runs."""
    machine = node.machine.build("t4")
    root = DriverRoot(machine.driver_root, machine.driver_root)
    supervisor = Supervisor(node.folder / "mps", root, None)
    spec = DaemonSpec(key="gpu-0", devices=(machine.gpus()[0]["uuid"],))
    ask = functools.partial(supervisor.answer, Request(action="ensure", spec=spec))
    assert (await ask()).error is None
    yield ask
    await supervisor.close()


async def test_slow_answers_never_end_a_live_daemon(node, ensure, monkeypatch):
    (pid,) = node.machine.mps_daemon_pids()
    os.kill(pid, signal.SIGSTOP)
    with monkeypatch.context() as patch, structlog.testing.capture_logs() as logged:
        patch.setattr(daemon, "_ANSWER_SECONDS", 0.05)
        replies = [await ensure() for _ in range(5)]
    assert node.machine.mps_daemon_pids() == [pid]
    assert all(reply.transient and "did not answer" in reply.error for reply in replies)
    assert "did not answer" in logged[0]["error"]
    os.kill(pid, signal.SIGCONT)
    assert ((await ensure()).error, node.machine.mps_daemon_pids()) == (None, [pid])


async def test_a_fork_that_fails_never_ends_a_live_daemon(node, ensure, monkeypatch):
    async def no_fork(*_, **__):
        raise BlockingIOError(11, "Resource temporarily unavailable")

    before = node.machine.mps_daemon_pids()
    monkeypatch.setattr(asyncio, "create_subprocess_exec", no_fork)
    monkeypatch.setattr(anyio, "open_process", no_fork)
    for _ in range(5):
        await ensure()
    assert node.machine.mps_daemon_pids() == before


async def test_a_daemon_that_no_client_can_reach_is_restarted_at_the_third_check(node, ensure):
    before = node.machine.mps_daemon_pids()
    (node.folder / "mps/gpu-0/pipe/control").unlink()
    with structlog.testing.capture_logs() as logged:
        for _ in range(2):
            assert "socket is gone" in (await ensure()).error
        assert node.machine.mps_daemon_pids() == before
        assert (await ensure()).error is None
    assert len({*before, *node.machine.mps_daemon_pids()}) == 2
    (restart,) = (line for line in logged if line["event"] == "restarting a daemon")
    assert "socket is gone" in restart["reason"]


async def test_a_socket_that_is_removed_comes_back_and_the_daemons_stay(node):
    await node.boot("t4")
    await node.prepare("uid", node.claim(make.mps(10)))
    before = node.machine.mps_daemon_pids()
    (socket := node.folder / "mps/supervisor.sock").unlink()
    eventually(socket.exists)
    assert ((await node.scan()).mps.problem, node.machine.mps_daemon_pids()) == (None, before)


def test_folders_that_have_an_selinux_label_get_the_one_for_containers(tmp_path, monkeypatch):
    labels = {tmp_path / "pipe": b"system_u:object_r:var_run_t:s0"}
    monkeypatch.setattr(os, "getxattr", lambda path, name: labels.get(path))
    monkeypatch.setattr(os, "setxattr", lambda path, name, value: labels.update({path: value}))
    Folders(tmp_path).create(None)
    assert labels == {tmp_path / "pipe": b"system_u:object_r:container_file_t:s0"}


def test_nodes_of_instances_that_are_newer_than_the_pod_are_made(node):
    need_real_kubelet()  # for the right to make device nodes
    machine = node.machine.build("h100+mig")
    machine.add_instance(0, "1g.10gb", 0)
    (dev := node.folder / "dev").mkdir()
    device_numbers.make_missing_nodes(machine.proc_root, dev)
    made = {node.name: node.stat().st_rdev for node in dev.glob("nvidia-caps/*")}
    assert made == {f"nvidia-cap{n}": os.makedev(CAPS_MAJOR, n) for n in (12, 13)}
    assert (dev / "nvidia-uvm").is_char_device()
