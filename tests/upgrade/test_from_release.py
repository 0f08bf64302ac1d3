"""Releases from this repository's history are upgraded in place and rolled back."""

import io
import json
import re
import shlex
import subprocess
import sys
import tarfile
from typing import NamedTuple

import pytest

from dra_driver import checkpoint
from gpu_core import VERSION
from gpu_sandbox import driver, driver_image, real_node
from tests.controller.placement.world import World
from tests.support import hardware, make
from tests.support.cluster import ROOT, Cluster, eventually, need_real_kubelet

# It may build two images.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.minutes(3)]
DRIVER = "gpu-dra-driver"
SPECS = {
    "whole": None,
    "mps": make.mps(50, "4Gi"),
    "mig": make.mig("1g.10gb"),
    "seat": make.seats(2, "Long"),
    "cgpu": make.cgpu("4Gi"),
}


class Release(NamedTuple):
    version: str
    commit: str
    certificate_secret: str


# Those from which CHANGELOG.md promises a direct upgrade.
RELEASES = [
    pytest.param(Release("0.1.0", "2e9c2c0", "webhook"), marks=pytest.mark.nightly),
    Release("0.2.0", "7068bdb", "certificate"),
]


@pytest.fixture(params=RELEASES, ids=lambda release: release.version)
def release(request):
    return request.param


def tree_of(commit, folder):
    done = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    assert done.returncode == 0, f"this test needs a clone that has commit {commit}: {done.stderr}"
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder / commit, filter="data")
    return folder / commit


def follow_readme(sandbox, tree, verb, *more):
    """Runs the README's `helm VERB`, with the image under the name that its block builds.

    Only `docker` is replaced, as the sandbox has its own builder and no registry.
    """
    blocks = re.findall(r"```sh\n(.*?)```", (tree / "README.md").read_text(), re.DOTALL)
    (block,) = (block.replace("\\\n", "") for block in blocks if f"\nhelm {verb} " in block)
    (image,) = re.findall(r"^docker build -t (\S+)", block, re.MULTILINE)
    real_node.ctr(sandbox, "images", "import", driver_image.build(tree))
    real_node.ctr(sandbox, "images", "tag", driver_image.NAME, image)
    (command,) = re.findall(rf"^helm {verb} .*", block, re.MULTILINE)
    sandbox.run("sh", "-c", f'cd "$0" && {command} {shlex.join(more)}', tree)


@pytest.fixture
def cluster(release, tmp_path, monkeypatch):
    def install_by_readme(sandbox, chart, settings, archive):
        values = json.loads(driver.values_file(sandbox).read_text())
        del values["image"]
        (file := tmp_path / "hardware.json").write_text(json.dumps(values))
        more = (f"--values={file}", *(f"--set={setting}" for setting in settings))
        # The manual of 0.1.0 has users set this value, and Helm carries it into every upgrade.
        follow_readme(sandbox, released, "install", "--set=mps.upgrade=true", *more)

    need_real_kubelet()
    released = tree_of(release.commit, tmp_path)
    monkeypatch.setattr(driver, "helm_install", install_by_readme)
    options = {
        "tree": released,
        "gpus": "h100:5",
        "cgpu_policy": 2,
        "settings": ["cgpu.mixStrategies=true"],
    }
    with (
        Cluster.up(tmp_path / "sandbox", helm=True, stock=True, **options) as cluster,
        cluster.test(),
    ):
        yield cluster


@pytest.mark.parametrize(
    ("spec", "limit"), [(make.mps(50, "4Gi"), "Preferred"), (make.sliced("4Gi"), "Required")]
)
def test_a_hard_limit_outlasts_a_checkpoint_that_the_release_reads_and_writes_again(
    release, tmp_path, spec, limit
):
    node = hardware.inventory([hardware.gpu("l4", hard_limits=True)])
    claim = checkpoint.PreparedClaim(namespace="team", name="c", grants=World(node).ask(spec))
    state = checkpoint.State(claims={"uid": claim})
    code = (
        "import sys; from dra_driver.checkpoint import decode, encode;"
        "state = decode(sys.stdin.buffer.read());"
        "print(state.claims['uid'].grants[0].share.hard_limit, encode(state))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=tree_of(release.commit, tmp_path),
        input=checkpoint.encode(state),
        capture_output=True,
        text=True,
    )
    read_as, _, written = done.stdout.partition(" ")
    assert read_as == limit, done.stderr
    assert checkpoint.decode(written.encode()) == state


