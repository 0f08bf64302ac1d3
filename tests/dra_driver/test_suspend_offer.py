"""A node offers suspending only on GPUs of a model on which it has proved it."""

import os
import time
import types

import anyio
import pytest

from dra_driver.gpu.cuda_checkpoint import CudaNotSupportedError, NoCheckpointCallsError
from dra_driver.plugin import suspend_offer
from dra_driver.plugin.usage_meter import UsageMeter
from gpu_core import names
from gpu_core.api.inventory import GpuNode, Suspending
from tests.support import make
from tests.support.checkpoints import R580, children_of, until
from tests.support.cluster import eventually

ASKING = {names.PROVE_SUSPENDING: "true"}
RESTORE = "cuCheckpointProcessRestore"


class Offer:
    """The plugin's offer on a test's node. It counts the proofs that were begun."""

    def __init__(self, node, monkeypatch):
        self.node, self.annotations, self.spec = node, dict(ASKING), {}
        self.proved_on, self.seconds_later = [], 0
        on = suspend_offer.suspending.Proof.on

        def counted(host, uuid):
            self.proved_on.append(self.uuids.index(uuid))
            return on(host, uuid)

        monkeypatch.setattr(suspend_offer.suspending.Proof, "on", counted)
        clock = types.SimpleNamespace(time=lambda: time.time() + self.seconds_later)
        monkeypatch.setattr(suspend_offer, "time", clock)

    async def boot(self, gpus="l4", driver=R580):
        await self.node.boot(gpus, mps=False, driver=driver)
        self.node.machine.set_node(copy_time_scale=0)
        self.uuids = tuple(gpu.uuid for gpu in self.node.inventory.gpus)
        self._make()

    async def restart(self):
        await self.node.restart()
        self._make()

    def _make(self):
        node = self.node
        self.offer = suspend_offer.SuspendOffer(
            node.host,
            node.pods,
            self._gpu_node,
            lambda: node.inventory,
            node.preparer.holding,
            lambda: None,
        )

    def _gpu_node(self):
        metadata = {"name": "node-0", "annotations": self.annotations}
        return GpuNode.model_validate({"metadata": metadata, "spec": self.spec})

    @property
    def published(self):
        return self.offer.annotate(self.node.inventory).suspending

    async def check(self):
        await self.offer.check()
        return self.published

    async def hang(self, tasks):
        """Starts a proof, and returns once its process is on GPU 0, where it will stay."""
        self.node.machine.set(0, hanging_call="cuCheckpointProcessCheckpoint")
        tasks.start_soon(self.offer.check)
        await until(lambda: self.node.processes(0))


@pytest.fixture
def offer(node, monkeypatch):
    return Offer(node, monkeypatch)


async def test_nothing_is_proved_or_said_until_something_asks(offer, node):
    offer.annotations = {}
    await offer.boot()
    node.add_pod("opts-out", "claim", annotations={names.SUSPEND: "false"})
    await offer.offer.before_prepare(node.claim())
    assert (await offer.check(), offer.proved_on) == (None, [])
    node.add_pod("asks", "claim", annotations={names.SUSPEND: "true"})
    assert await offer.check() == Suspending(proved=offer.uuids)


async def test_one_proof_serves_its_model_and_outlasts_a_restart(offer, node):
    await offer.boot("l4:3,t4:1")
    await node.prepare("uid", node.claim(make.on_index(0)))
    for index in (1, 3):
        node.machine.add_process(index, 100, None)
    for _ in range(2):
        published = await offer.check()
        assert (published.proved, published.failed, offer.proved_on) == (offer.uuids[:3], None, [2])
        assert published.problem.startswith("Tesla T4: it is not proved yet")
        await offer.restart()


@pytest.mark.slow
async def test_a_new_driver_or_cleared_faults_void_the_proof(offer, node):
    await offer.boot()
    await offer.check()
    node.machine.install_driver("595.45.04")
    await offer.restart()
    assert (offer.published.proved, (await offer.check()).proved) == ((), offer.uuids)
    await node.monitor.scan()
    node.monitor.clear_faults(f"now {offer.uuids[0]}")
    assert (offer.published.proved, (await offer.check()).proved) == ((), offer.uuids)


