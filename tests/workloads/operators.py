"""Runs the real controllers of JobSet and LeaderWorkerSet, with their webhooks, on loopback."""

import json

from ruamel.yaml import YAML

from tests.controller.provisioning import cloud
from tests.support import webhooks
from tests.workloads import programs


def _start(cluster, name, program, pod_label):
    sandbox, manifests = cluster.sandbox, program.parent / "manifests"
    cloud.add_crds(cluster, program.parent, "*.x-k8s.io_*.yaml")
    config = {"apiVersion": f"config.{name}.x-k8s.io/v1alpha1", "kind": "Configuration"}
    config |= webhooks.server_settings(cluster, name)
    (file := sandbox.folder / f"cache/{name}.json").write_text(json.dumps(config))
    sandbox.launch(name, [program, f"--config={file}"], {"KUBECONFIG": str(sandbox.kubeconfig)})
    # As the projects' own kustomizations do, which keeps their hooks from other pods.
    own_pods = {"objectSelector": {"matchExpressions": [{"key": pod_label, "operator": "Exists"}]}}
    for found in YAML(typ="safe").load_all(manifests / "manifests.yaml"):
        hooks = [h | own_pods if "pod." in h["name"] else h for h in found["webhooks"]]
        webhooks.register(cluster, name, found["kind"], hooks)


def start_jobset(cluster):
    _start(cluster, "jobset", programs.jobset() / "jobset", "jobset.sigs.k8s.io/jobset-name")


def start_leader_worker_set(cluster):
    program = programs.leader_worker_set() / "cmd"
    _start(cluster, "lws", program, "leaderworkerset.sigs.k8s.io/name")