def driver_pods(cluster, components):
    return cluster.list(
        "pods",
        DRIVER,
        f"labelSelector=app.kubernetes.io/component in ({components})".replace(" ", "+"),
    )


def tags(cluster, components):
    images = (pod["spec"]["containers"][0]["image"] for pod in driver_pods(cluster, components))
    return [image.rpartition(":")[2] for image in images]


def wait_for(cluster, tag):
    """Returns once only pods of that image serve."""

    def settled():
        assert tags(cluster, "controller,plugin") == [tag] * 3
        (plugin,) = driver_pods(cluster, "plugin")
        return plugin["metadata"]["name"] in cluster.inventory()["usagePath"]

    eventually(settled, 120)


def test_upgrade_and_rollback_restart_nothing_and_each_frees_the_others_claims(release, cluster):
    secret = f"{DRIVER}-{release.certificate_secret}"

    def untouched():
        pods = [cluster.get("pods", name) for name in SPECS] + driver_pods(cluster, "mps")
        statuses = [pod["status"]["containerStatuses"][0] for pod in pods]
        assert all("running" in status["state"] for status in statuses)
        return {
            "containers": [(status["containerID"], status["restartCount"]) for status in statuses],
            "daemons": cluster.machine().mps_daemon_pids(),
            "gpus": cluster.machine().gpus(),
            "grants": [cluster.grants(name) for name in SPECS],
            "slices": [item["metadata"]["uid"] for item in cluster.list("resourceslices")],
            "certificate": cluster.get("secrets", secret, DRIVER)["data"],
        }

    def uses(memory):
        status = cluster.budget_status("team")
        assert status.get("used", {}).get("memory") == memory
        return True

    cluster.add_for_test(make.budget("team", [cluster.namespace], "80Gi", "200Gi"))
    for name, spec in SPECS.items():
        cluster.start(name, spec)
    cluster.all_running(len(SPECS))
    # The whole GPU costs 80Gi, MPS and the seat 40Gi each, and MIG 10Gi. cGPU's real cap is 4130Mi.
    used_mib = 170 * 1024 + 4130
    eventually(lambda: uses(f"{used_mib}Mi"))
    before = untouched()
    assert len(before["daemons"]) == 1

    follow_readme(cluster.sandbox, ROOT, "upgrade")
    wait_for(cluster, VERSION)
    assert untouched() == before
    cluster.create(make.asking(make.pod("newer"), "1Gi"))
    cluster.running("newer")
    eventually(lambda: uses(f"{used_mib + 1024}Mi"))
    cluster.start("past-the-limit")
    cluster.waiting("past-the-limit", "BudgetLimit")
    cluster.remove("past-the-limit")
    assert "the MPS pod is outdated" in cluster.attempt("kubectl", "gpu", "doctor").stdout

    cluster.run("helm", "rollback", DRIVER, f"--namespace={DRIVER}", "--wait")
    wait_for(cluster, release.version)
    cluster.remove("newer")
    eventually(lambda: len(cluster.leftovers("node-1")["claims"]) == len(SPECS))
    assert untouched() == before

    chart = ROOT / "deploy/helm" / DRIVER
    again = ("helm", "upgrade", DRIVER, chart, f"--namespace={DRIVER}", "--wait")
    if release.version == "0.1.0":
        # This flag keeps the old chart's defaults too, and so lacks the values that are new.
        assert "missing property" in cluster.attempt(*again, "--reuse-values").stderr
    cluster.run(*again, "--reset-then-reuse-values")
    wait_for(cluster, VERSION)
    assert untouched() == before
    cluster.remove(*SPECS)
    eventually(lambda: not cluster.list("resourceclaims"))
    eventually(lambda: tags(cluster, "mps") == [VERSION])
    cluster.start("last", make.mps(10))
    cluster.running("last")
