"""An MPS server in FAULT, and clients that end while they are attached."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest

from dra_driver.errors import TransientError
from dra_driver.plugin.mps_endings import MpsEndings
from dra_driver.plugin.mps_watch import MpsWatch
from dra_driver.plugin.usage_meter import UsageMeter
from tests.support import make

TERMINATION = f"{make.GROUP}/mps-termination"


@pytest.fixture
async def node(node):
    await node.boot("l4:1")
    await node.prepare("uid", node.claim(make.mps(10, "1Gi")))
    return node


def client(node, name, **fields):
    """Returns the pid of a new pod's process."""
    pod = node.add_pod(name, "claim", uid=uid_of(name), container_id=name, **fields)
    return node.machine.add_process(0, 100, pod.metadata.uid)


def uid_of(name):
    return f"{name.encode().hex()[:8]:0<8}-0000-0000-0000-{name.encode().hex()[-12:]:0<12}"


def deleted(seconds, grace=30):
    kill_at = datetime.now(UTC) + timedelta(seconds=seconds)
    return {"deletionTimestamp": kill_at, "deletionGracePeriodSeconds": grace}


def endings_of(node):
    meter = UsageMeter(node.host, node.node_pods, lambda: node.inventory, lambda: None)
    endings = MpsEndings(node.host, node.node_pods, lambda: meter.processes)

    async def check():
        await meter.measure()
        await endings.check()

    return check


async def test_a_faulted_server_takes_no_claim_and_is_restarted_if_its_client_stays(
    node, monkeypatch
):
    watch = MpsWatch(node.host, node.node_pods, 120, lambda: None)
    client(node, "notebook", ownerReferences=[])
    node.add_pod("unattached", "claim", container_id="other")
    node.machine.fault_mps_server(0)
    daemons = node.machine.mps_daemon_pids()
    async with asyncio.timeout(60):
        while not watch.pod_faults:
            await asyncio.sleep(0.1)
            await watch.check()
    assert [fault.pod_uid for fault in watch.pod_faults] == [uid_of("notebook")]
    assert "FAULT" in watch.annotate(node.inventory).gpus[0].mps_problem
    told = {name: message for name, reason, message in node.events if reason == "MpsFault"}
    assert told["unattached"].endswith("have exited: notebook")
    for _ in range(4):  # more checks than it takes to restart a daemon that is broken
        with pytest.raises(TransientError, match="in FAULT"):
            await node.prepare("second", node.claim(make.mps(10, "1Gi"), name="second"))

    since = watch.pod_faults[0].since.timestamp()
    for seconds, is_restarted in ((175, False), (185, True)):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda seconds=seconds: since + seconds)
            await watch.check()
        assert (node.machine.mps_daemon_pids() != daemons) == is_restarted
    await watch.check()
    assert (watch.pod_faults, watch.annotate(node.inventory)) == ([], node.inventory)
    assert ("notebook", "MpsRestarted") in node.events.reasons()
    await node.prepare("second", node.claim(make.mps(10, "1Gi"), name="second"))


async def test_contexts_end_just_before_the_kill_or_at_once_if_the_pod_asks(node):
    early = {"annotations": {TERMINATION: "Early"}}
    pods = {
        "staying": early,
        "leaving": deleted(600, 600),
        "brief-grace": deleted(5, 5),
        "misspelt": deleted(600, 600) | {"annotations": {TERMINATION: "early"}},
        "about-to-be-killed": deleted(3),
        "early": deleted(600, 600) | early,
    }
    pids = {name: client(node, name, **fields) for name, fields in pods.items()}
    await endings_of(node)()
    left = {process.pid for process in await node.processes(0)}
    assert [name for name, pid in pids.items() if pid not in left] == [
        "about-to-be-killed",
        "early",
    ]
    assert node.events.reasons() == [("misspelt", "InvalidAnnotation")]


async def test_a_termination_that_fails_is_reported(node):
    node.machine.set(0, mps_terminate_fails=True)
    client(node, "leaving", **deleted(1))
    await endings_of(node)()
    ((name, reason, message),) = node.events
    assert (name, reason, "answered '999'" in message) == ("leaving", "MpsTerminateFailed", True)


def ended_with(code):
    return {
        "status": {"lastState": {"terminated": {"containerID": "test://gone", "exitCode": code}}}
    }


@pytest.mark.parametrize(
    ("before", "after", "is_unsafe"),
    [
        (lambda: deleted(600, 600), dict, True),
        (dict, lambda: ended_with(137), True),
        (dict, lambda: ended_with(0), False),
        (lambda: deleted(1), dict, False),
    ],
    ids=["dies of SIGTERM", "is killed by the kubelet", "finishes", "has its context ended"],
)
async def test_neighbours_are_warned_of_a_client_that_ends_unsafely(node, before, after, is_unsafe):
    check = endings_of(node)
    client(node, "neighbour")
    pid = client(node, "gone", **before())
    await check()
    node.machine.end_process(pid)
    await check()
    node.add_pod("gone", "claim", uid=uid_of("gone"), container_id="next", **after())
    await check()
    assert node.events.reasons() == [("neighbour", "MpsNeighbourEnded")] * is_unsafe
