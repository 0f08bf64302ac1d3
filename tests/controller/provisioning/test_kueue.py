"""The recipe for Kueue, with its own program."""

import copy
import json

import pytest
from ruamel.yaml import YAML

from tests.controller.provisioning import cloud, programs
from tests.support import make
from tests.support.cluster import Cluster, eventually, need_real_kubelet

pytestmark = pytest.mark.upstream

# It insists on a certificate in /etc, so it gets an /etc of its own.
WITH_OWN_ETC = """
mount -t tmpfs none /etc && mkdir -p /etc/kueue/metrics && cp -r "$0" /etc/kueue/metrics/certs && exec "$@"
"""


@pytest.fixture
def cluster(tmp_path):
    need_real_kubelet()
    with Cluster.up(tmp_path, gpus="a100-40gb:4") as cluster:
        sandbox, folder = cluster.sandbox, programs.kueue()
        cloud.add_crds(cluster, folder)
        config = cloud.recipe("kueue-configuration") | {
            "internalCertManagement": {"enable": False},
            "leaderElection": {"leaderElect": False},
            "webhook": {"host": "127.0.0.1", "certDir": str(sandbox.folder / "tls")},
            "metrics": {"bindAddress": "0"},
            "health": {"healthProbeBindAddress": "0"},
            "integrations": {"frameworks": ["batch/job"]},
        }
        config["featureGates"] |= {"VisibilityOnDemand": False}
        (file := sandbox.folder / "cache/kueue.json").write_text(json.dumps(config))
        own_etc = ["unshare", "--mount", "sh", "-c", WITH_OWN_ETC, sandbox.folder / "tls"]
        command = ["/usr/bin/env", *own_etc, folder / "kueue", f"--config={file}"]
        sandbox.launch("kueue", command, {"KUBECONFIG": str(sandbox.kubeconfig)})
        with cluster.test():
            yield cluster


def counted(cluster):
    status = cluster.sandbox.get("clusterqueue", "gpus").get("status", {})
    usage = {r["name"]: r["total"] for f in status.get("flavorsUsage", ()) for r in f["resources"]}
    return usage, status.get("pendingWorkloads")


def renamed(job, name):
    job = copy.deepcopy(job)
    job["metadata"]["name"] = name
    job["spec"] |= {"parallelism": 1, "completions": 1}
    return job


def test_admitted_jobs_run_and_are_counted_as_the_recipe_says(cluster):
    cluster.add_sizes()
    text = (cloud.RECIPES / "kueue.yaml").read_text()
    (cluster.namespace,) = cluster.apply(text)
    pods = [pod["metadata"]["name"] for pod in cluster.all_running(3)]
    limits = [cluster.seen_by(name)[0].get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT") for name in pods]
    assert limits == ["0=4096M", "0=4096M", None]
    full = {"gpu-small": "2", "nvidia.com/gpu": "1"}
    eventually(lambda: counted(cluster) == (full, 0))

    # Two GPUs are idle, so only Kueue's quota keeps these back.
    *_, shares, whole = YAML(typ="safe").load_all(text)
    cluster.create(renamed(shares, "more-shares"), renamed(whole, "more-whole"))
    eventually(lambda: counted(cluster) == (full, 2))
    assert len(cluster.list("pods")) == 3
    cluster.run("kubectl", "delete", "job", "whole", "-n", cluster.namespace)
    eventually(lambda: counted(cluster) == (full, 1))
    (admitted,) = eventually(
        lambda: cluster.list("pods", None, "labelSelector=job-name=more-whole")
    )
    cluster.running(admitted["metadata"]["name"])

    # What the recipe warns of: the annotation passes the quota, and parameters in a template never do.
    def queued(job):
        job["metadata"]["labels"] = shares["metadata"]["labels"]
        job["spec"]["suspend"] = True
        return job

    cluster.create(queued(make.asking(make.job("one-line", 1), "1")))
    cluster.create(make.template("own", make.devices(make.mps(10))))
    cluster.create(queued(make.job("configured", 1, templates=["own"])))
    (free,) = eventually(lambda: cluster.list("pods", None, "labelSelector=job-name=one-line"))
    cluster.running(free["metadata"]["name"])
    assert counted(cluster)[0] == full
    eventually(
        lambda: "config is not supported" in json.dumps(cluster.sandbox.get("workloads", "-A"))
    )
    found = json.loads(cluster.attempt("kubectl", "gpu", "doctor", "-o", "json").stdout)["findings"]
    assert [f["problem"].split(":")[0] for f in found if f["check"] == "Kueue"] == [
        "Job batch/configured",
        "Job batch/one-line",
    ]
