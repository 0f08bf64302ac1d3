"""The released version, from this repository's history, is upgraded in place and rolled back."""

import io
import subprocess
import sys
import tarfile

import pytest

from dra_driver import checkpoint
from gpu_sandbox import driver_image, real_node, sources
from tests.placement.world import World
from tests.support import hardware, make, release
from tests.support.cluster import ROOT, Cluster, eventually, need_real_kubelet

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]  # it may build two images
RELEASED = "1ff4365"
DRIVER = "gpu-dra-driver"
SPECS = {
    "whole": None,
    "mps": make.mps(50, "4Gi"),
    "mig": make.mig("1g.10gb"),
    "seat": make.seats(2, "Long"),
    "cgpu": make.cgpu("4Gi"),
}


@pytest.fixture
def released(tmp_path):
    done = subprocess.run(["git", "-C", ROOT, "archive", RELEASED], capture_output=True)
    assert done.returncode == 0, (
        f"this test needs a clone that has commit {RELEASED}: {done.stderr}"
    )
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(tmp_path / "released", filter="data")
    return tmp_path / "released"


@pytest.fixture
def cluster(tmp_path, released):
    need_real_kubelet()
    options = {
        "tree": released,
        "gpus": "h100:5",
        "cgpu_policy": 2,
        "settings": ["cgpu.mixStrategies=true"],
        # With binding conditions, no pod of the released version is ever bound.
        "gates": ["DRADeviceBindingConditions=false"] if release.minor() >= 36 else [],
    }
    with (
        Cluster.up(tmp_path / "sandbox", helm=True, stock=True, **options) as cluster,
        cluster.test(),
    ):
        yield cluster


def test_the_release_reads_a_preferred_hard_limit_and_never_guesses_at_a_required_one(released):
    def read_by_release(spec):
        node = hardware.inventory([hardware.gpu("l4", hard_limits=True)])
        claim = checkpoint.PreparedClaim(namespace="team", name="c", grants=World(node).ask(spec))
        assert claim.grants[0].share.hard_limit
        code = (
            "import sys; from dra_driver.checkpoint import decode;"
            "print(decode(sys.stdin.buffer.read()).claims['uid'].grants[0].describe())"
        )
        stored = checkpoint.encode(checkpoint.State(claims={"uid": claim}))
        command = [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=released, input=stored, capture_output=True, text=True)
        return done.stdout + done.stderr

    assert read_by_release(make.mps(50, "4Gi")).endswith("MPS 50% 4Gi\n")
    assert "from a later release" in read_by_release(make.sliced("4Gi"))


def driver_pods(cluster, components):
    return cluster.list(
        "pods",
        DRIVER,
        f"labelSelector=app.kubernetes.io/component in ({components})".replace(" ", "+"),
    )


def move_to(cluster, tag, *helm_words):
    """Returns once only pods of that image serve."""
    cluster.run("helm", *helm_words, f"--namespace={DRIVER}", "--wait")

    def settled():
        pods = driver_pods(cluster, "controller,plugin")
        assert [pod["spec"]["containers"][0]["image"].rpartition(":")[2] for pod in pods] == [
            tag
        ] * 3
        (plugin,) = driver_pods(cluster, "plugin")
        return plugin["metadata"]["name"] in cluster.inventory()["usagePath"]

    eventually(settled, 120)


def test_upgrade_and_rollback_restart_nothing_and_each_frees_the_others_claims(cluster):
    def untouched():
        pods = [cluster.get("pods", name) for name in SPECS] + driver_pods(cluster, "mps")
        statuses = [pod["status"]["containerStatuses"][0] for pod in pods]
        assert all("running" in status["state"] for status in statuses)
        return {
            "containers": [(status["containerID"], status["restartCount"]) for status in statuses],
            "daemons": cluster.machine().mps_daemon_pids(),
            "gpus": cluster.machine().gpus(),
            "grants": [cluster.grants(name) for name in SPECS],
        }

    def slices():
        return [item["metadata"]["uid"] for item in cluster.list("resourceslices")]

    for name, spec in SPECS.items():
        cluster.start(name, spec)
    cluster.all_running(len(SPECS))
    before, published = untouched(), slices()
    assert len(before["daemons"]) == 1

    current = driver_image.NAME.replace(":sandbox", ":current")
    real_node.ctr(cluster.sandbox, "images", "tag", driver_image.NAME, f"{driver_image.NAME}-old")
    real_node.ctr(cluster.sandbox, "images", "import", driver_image.build())
    real_node.ctr(cluster.sandbox, "images", "tag", driver_image.NAME, current)
    # Both archives use one name, which must mean the released image again for the rollback.
    real_node.ctr(
        cluster.sandbox, "images", "tag", "--force", f"{driver_image.NAME}-old", driver_image.NAME
    )
    upgrade = ("upgrade", DRIVER, sources.CHART, "--reuse-values", "--set=image.tag=current")

    move_to(cluster, "current", *upgrade)
    assert (untouched(), slices()) == (before, published)
    cluster.start("newer", make.mps(20, "1Gi"))
    cluster.running("newer")

    move_to(cluster, "sandbox", "rollback", DRIVER)
    (plugin,) = driver_pods(cluster, "plugin")
    assert "handover.py" not in cluster.shell(
        plugin["metadata"]["name"], "ls /opt/driver/lib/*/*/dra_driver/plugin", DRIVER
    )
    cluster.remove("newer")
    eventually(lambda: len(cluster.leftovers("node-1")["claims"]) == len(SPECS))
    assert untouched() == before

    move_to(cluster, "current", *upgrade)
    assert untouched() == before
    cluster.remove(*SPECS)
    eventually(lambda: not cluster.list("resourceclaims"))
    cluster.assert_clean()