@pytest.mark.parametrize(
    ("gpus", "driver", "words"),
    [
        ("l4", "575.57.08", "it needs driver R580 or later, and this is 575.57.08"),
        ("a100-40gb+mig", R580, "the GPU is in MIG mode"),
    ],
)
async def test_where_it_cannot_work_it_is_not_tried(offer, gpus, driver, words):
    await offer.boot(gpus, driver)
    published = await offer.check()
    assert (published.proved, published.failed, offer.proved_on) == ((), None, [])
    assert words in published.problem


async def test_models_are_proved_in_turn_and_share_the_words_for_one_problem(offer, node):
    await offer.boot("l4,t4")
    async with anyio.create_task_group() as tasks:
        await offer.hang(tasks)
        assert offer.proved_on == [0]
        assert offer.published.problem.startswith("NVIDIA L4, Tesla T4: it is not proved yet")
        tasks.cancel_scope.cancel()


async def test_a_cordoned_gpu_is_left_alone_and_too_little_ram_only_puts_it_off(offer, node):
    await offer.boot()
    offer.spec = {"cordonedGpus": offer.uuids}
    assert ((await offer.check()).proved, offer.proved_on) == ((), [])
    offer.spec = {}
    node.machine.set_node(ram_mib=5000)
    published = await offer.check()
    assert (published.proved, published.failed) == ((), None)
    assert "of free RAM" in published.problem
    node.machine.set_node(ram_mib=5200)  # enough for a smaller pattern
    assert (await offer.check()).proved == offer.uuids


@pytest.mark.slow
async def test_a_changed_byte_is_reported_and_tried_again_ever_more_rarely(offer, node):
    await offer.boot("l4:2")
    node.machine.set_fault("restore-corrupts")
    published = await offer.check()
    assert (published.proved, published.failed) == ((), True)
    assert "failed on node-0/0: the memory came back changed, first at byte" in published.problem
    await offer.restart()
    assert (await offer.check(), offer.proved_on) == (published, [0])
    for pauses, expected in ((1, [0, 1]), (2, [0, 1])):
        offer.seconds_later = pauses * suspend_offer.FIRST_PAUSE_SECONDS
        assert ((await offer.check()).proved, offer.proved_on) == ((), expected)
    node.machine.set_fault("restore-corrupts", present=False)
    offer.seconds_later = 3 * suspend_offer.FIRST_PAUSE_SECONDS
    assert await offer.check() == Suspending(proved=offer.uuids)


async def test_a_hang_is_reported_leaves_no_process_and_fails_no_prepare(offer, node, monkeypatch):
    monkeypatch.setattr(suspend_offer, "PROOF_SECONDS", 2)
    await offer.boot()
    before, claim = children_of(os.getpid()), node.claim()
    node.machine.set(0, hanging_call=RESTORE)
    await offer.offer.before_prepare(claim)
    assert (offer.published.proved, offer.published.failed) == ((), True)
    assert offer.published.problem.endswith("after 2 s")
    await node.prepare("uid", claim)
    assert await node.processes(0) == []
    await until(lambda: children_of(os.getpid()) <= before)


async def test_its_memory_is_not_unowned_and_a_claim_waits_for_it(offer, node):
    await offer.boot()
    meter = UsageMeter(node.host, node.node_pods, lambda: node.inventory, lambda: None)
    async with anyio.create_task_group() as tasks:
        await offer.hang(tasks)
        tasks.start_soon(node.prepare, "uid", node.claim())
        await meter.measure()
        assert meter.annotate(node.inventory) == node.inventory
        assert (meter.usage.gpus[0].unowned, node.host.checkpoint.state.claims) == ({}, {})
        assert (offer.published.proved, offer.published.failed) == ((), None)
        node.machine.repair(0)
    assert offer.published.proved == offer.uuids
    assert node.host.checkpoint.state.claims["uid"].ready


