"""The plugin and the controller are killed in each step of a suspension, on the real kubelet."""

import signal

import pytest

from gpu_sandbox import faults
from gpu_sandbox.hardware import processes
from tests.support import suspending
from tests.support.cluster import eventually
from tests.support.suspending import ON_GPU, ON_HOST, containers_of, reaches, state_of

pytestmark = [pytest.mark.slow, pytest.mark.minutes(2)]


def kill(cluster, name):
    cluster.sandbox.stop(name, signal.SIGKILL)
    cluster.sandbox.start(name)


@pytest.mark.parametrize("name", ["plugin-node-1", "controller"])
def test_a_kill_in_each_step_loses_nothing(cluster, name):
    suspending.begin(cluster, copy_time=0.5)
    sweep = suspending.start_suspendable(cluster, "sweep")

    def is_at(state):
        """The simulator counts a copy as done once it has begun, so this is seen in mid-copy."""
        on_gpu = filter(processes.is_on_gpu, cluster.machine().loads().values())
        if len(list(on_gpu)) > 1:
            pytest.fail("both pods are on the GPU")
        return state_of(cluster, sweep) == state

    cluster.create(suspending.urgent())
    eventually(lambda: is_at(ON_HOST))
    kill(cluster, name)
    eventually(lambda: is_at(ON_HOST) and len(cluster.machine().loads()) == 2, 120)
    kill(cluster, name)
    cluster.delete("pods", "urgent")
    eventually(lambda: not is_at(ON_HOST), 120)
    kill(cluster, name)
    eventually(lambda: is_at(ON_GPU))
    reaches(cluster, "sweep", "Resumed")
    assert containers_of(cluster.running("sweep")) == containers_of(sweep)


@pytest.mark.parametrize("fault", ["managed-memory", "restore-runs-out"])
def test_a_pod_that_the_driver_has_ruined_is_evicted(cluster, fault):
    suspending.begin(cluster)
    suspending.start_suspendable(cluster, "sweep")
    cluster.tamper()
    faults.inject(cluster.sandbox, "node-1", 0, fault, "")
    cluster.create(suspending.urgent())
    cluster.running("urgent")
    cluster.remove("urgent")
    cluster.event("sweep", "SuspendFailed")
    eventually(lambda: not cluster.pod_names())
