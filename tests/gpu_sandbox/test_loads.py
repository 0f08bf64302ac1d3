"""A pod's annotation gives it a simulated CUDA process, under either kubelet."""

import json
import sys

import pytest

from gpu_sandbox.hardware import processes
from gpu_sandbox.loads import LOAD
from tests.support import make
from tests.support.cluster import Cluster, eventually

MIB = 2**20
# These run where the plugin does, and see what it would.
CALL = """
import ctypes, sys
cuda = ctypes.CDLL("libcuda.so.1")
cuda.cuInit(0)
print([getattr(cuda, f"cuCheckpointProcess{s}")(int(sys.argv[1]), None) for s in sys.argv[2:]])
"""
READ = """
import pathlib, re, sys
machine = pathlib.Path(sys.argv[1])
cgroup = re.search("(?m)^([0-9]+:memory|0:):/(.*)", (machine / f"proc/{sys.argv[2]}/cgroup").read_text())
folder, names = machine / "sys/fs/cgroup" / cgroup[2], ("memory.max", "memory.current", "cpu.stat")
print([int((folder / name).read_text().split()[-1]) for name in names])
"""


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    with Cluster.up(tmp_path_factory.mktemp("loads"), gpus="t4:1", stand_in=True) as cluster:
        yield cluster


@pytest.fixture(params=["one_node", pytest.param("stand_in", marks=pytest.mark.slow)])
def either(request):
    with request.getfixturevalue(request.param).test() as cluster:
        yield cluster


def start(cluster, load):
    pod = make.asking(make.pod("pod", limits={"memory": "1Gi"}, restartPolicy="Never"), "1")
    cluster.create(make.noted(pod, {LOAD: load}))
    return cluster.running("pod")["metadata"]["uid"]


def annotate(cluster, load):
    cluster.patch("pods", "pod", {"metadata": {"annotations": {LOAD: load}}})


def process_with(cluster, uid, **wanted):
    def check():
        process = cluster.machine().loads().get(uid, {})
        assert {name: process.get(name) for name in wanted} == wanted
        return process

    return eventually(check)


def on_the_node(cluster, script, *arguments):
    machine = cluster.machine()
    variables = machine.environment | {
        "LD_LIBRARY_PATH": next(machine.driver_root.glob("usr/lib/*"))
    }
    settings = [f"{name}={value}" for name, value in variables.items()]
    command = ["env", *settings, sys.executable, "-c", script, *map(str, arguments)]
    entering = ["nsenter", "--target=1", "--cgroup"] if cluster.sandbox.isolated else []
    return json.loads(cluster.run(*entering, *command))


def test_a_load_follows_its_annotation_and_a_bad_one_changes_nothing(either):
    uid = start(either, "8000,25")
    pid = process_with(either, uid, mib=8000, busy=25)["pid"]
    annotate(either, "500,0")
    process_with(either, uid, pid=pid, mib=500, busy=0)

    def said():
        return " ".join(message for _, reason, message in either.warnings() if reason == "BadLoad")

    annotate(either, "a lot")
    eventually(lambda: "'a lot' is ignored: write MIB,PERCENT" in said())
    annotate(either, "900000,5")
    eventually(lambda: "'900000,5' is ignored: the pod's GPU has" in said())
    process_with(either, uid, pid=pid, mib=500, busy=0)
    annotate(either, None)
    eventually(lambda: not either.machine().loads())
    annotate(either, "100,100")
    process_with(either, uid, mib=100, busy=100)
    either.remove("pod")
    eventually(lambda: not either.machine().loads())


def test_a_loads_copy_is_charged_to_its_container_and_kills_it_past_the_limit(either):
    machine = either.machine()
    uid = start(either, "600,0")
    pid = process_with(either, uid, mib=600)["pid"]
    machine.set_node(copy_time_scale=0)
    try:
        limit, used, _ = on_the_node(either, READ, machine.folder, pid)
        assert (limit, used < 100 * MIB) == (1024 * MIB, True)
        assert on_the_node(either, CALL, pid, "Lock", "Checkpoint") == [0, 0]
        _, used, microseconds = on_the_node(either, READ, machine.folder, pid)
        assert 600 * MIB < used < 700 * MIB

        annotate(either, "2000,50")
        asleep = process_with(either, uid, mib=600, busy=50)
        assert processes.busy_percent(asleep) == 0
        eventually(lambda: on_the_node(either, READ, machine.folder, pid)[2] > microseconds + 2e5)
        steps = ("Restore", "Unlock", "Lock", "Checkpoint")
        assert on_the_node(either, CALL, pid, *steps) == [0, 0, 0, 304]
    finally:
        machine.set_node(copy_time_scale=1)
    eventually(lambda: either.get("pods", "pod")["status"]["phase"] == "Failed")
    (container,) = either.get("pods", "pod")["status"]["containerStatuses"]
    assert container["state"]["terminated"]["exitCode"] == 137