@pytest.mark.slow
async def test_a_proof_during_which_the_plugin_ends_is_repeated_at_once_only_once(offer, node):
    await offer.boot()
    stored = node.folder / "plugin/checkpoint.json"
    for _ in range(2):
        async with anyio.create_task_group() as tasks:
            await offer.hang(tasks)
            as_a_crash_leaves_it = stored.read_bytes()
            tasks.cancel_scope.cancel()
        stored.write_bytes(as_a_crash_leaves_it)
        await offer.restart()
    assert (await offer.check()).problem.endswith("the plugin ended during the proof")
    assert offer.proved_on == [0, 0]


@pytest.mark.slow
async def test_a_pods_failure_withdraws_the_offer_only_if_the_node_is_at_fault(offer, node):
    await offer.boot()
    offered, (uuid,) = await offer.check(), offer.uuids
    managed_memory = CudaNotSupportedError("CUDA_ERROR_NOT_SUPPORTED", 801)
    offer.offer.note_failure(uuid, managed_memory)
    assert (offer.published, await offer.check(), await offer.check()) == (offered,) * 3
    assert offer.proved_on == [0, 0]

    node.machine.fail_call(0, RESTORE)
    offer.offer.note_failure(uuid, managed_memory)
    assert (offer.published, (await offer.check()).proved) == (offered, ())
    assert RESTORE in offer.published.problem


@pytest.mark.slow
async def test_a_driver_that_has_lost_the_calls_withdraws_it_at_once(offer):
    await offer.boot()
    await offer.check()
    offer.offer.note_failure(offer.uuids[0], NoCheckpointCallsError("it has no such call"))
    assert offer.published == Suspending(problem="NVIDIA L4: it has no such call", failed=True)


def start_asking(cluster):
    cluster.create(make.template("whole", make.devices()))
    cluster.create(make.noted(make.pod("asks", ["whole"]), {names.SUSPEND: "true"}))
    cluster.running("asks")


@pytest.mark.slow
def test_a_node_with_one_gpu_proves_it_before_the_first_pod_that_asks(cluster):
    cluster.use_gpus("l4", driver_version=R580, prepare=lambda m: m.set_node(copy_time_scale=0))
    cluster.start("plain")
    cluster.running("plain")
    cluster.remove("plain")
    cluster.assert_clean()
    assert "suspending" not in cluster.inventory()
    assert "proof of suspending" not in cluster.log("plugin-node-1")
    start_asking(cluster)
    proved = {"proved": [cluster.inventory()["gpus"][0]["uuid"]]}
    eventually(lambda: cluster.inventory().get("suspending") == proved)


@pytest.mark.slow
def test_a_pod_starts_though_the_proof_fails_and_doctor_says_why(cluster):
    cluster.use_gpus("l4", driver_version=R580, prepare=lambda m: m.set_fault("restore-corrupts"))
    start_asking(cluster)
    eventually(lambda: cluster.inventory().get("suspending", {}).get("failed"))
    assert cluster.inventory()["suspending"]["proved"] == []
    said = " ".join(cluster.attempt("kubectl", "gpu", "doctor").stdout.split())
    assert "warn suspending: NVIDIA L4: the proof failed on node-1/0: the memory came back" in said


@pytest.mark.nightly
def test_a_proof_that_hangs_does_not_fail_the_prepare(cluster):
    cluster.use_gpus("l4", driver_version=R580, prepare=lambda m: m.set(0, hanging_call=RESTORE))
    start_asking(cluster)
    eventually(lambda: cluster.inventory().get("suspending", {}).get("failed"))
    assert cluster.inventory()["suspending"]["problem"].endswith("after 20 s")
    assert not cluster.inventory()["gpus"][0]["unownedMib"]
    assert "prepare failed" not in cluster.log("plugin-node-1")
    assert "FailedPrepareDynamicResources" not in str(cluster.events("asks"))
