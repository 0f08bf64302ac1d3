"""What each pod is measured to use, at a moment and over time."""

import time

import pytest

from dra_driver.gpu.health import XidFault
from dra_driver.plugin.usage_history import Sample, UsageHistory
from dra_driver.plugin.usage_meter import UsageMeter
from gpu_core.api.usage import History, PodUsage
from gpu_core.runtime.gpu_seconds import GpuSeconds
from tests.support import make


async def measured(node):
    meter = UsageMeter(node.host, node.node_pods, lambda: node.inventory, lambda: None)
    await meter.measure()
    return meter


async def percents(node):
    """An estimate is a string, such as "~15"."""
    pods = (await measured(node)).usage.gpus[0].pods
    return {
        pod.name: f"~{pod.compute_percent}" if pod.compute_estimated else pod.compute_percent
        for pod in pods
    }


async def used_and_idle(node):
    """In GPUs, over the five seconds that follow a measurement."""
    history = (await measured(node)).history
    history.count(time.time() + 5)
    return [sum(counter.totals().values()) / 5 for counter in (history.used, history.idle)]


async def add_client(node, name, spec, busy_percent=None):
    """A pod with a claim of its own. It has a process only if it has a `busy_percent`."""
    await node.prepare(name, node.claim(spec, name=name))
    uid = node.add_pod(name, name).metadata.uid
    if busy_percent is not None:
        node.machine.add_process(0, 500, uid, busy_percent)


@pytest.mark.parametrize(
    ("spec", "busy_percent", "used", "idle"),
    [
        (make.mps(25, "1Gi"), 80, 0.2, 0.05),
        (make.mps(25, "1Gi"), 25, 0.25 / 4, 0.25 * 3 / 4),
        (make.mps(25, "1Gi", clients=2), 50, 0.25, 0.25),
        (make.seats(4), 20, 0.2, 0.05),
    ],
)
async def test_a_pod_uses_its_busy_time_multiplied_by_any_thread_cap(
    node, spec, busy_percent, used, idle
):
    await node.boot("t4")
    await add_client(node, "pod", spec, busy_percent)
    assert await used_and_idle(node) == pytest.approx([used, idle], rel=0.05)


async def test_the_mps_servers_work_is_divided_among_the_pods_that_have_a_process(node):
    await node.boot("t4")
    await add_client(node, "quiet", make.mps(25, "1Gi"), 0)
    await add_client(node, "empty", make.mps(25, "1Gi"))
    assert await percents(node) == {"quiet": 0, "empty": 0}
    await add_client(node, "busy", make.mps(25, "1Gi"), 80)
    assert await percents(node) == {"quiet": "~40", "busy": "~40", "empty": 0}
    # Each of the two may have worked for all of the 80 %, so only the rest is known to be idle.
    assert await used_and_idle(node) == pytest.approx([0.2, 0.25 + 2 * 0.05], rel=0.05)


async def test_no_client_of_a_busy_server_is_rounded_down_to_idle(node):
    await node.boot("t4")
    for name, busy_percent in {"a": 1, "b": 0, "c": 0}.items():
        await add_client(node, name, make.mps(25, "1Gi"), busy_percent)
    assert await percents(node) == dict.fromkeys("abc", "~1")


async def test_a_busy_server_whose_clients_are_not_listed_leaves_no_pod_idle(node):
    await node.boot("t4")
    for name in "ab":
        await add_client(node, name, make.mps(25, "1Gi"))
    with node.machine.changing_gpu(0) as gpu:
        next(process for process in gpu["processes"] if "daemon" in process)["busy"] = 30
    assert await percents(node) == {"a": "~15", "b": "~15"}


async def test_compute_is_unknown_on_mig_and_beside_a_process_that_cannot_be_traced(node):
    await node.boot("h100", mps=False)
    await node.prepare("uid", node.claim(make.mig("1g.10gb")))
    node.machine.add_process(0, 500, node.add_pod("working", "claim").metadata.uid, 50)
    node.add_pod("empty", "claim")
    assert await percents(node) == {"working": None, "empty": 0}
    (node.machine.proc_root / f"{node.machine.add_process(0, 500, None)}/cgroup").unlink()
    assert await percents(node) == {"working": None, "empty": None}


def replay(steps, part=0.25):
    """Each step is two seconds of one pod's MiB and percentage."""
    history = UsageHistory()
    history.add({}, 1000)
    for number, (mib, percent) in enumerate(steps, 1):
        usage = PodUsage(namespace="team", name="pod", memory_mib=mib, compute_percent=percent)
        sample = Sample(usage, "T4", part, at_most_percent=percent)
        history.add({("uid", "gpu"): sample}, 1000 + 2 * number)
    history.count(1002 + 2 * len(steps))
    seconds = [sum(counter.totals().values()) for counter in (history.used, history.idle)]
    return history.of(("uid", "gpu"), idle_seconds=0), seconds


def test_history_has_the_peak_and_the_usual_compute():
    history, seconds = replay([(900, 100)] * 2 + [(400, 10)] * 88 + [(400, 0)] * 10)
    assert history == History(
        seconds=200, idle_seconds=0, peak_memory_mib=900, usual_compute_percent=10
    )
    used = 4 * 0.25 + 176 * 0.1  # a pod uses at most what it holds
    assert seconds == pytest.approx([used, 200 * 0.25 - used])


def test_an_estimate_never_makes_a_pod_look_smaller_than_it_may_be():
    history = UsageHistory()
    usage = PodUsage(namespace="team", name="pod", compute_percent=25, compute_estimated=True)
    for now in (1000, 1002):
        history.add({("uid", "gpu"): Sample(usage, "T4", 0.25, 0.25, at_most_percent=100)}, now)
    assert history.of(("uid", "gpu"), idle_seconds=0).usual_compute_percent == 100
    assert sum(history.idle.totals().values()) == 0


def test_time_that_was_not_measured_is_neither_used_nor_idle():
    history, seconds = replay([(400, 0)] * 50 + [(None, None)] * 50)
    assert history.usual_compute_percent is None
    assert seconds == pytest.approx([0, 100 * 0.25])


def test_a_measurement_is_not_taken_to_hold_for_long():
    history = UsageHistory()
    usage = PodUsage(namespace="team", name="pod", compute_percent=100)
    history.add({("uid", "gpu"): Sample(usage, "T4", 1, at_most_percent=100)}, 1000)
    for now in (1004, 1300, 1600):
        history.count(now)
    assert history.used.totals() == {("team", "T4", "1000.000"): 10}


def test_a_series_that_was_dropped_comes_back_as_another():
    counters = GpuSeconds()
    counters.add({("a",): 1}, 2, 1002)
    assert counters.totals() == {("a", "1000.000"): 2}
    counters.add({}, 2, 9000)
    counters.add({("a",): 0.5}, 2, 9002)
    assert counters.totals() == {("a", "9000.000"): 1}


async def test_a_fault_keeps_its_time_across_scans_and_restarts(node):
    await node.boot("t4", mps=False)
    node.host.checkpoint.note_faults(xids={node.inventory.gpus[0].uuid: XidFault(xid=79, at=86400)})
    node.machine.set(0, recovery_action=2)
    await node.restart()
    for _ in range(2):
        await node.monitor.scan()
        assert (
            node.monitor.inventory.gpus[0].problem_since.isoformat() == "1970-01-02T00:00:00+00:00"
        )
    node.machine.repair(0)
    await node.monitor.scan()
    assert node.monitor.inventory.gpus[0].problem_since is None
