"""The real hook and the limiter, with a process that stands for each container."""

import asyncio
import contextlib
import json
import os

import pytest

from dra_driver.errors import NodeError
from dra_driver.plugin import limit_checks
from dra_driver.plugin.limit_checks import LimitChecks
from dra_driver.plugin.limiter import Limiter
from gpu_sandbox.hardware.cgroups import BACKENDS
from gpu_sandbox.stand_in import PluginError, start_container
from tests.support import make

GIB = 2**30
R615 = "615.21.04"


class Runtime:
    def __init__(self, node):
        self.node = node
        self.containers = []
        self.limiter = Limiter(node.host, node.node_pods, lambda: node.inventory, lambda: None)
        self.limit_checks = LimitChecks(
            node.host, None, node.node_pods, self.limiter, lambda: node.inventory, lambda: None
        )
        self.serving = asyncio.create_task(self.limiter.serve())

    async def start(self, name, *edits, cgroup=None):
        hooks = [h for e in edits for h in e["hooks"] if h["hookName"] == "createRuntime"]
        proc = self.node.machine.proc_root
        await asyncio.sleep(0)
        self.containers.append(await start_container(name, cgroup or f"/{name}", [], hooks, proc))

    def limits(self):
        found = self.node.machine.gpus()[0]["cgroup_limits"]
        return {cgroup: limit["hard"] / GIB for cgroup, limit in found.items()}

    async def audit(self):
        await self.limit_checks.check()
        return self.limit_checks.annotate(await self.node.scan()).hard_limits


NOT_STARTED = {"state": {"waiting": {}}}
on_both_backends = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture
def backend():
    return "dmem"


@pytest.fixture
async def runtime(node, backend):
    runtime = Runtime(await node.boot("l4:1", driver=R615, cgroup_backend=backend))
    yield runtime
    runtime.serving.cancel()
    for container in runtime.containers:
        with contextlib.suppress(ProcessLookupError):
            container.kill()
        await container.wait()


@on_both_backends
@pytest.mark.parametrize("spec", [make.mps(50, "4Gi"), make.sliced("4Gi")])
async def test_each_container_has_its_limit_before_it_starts(node, runtime, spec):
    edits = await node.prepare("uid", node.claim(spec))
    await asyncio.gather(runtime.start("a", edits), runtime.start("b", edits))
    assert runtime.limits() == {"/a": 4, "/b": 4}
    assert sorted(f.name for f in node.host.limits_folder.iterdir()) == [
        "a.json",
        "b.json",
        "doorbell",
    ]
    node.add_pod("pod", "claim", container_id="a")
    await runtime.audit()
    ((_, reason, message),) = node.events
    assert (reason, "holds container main to 4Gi" in message) == ("HardLimitSet", True)


def made_by_crun(machine):
    """The container's cgroup is below its scope, and nothing passes the driver's controller on."""
    for name in ("/", "/pod", "/pod/scope"):
        machine.cgroup(name).make("cpu memory")
    machine.cgroup("/pod/scope/container").make()
    return machine.cgroup("/pod/scope/container")


@on_both_backends
async def test_a_controller_that_the_runtime_left_out_is_enabled(node, runtime, backend):
    leaf = made_by_crun(node.machine)
    edits = await node.prepare("uid", node.claim(make.sliced("4Gi")))
    await runtime.start("a", edits, cgroup=leaf.name)
    assert (runtime.limits(), leaf.charged(backend).name) == ({leaf.name: 4}, leaf.name)


@pytest.mark.parametrize(("backend", "advice"), [("dmem", "RmMemacctMode=1"), ("misc", "runtime")])
async def test_a_container_is_refused_if_the_controller_cannot_reach_it(node, runtime, advice):
    leaf = made_by_crun(node.machine)
    leaf.parent.add_process(os.getpid())
    edits = await node.prepare("uid", node.claim(make.sliced("4Gi")))
    node.add_pod("pod", "claim", container_id="container")
    node.add_pod("other", "claim", container_id="elsewhere")
    with pytest.raises(PluginError, match="cannot be enabled"):
        await runtime.start("a", edits, cgroup=leaf.name)
    ((name, reason, message),) = node.events
    assert (name, reason, advice in message) == ("pod", "HardLimitRefused", True)
    assert runtime.limits() == {}


@pytest.mark.parametrize("backend", ["misc"])
async def test_an_ancestors_equal_limit_does_not_pass_for_the_containers_own(node, runtime):
    node.machine.set(0, cgroup_limits={"/pod": {"soft": 0, "hard": 4 * GIB}})
    edits = await node.prepare("uid", node.claim(make.sliced("4Gi")))
    await runtime.start("a", edits, cgroup="/pod/a")
    assert runtime.limits() == {"/pod": 4, "/pod/a": 4}


async def test_the_limit_covers_a_containers_clients_and_all_its_claims(node, runtime):
    several = node.claim(make.sliced("2Gi")).model_copy(
        update={"clients_per_container": {"gpu": 3}}
    )
    other = node.claim(make.sliced("1Gi"), name="other")
    await runtime.start("a", await node.prepare("one", several), await node.prepare("two", other))
    assert runtime.limits() == {"/a": 7}


