"""Which processes are killed once a pod's time is up, and on what evidence."""

import os
import signal
import subprocess
import time
import uuid
from datetime import UTC, datetime, timedelta

import pytest

from dra_driver.plugin import container_processes
from dra_driver.plugin.mps_endings import MpsEndings
from dra_driver.plugin.overdue_pods import MARGIN_SECONDS, OverduePods
from dra_driver.plugin.usage_meter import UsageMeter
from gpu_core.client.client import Client
from gpu_core.client.errors import UnavailableError, error_for
from tests.support import make
from tests.support.memory_api import MemoryApi

UID, ID = "0a1b2c3d-0000-4000-8000-123456789abc", "5e" * 32
SLICE = f"/kubepods.slice/kubepods-pod{UID.replace('-', '_')}.slice"


class Containers:
    """Children of this process, whose cgroup files read as those of containers."""

    def __init__(self, node, monkeypatch):
        self._node, self._monkeypatch = node, monkeypatch
        self._processes, self._cgroups = {}, {}
        self.api = MemoryApi()
        self.meter = UsageMeter(node.host, node.node_pods, lambda: node.inventory, lambda: None)
        self.endings = MpsEndings(node.host, node.node_pods, lambda: self.meter.processes)
        self.overdue = OverduePods(
            "node-0", Client(self.api), node.host.checkpoint, node.node_pods, self.endings
        )
        monkeypatch.setattr(
            container_processes, "read_or_none", lambda file: self._cgroups.get(file.parent.name)
        )

    def start(self, name, claim="claim", **metadata):
        pod = self._node.add_pod(name, claim, container_id=name, **metadata)
        self.run(name, pod.metadata.uid)
        self.api.put("pods", pod.to_json())
        return pod

    def run(self, name, uid):
        process = self._processes[name] = subprocess.Popen(["sleep", "600"])
        self._cgroups[str(process.pid)] = f"0::/kubepods/pod{uid}/{ID}"

    async def killed_after(self, seconds):
        self.overdue.follow()
        later, steady = time.time() + seconds, time.monotonic
        with self._monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: later)
            patch.setattr(time, "monotonic", lambda: steady() + seconds)
            await self.overdue.check()
        return [name for name, process in self._processes.items() if self._is_killed(process)]

    def _is_killed(self, process):
        """A stopped process reports that, unless a SIGKILL came first."""
        if process.poll() is None:
            process.send_signal(signal.SIGSTOP)
            seen = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            if seen.si_code == os.CLD_STOPPED:
                process.send_signal(signal.SIGCONT)
                return False
        self._cgroups.pop(str(process.pid), None)
        return process.wait() == -signal.SIGKILL

    def close(self):
        for process in self._processes.values():
            process.kill()
            process.wait()


@pytest.fixture
async def containers(node, monkeypatch):
    await node.boot("l4:1")
    await node.prepare("uid", node.claim(make.mps(10, "1Gi")))
    containers = Containers(node, monkeypatch)
    yield containers
    containers.close()


def deleted(seconds):
    return {"deletionTimestamp": datetime.now(UTC) + timedelta(seconds=seconds)}


async def test_only_a_pod_with_our_claim_is_killed_and_only_past_its_time(node, containers):
    containers.start("staying")
    containers.start("leaving", **deleted(3600))
    containers.start("not-ours", "another-claim", **deleted(-3600))
    containers.start("late", **deleted(600))
    assert await containers.killed_after(0) == []
    assert await containers.killed_after(600 + MARGIN_SECONDS + 1) == ["late"]
    assert node.events.reasons() == [("late", "GracePeriodOver")]


def limited(node, pod, seconds, *, ran=0):
    spec = {"active_deadline_seconds": seconds, "termination_grace_period_seconds": 86400}
    status = {"start_time": datetime.now(UTC) - timedelta(seconds=ran)}
    parts = {
        "spec": pod.spec.model_copy(update=spec),
        "status": pod.status.model_copy(update=status),
    }
    node.node_pods.pods.remove(pod)
    node.node_pods.pods.put(pod.model_copy(update=parts))


async def test_no_grace_period_keeps_a_pod_long_past_its_time_limit(node, containers):
    limited(node, containers.start("short"), 10)
    limited(node, containers.start("deleted", **deleted(86400)), 3600)
    limited(node, containers.start("not-ours", "another-claim"), 10)
    assert await containers.killed_after(0) == []
    assert await containers.killed_after(40) == []
    assert await containers.killed_after(40 + MARGIN_SECONDS + 1) == ["short"]
    assert await containers.killed_after(4200) == ["short"]
    assert await containers.killed_after(4200 + MARGIN_SECONDS + 1) == ["short", "deleted"]


