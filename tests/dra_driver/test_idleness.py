"""Which pods count as idle, since when, and when that is published."""

import time
import types

import pytest

from dra_driver.gpu.calls import device
from dra_driver.plugin import idle_watch, metrics, usage_meter
from dra_driver.plugin.idle_clocks import LONGEST_GAP_SECONDS, IdleClocks
from dra_driver.plugin.usage_meter import UsageMeter
from tests.dra_driver.test_usage import add_client
from tests.support import make

START = 1_800_000_000


class Watched:
    """A node's meter, on a clock that the test moves."""

    def __init__(self, node, monkeypatch):
        self.node, self.now, self.meter = node, time.time(), None
        monkeypatch.setattr(usage_meter, "time", types.SimpleNamespace(time=lambda: self.now))

    def restart(self):
        node = self.node
        self.meter = UsageMeter(node.host, node.node_pods, lambda: node.inventory, lambda: None)

    async def after(self, seconds):
        """The idle seconds of each pod that is idle, by its name."""
        if self.meter is None:
            self.restart()
        self.now += seconds
        await self.meter.measure()
        clocks, pods = self.meter.idle_clocks, self.node.pods.items.values()
        idle = clocks.published(0)
        metas = (pod.metadata for pod in pods)
        return {meta.name: clocks.seconds(meta.uid) for meta in metas if meta.uid in idle}


@pytest.fixture
def watched(node, monkeypatch):
    return Watched(node, monkeypatch)


def change_process(node, index=0, position=-1, **values):
    with node.machine.changing_gpu(index) as gpu:
        gpu["processes"][position] |= values


def test_a_long_pause_costs_two_changes_and_a_short_one_none():
    clocks, changes = IdleClocks(), [(0, {})]
    for second in range(0, 3000, 2):
        is_quiet = 100 <= second < 398 or 1000 <= second < 2500
        clocks.observe({"pod": {"gpu": is_quiet}}, START + second)
        published = {uid: at.timestamp() - START for uid, at in clocks.published(300).items()}
        if published != changes[-1][1]:
            changes.append((second, published))
    assert changes[1:] == [(1300, {"pod": 1000}), (2500, {})]


def test_a_pod_is_idle_since_the_last_of_its_gpus_fell_quiet():
    clocks = IdleClocks()
    clocks.observe({"pod": {"a": True, "b": False}}, START)
    assert clocks.since("pod") is None
    for second in (10, 30):
        clocks.observe({"pod": {"a": True, "b": True}}, START + second)
    assert (clocks.seconds("pod"), clocks.seconds_on("pod", "a")) == (20, 30)


async def test_the_report_and_the_metric_have_the_same_idle_time(node, watched):
    await node.boot("t4", mps=False)
    await add_client(node, "quiet", make.seats(4), 0)
    await add_client(node, "busy", make.seats(4), 30)
    await watched.after(0)
    assert await watched.after(60) == {"quiet": 60}
    reported = {pod.name: pod.history.idle_seconds for pod in watched.meter.usage.gpus[0].pods}
    collector = metrics.NodeCollector("node-0", lambda: node.inventory, watched.meter, node.pods)
    (family,) = (f for f in collector.collect() if f.name == "gpu_dra_pod_idle_seconds")
    assert {s.labels["pod"]: s.value for s in family.samples} == reported
    assert reported == {"quiet": 60, "busy": 0}


async def test_idle_time_survives_a_restart_but_no_long_absence(node, watched):
    await node.boot("t4", mps=False)
    await add_client(node, "pod", None, 0)
    await watched.after(0)
    await watched.after(100)
    watched.restart()
    assert await watched.after(50) == {"pod": 150}
    watched.restart()
    assert await watched.after(LONGEST_GAP_SECONDS + 1) == {"pod": 0}
    await watched.after(40)
    (node.host.checkpoint.folder / idle_watch.FILE_NAME).write_text("{damaged")
    watched.restart()
    assert await watched.after(2) == {"pod": 0}


async def test_work_new_memory_and_a_silent_gpu_each_reset_the_clock(node, watched):
    await node.boot("t4", mps=False)
    await add_client(node, "pod", None, 0)
    for disturb in (
        lambda: change_process(node, busy=1),
        lambda: change_process(node, mib=900),
        lambda: node.machine.fail_call(0, "nvmlDeviceGetComputeRunningProcesses_v3", once=True),
    ):
        await watched.after(2)
        assert "pod" in await watched.after(20)
        disturb()
        assert await watched.after(2) == {}
        change_process(node, busy=0)


def test_any_kind_of_work_in_any_sample_counts(monkeypatch):
    def sample(pid, at, **percents):
        idle = dict.fromkeys(("smUtil", "memUtil", "encUtil", "decUtil"), 0)
        return types.SimpleNamespace(pid=pid, timeStamp=at, **idle | percents)

    samples = [sample(1, 1, smUtil=40), sample(1, 2), sample(2, 2, decUtil=9), sample(3, 2)]
    monkeypatch.setattr(device, "handle", lambda uuid: None)
    monkeypatch.setattr(device.nv, "nvmlDeviceGetProcessUtilization", lambda *_: samples)
    for kind in ("Compute", "Graphics", "MPSCompute"):
        monkeypatch.setattr(device.nv, f"nvmlDeviceGet{kind}RunningProcesses", lambda _: [])
    assert device.activity("gpu").worked == {1, 2}


async def test_work_that_cannot_be_traced_may_be_any_pods(node, watched):
    await node.boot("t4", mps=False)
    await add_client(node, "pod", make.seats(4), 0)
    pid = node.machine.add_process(0, 100, None, 50)
    assert await watched.after(0) == {"pod": 0}
    (node.machine.proc_root / f"{pid}/cgroup").unlink()
    assert await watched.after(2) == {}


async def test_no_client_of_a_busy_mps_server_is_idle(node, watched):
    await node.boot("t4")
    for name in ("a", "b"):
        await add_client(node, name, make.mps(25, "1Gi"), 0)
    assert await watched.after(0) == {"a": 0, "b": 0}
    change_process(node, busy=1)
    assert await watched.after(2) == {}


async def test_a_claims_pods_are_idle_only_together_and_once_they_have_started(node, watched):
    await node.boot("t4", mps=False)
    await add_client(node, "first", None, 0)
    second = node.add_pod("second", "first", status={"containerID": "", "state": {}})
    assert await watched.after(0) == {}
    node.add_pod("second", "first", uid=second.metadata.uid)
    assert await watched.after(2) == {"first": 0, "second": 0}
    node.machine.add_process(0, 100, second.metadata.uid, 50)
    assert await watched.after(2) == {}


async def test_admin_access_is_never_idle(node, watched):
    await node.boot("t4", mps=False)
    await node.prepare("uid", node.claim(request={"adminAccess": True}))
    node.add_pod("monitor", "claim")
    assert await watched.after(0) == {}