async def test_a_container_waits_for_a_plugin_that_is_restarting(node, runtime):
    edits = await node.prepare("uid", node.claim(make.sliced("4Gi")))
    await runtime.start("a", edits)
    runtime.serving.cancel()
    starting = asyncio.create_task(runtime.start("b", edits))
    while not list(node.host.limits_folder.glob("*.reply")):
        assert not starting.done()
        await asyncio.sleep(0.01)
    assert runtime.limits() == {"/a": 4}
    runtime.serving = asyncio.create_task(runtime.limiter.serve())
    await starting
    assert runtime.limits() == {"/a": 4, "/b": 4}


@on_both_backends
async def test_a_limit_that_is_not_kept_stops_the_container_and_withdraws_hard_limits(
    node, runtime
):
    claim = node.claim(make.sliced("4Gi"))
    edits = await node.prepare("uid", claim)
    node.machine.set_fault("cgroup-limit-not-kept")
    pod = node.add_pod("pod", "claim", status=NOT_STARTED, ownerReferences=[make.owner()])
    with pytest.raises(PluginError, match="did not keep a memory limit of 4Gi"):
        await runtime.start("a", edits)
    ((_, reason, message),) = node.events
    assert (reason, "did not keep" in message) == ("HardLimitRefused", True)
    report = await runtime.audit()
    assert (report.unconfined_pods, "did not keep" in report.problem) == ((pod.metadata.uid,), True)
    assert not node.inventory.gpus[0].hard_limits
    with pytest.raises(NodeError, match="requires a hard limit, and this node has none now"):
        await node.prepare("uid", claim)


@pytest.mark.parametrize("owners", [[], [make.owner(controller=False)]])
async def test_a_pod_that_cannot_get_its_limit_stays_if_nothing_would_recreate_it(
    node, runtime, owners
):
    edits = await node.prepare("uid", node.claim(make.sliced("4Gi")))
    node.machine.set_fault("cgroup-limit-not-kept")
    node.add_pod("pod", "claim", status=NOT_STARTED, ownerReferences=owners)
    with pytest.raises(PluginError, match="did not keep a memory limit of 4Gi"):
        await runtime.start("a", edits)
    assert (await runtime.audit()).unconfined_pods == ()


async def test_a_share_that_only_prefers_the_limit_goes_on_under_mps_and_says_so(node, runtime):
    claim = node.claim(make.mps(50, "4Gi"))
    node.machine.set_fault("cgroup-v1")
    await node.scan()
    await runtime.start("a", await node.prepare("uid", claim))
    node.add_pod("pod", "claim", container_id="a")
    await runtime.limit_checks.check()
    assert node.events.reasons() == [("pod", "HardLimitNotSet")]
    node.machine.set_fault("cgroup-v1", present=False)
    report = await runtime.audit()
    assert (report.cooperative_claims, report.unconfined_pods) == (("team/claim",), ())


@on_both_backends
async def test_a_lifted_limit_is_set_again_and_one_that_cannot_be_gets_the_pod_evicted(
    node, runtime, monkeypatch
):
    monkeypatch.setattr(limit_checks, "_READ_BACK_SECONDS", 0)
    await runtime.start("a", await node.prepare("uid", node.claim(make.sliced("4Gi"))))
    pod = node.add_pod("pod", "claim", container_id="a")
    node.machine.set(0, cgroup_limits={})
    assert ((await runtime.audit()).unconfined_pods, runtime.limits()) == ((), {"/a": 4})
    node.machine.set(0, cgroup_limits={})
    node.machine.set_fault("cgroup-limit-not-kept")
    assert (await runtime.audit()).unconfined_pods == (pod.metadata.uid,)


async def test_a_container_whose_runtime_skipped_the_hook_is_evicted(node, runtime):
    await node.prepare("uid", node.claim(make.sliced("4Gi")))
    pod = node.add_pod("pod", "claim", container_id="a")
    assert (await runtime.audit()).unconfined_pods == (pod.metadata.uid,)


async def test_the_checkpoint_stores_a_preferred_limit_in_its_own_field(node, runtime):
    await node.prepare("uid", node.claim(make.mps(50, "4Gi")))
    stored = json.loads((node.folder / "plugin/checkpoint.json").read_text())
    (grant,) = stored["state"]["claims"]["uid"]["grants"]
    assert (stored["version"], grant["share"]["hardLimit"]) == (2, "Preferred")


@pytest.mark.parametrize(
    ("options", "problem"),
    [({}, None), ({"driver": R615, "flags": ["--hard-limits=false"]}, "sharing.hardLimits")],
)
async def test_other_nodes_offer_none_and_add_no_hook(node, options, problem):
    await node.boot("l4:1", **options)
    report = node.inventory.hard_limits
    assert problem in report.problem if problem else report is None
    assert (await node.prepare("uid", node.claim(make.mps(50, "4Gi"))))["hooks"] == []