async def test_a_limit_that_is_set_in_the_past_leaves_one_grace_period(node, containers):
    limited(node, pod := containers.start("stopped"), 2, ran=7200)
    assert await containers.killed_after(0) == []
    limited(node, pod, 1, ran=7200)
    assert await containers.killed_after(600) == []
    assert await containers.killed_after(600 + MARGIN_SECONDS + 1) == ["stopped"]


async def test_a_grace_period_ends_even_if_the_clock_has_been_set_back(containers):
    containers.start("late", **deleted(3600), deletionGracePeriodSeconds=30)
    assert await containers.killed_after(0) == []
    assert await containers.killed_after(30) == []
    assert await containers.killed_after(30 + MARGIN_SECONDS + 1) == ["late"]


@pytest.mark.parametrize("error", [UnavailableError("no route"), error_for(404, "by a proxy")])
async def test_a_pod_is_gone_only_on_the_api_servers_word(node, containers, monkeypatch, error):
    pod = containers.start("forced")
    assert await containers.killed_after(0) == []
    node.pods.remove(pod)
    assert await containers.killed_after(60) == [], "only the watch lacks it"
    containers.api.delete("pods", pod.key)

    async def fail(*_, **__):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(containers.api, "request", fail)
        assert await containers.killed_after(60) == []
    containers.run("successor", uid := str(uuid.uuid4()))
    containers.api.put("pods", node.add_pod("forced", "claim", uid=uid).to_json())
    assert await containers.killed_after(60) == ["forced"]


async def test_a_pod_is_followed_after_its_claim_has_been_swept(node, containers):
    pod = containers.start("forced")
    assert await containers.killed_after(0) == []
    node.pods.remove(pod)
    containers.api.delete("pods", pod.key)
    await node.preparer.unprepare("uid")
    assert await containers.killed_after(60) == ["forced"]


async def test_a_pod_that_went_while_the_plugin_was_down_is_found_by_its_uid(node, containers):
    checkpoint = node.host.checkpoint
    checkpoint.set_claim("uid", checkpoint.state.claims["uid"].used_by([UID]))
    containers.run("forced", UID)
    assert (await containers.killed_after(60), node.events) == (["forced"], [])


@pytest.mark.parametrize("fails", [False, True])
async def test_an_mps_context_is_ended_first_or_the_neighbours_are_told(node, containers, fails):
    node.machine.set(0, mps_terminate_fails=fails)
    pods = [containers.start(name) for name in ("neighbour", "forced")]
    pids = [node.machine.add_process(0, 100, pod.metadata.uid) for pod in pods]
    await containers.meter.measure()
    await containers.endings.check()
    assert await containers.killed_after(0) == []
    node.pods.remove(pods[1])
    containers.api.delete("pods", pods[1].key)
    assert await containers.killed_after(60) == ["forced"]
    attached = {process.pid for process in await node.processes(0)}
    assert [pid in attached for pid in pids] == [True, fails]
    assert (("neighbour", "MpsNeighbourEnded") in node.events.reasons()) == fails


@pytest.mark.parametrize(
    ("cgroup", "is_in_a_container"),
    [
        (f"0::{SLICE}/cri-containerd-{ID}.scope", True),
        (f"0::{SLICE}/crio-{ID}.scope/container", True),
        (f"0::/../..{SLICE}/docker-{ID}.scope", True),
        (f"0::/system.slice/containerd.service{SLICE}:cri-containerd:{ID}", True),
        (f"4:pids:/kubepods/burstable/pod{UID}/{ID}\n0::/", True),
        (f"0::{SLICE}/crio-conmon-{ID}.scope", False),
        (f"0::{SLICE}", False),
        (f"0::/system.slice/docker-{ID}.scope", False),
        ("0::/system.slice/containerd.service", False),
        ("", False),
    ],
)
async def test_a_runtimes_own_processes_are_no_pods(node, cgroup, is_in_a_container):
    await node.boot("l4:1", mps=False)
    owner = container_processes.owner(cgroup, node.node_pods.pod_uid_in)
    assert owner == (UID if is_in_a_container else None)
