"""The recipe for Kueue, with its own program."""

import copy
import functools
import json

import pytest
from ruamel.yaml import YAML

from tests.controller.provisioning import cloud, programs
from tests.support import make, pods, webhooks
from tests.support.cluster import Cluster, eventually, need_real_kubelet
from tests.support.rest import ApiError

pytestmark = pytest.mark.upstream

# It insists on a certificate in /etc, so it gets an /etc of its own.
WITH_OWN_ETC = """
mount -t tmpfs none /etc && mkdir -p /etc/kueue/metrics && cp -r "$0" /etc/kueue/metrics/certs && exec "$@"
"""
QUEUED = {"kueue.x-k8s.io/queue-name": "gpus"}


def defaulting_hook(group, kind):
    rule = {"apiGroups": [group], "apiVersions": ["v1"], "resources": [f"{kind}s"]}
    return {
        "name": f"m{kind}.kb.io",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {"service": {"path": f"/mutate-{group}-v1-{kind}"}},
        "rules": [rule | {"operations": ["CREATE"]}],
    }


@pytest.fixture
def cluster(tmp_path):
    need_real_kubelet()
    with Cluster.up(tmp_path, gpus="a100-40gb:4") as cluster:
        sandbox, folder = cluster.sandbox, programs.kueue()
        cloud.add_crds(cluster, folder)
        config = cloud.recipe("kueue-configuration") | webhooks.server_settings(cluster, "kueue")
        config["integrations"] = {"frameworks": ["batch/job", "pod", "deployment"]}
        config["featureGates"] |= {"VisibilityOnDemand": False}
        (file := sandbox.folder / "cache/kueue.json").write_text(json.dumps(config))
        own_etc = ["unshare", "--mount", "sh", "-c", WITH_OWN_ETC, sandbox.folder / "tls"]
        command = ["/usr/bin/env", *own_etc, folder / "kueue", f"--config={file}"]
        sandbox.launch("kueue", command, {"KUBECONFIG": str(sandbox.kubeconfig)})
        kinds = (("batch", "job"), ("", "pod"), ("apps", "deployment"))
        hooks = [defaulting_hook(*kind) for kind in kinds]
        webhooks.register(cluster, "kueue", "MutatingWebhookConfiguration", hooks)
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
    names = [pod["metadata"]["name"] for pod in cluster.all_running(3)]
    limits = [cluster.seen_by(name)[0].get("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT") for name in names]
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

    check_what_kueue_cannot_count(cluster)
    assert counted(cluster)[0] == full
    check_that_the_annotation_counts_on_pods(cluster)


def queued(item):
    return item | {"metadata": item["metadata"] | {"labels": QUEUED}}


def check_what_kueue_cannot_count(cluster):
    one_line = make.asking(make.job("one-line", 1), "1")
    with pytest.raises(ApiError, match=r"Job one-line is in a Kueue queue.*ask for nvidia.com/gpu"):
        cluster.create(queued(one_line))

    # One that gets past that hook, as while the webhook is down, is never given a Workload.
    (ours,) = cluster.sandbox.get("validatingwebhookconfigurations")["items"]
    others = [hook for hook in ours["webhooks"] if not hook["name"].startswith("queue.")]
    path = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
    patch = functools.partial(
        cluster.call,
        "PATCH",
        f"{path}/{ours['metadata']['name']}",
        content_type="application/merge-patch+json",
    )
    patch({"webhooks": others})
    eventually(lambda: cluster.create(queued(one_line)))
    patch({"webhooks": ours["webhooks"]})
    eventually(lambda: "cannot count the annotation" in cluster.log("kueue"))
    assert cluster.get("jobs", "one-line")["spec"]["suspend"]

    cluster.create(make.template("own", make.devices(make.mps(10))))
    cluster.create(queued(make.job("configured", 1, templates=["own"])))
    eventually(
        lambda: "config is not supported" in json.dumps(cluster.sandbox.get("workloads", "-A"))
    )
    found = json.loads(cluster.attempt("kubectl", "gpu", "doctor", "-o", "json").stdout)["findings"]
    assert [f["problem"].split(":")[0] for f in found if f["check"] == "Kueue"] == [
        "Job batch/configured",
        "Job batch/one-line",
    ]
    cluster.patch("jobs", "one-line", {"spec": {"parallelism": 2}})


def check_that_the_annotation_counts_on_pods(cluster):
    cluster.run("kubectl", "delete", "jobs", "--all", "-n", cluster.namespace)
    cluster.delete("pods", grace=1)
    eventually(lambda: not cluster.list("pods"))
    default = {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "LocalQueue"}
    default["metadata"] = {"name": "default", "namespace": cluster.namespace}
    cloud.apply(cluster, default | {"spec": {"clusterQueue": "gpus"}})
    probe = ("create", "job", "probe", "--image=none", "--dry-run=server", "-o=json")
    eventually(lambda: "queue-name" in cluster.run("kubectl", *probe, "-n", cluster.namespace))
    with pytest.raises(ApiError, match="Job defaulted is in a Kueue queue"):
        cluster.create(make.asking(make.job("defaulted", 1), "1"))

    cluster.create(make.asking(make.deployment("sized", 2), "small"))
    cluster.create(make.asking(make.pod("whole"), "1"))
    cluster.all_running(3)
    cluster.create(make.asking(make.pod("next"), "1"))
    eventually(lambda: counted(cluster) == ({"gpu-small": "2", "nvidia.com/gpu": "1"}, 1))
    assert len(pods.allocated(cluster)) == 3
    cluster.remove("whole")
    cluster.running("next")
