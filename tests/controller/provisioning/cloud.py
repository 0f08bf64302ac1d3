"""A real autoscaler in a sandbox, and the machines that its provider would start."""

import contextlib
import json
import time

from ruamel.yaml import YAML

from gpu_sandbox import control_plane, driver, lifecycle
from tests.controller.provisioning import programs
from tests.support import make
from tests.support.background import Background
from tests.support.cluster import ROOT, eventually
from tests.support.rest import ApiError

RECIPES = ROOT / "examples/autoscaling"
MOST_NODES = 4
# What the stand-in kubelet reports.
CAPACITY = {"cpu": "32", "memory": "256Gi", "ephemeral-storage": "100Gi", "pods": "250"}


def recipe(name):
    return YAML(typ="safe").load(RECIPES / f"{name}.yaml")


def values(kind):
    """The recipe's, with only its shape of four GPUs, and short waits."""
    settings = recipe(f"{kind}-values")["autoscaler"]
    settings["nodeShapes"] = {"l4x4": settings["nodeShapes"]["l4x4"]}
    return settings | {"consolidateAfterSeconds": 5}


class Cloud(Background):
    """Each new Node gets a kubelet after a second, and its driver some time later."""

    def __init__(self, cluster):
        super().__init__(join_seconds=30)
        self.cluster = cluster
        self.made = {}
        """When each node appeared, by name."""
        self.with_driver = []
        self.may_serve = lambda name: True
        self._documents = driver.render(cluster.sandbox, cluster.options.chart_settings())
        self._booted = set()

    def nodes(self):
        return {node["metadata"]["name"]: node for node in self.cluster.list("nodes")}

    def run(self):
        while not self.stopping.wait(0.3):
            nodes = self.nodes()
            for name in self._booted - nodes.keys():
                self._booted.remove(name)
                own = {f"{part}-{name}" for part in ("plugin", "mps", "kubelet")}
                for process in own & self.cluster.sandbox.pids().keys():
                    self.cluster.sandbox.stop(process)
            for name, node in nodes.items():
                with contextlib.suppress(ApiError):
                    self._tend(name, node)

    def _tend(self, name, node):
        sandbox, age = self.cluster.sandbox, time.time() - self.made.setdefault(name, time.time())
        if age > 1 and name not in sandbox.added_nodes:
            lifecycle.boot_node(sandbox, name, "l4:4")
            self._booted.add(name)
        if name not in self._booted:
            return
        # The controller that would do this is off, since the sandbox began with no nodes.
        taints = node["spec"].get("taints", [])
        kept = [taint for taint in taints if taint["key"] != "node.kubernetes.io/not-ready"]
        if kept != taints:
            version = {"resourceVersion": node["metadata"]["resourceVersion"]}
            self.cluster.patch("nodes", name, {"metadata": version, "spec": {"taints": kept}})
        # cluster-autoscaler's nodes all have their template's host name, which a kubelet would set.
        if node["metadata"]["labels"].get("kubernetes.io/hostname") == "template":
            self.cluster.patch(
                "nodes", name, {"metadata": {"labels": {"kubernetes.io/hostname": name}}}
            )
        if age > 5 and name not in self.with_driver and self.may_serve(name):
            driver.launch_on_node(sandbox, self._documents, name)
            self.with_driver.append(name)


def apply(cluster, *items):
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    cluster.run("kubectl", "apply", "--server-side", "-f-", stdin=text)


def add_crds(cluster, folder, pattern="*"):
    files = (f"--filename={file}" for file in (folder / "manifests").glob(pattern))
    cluster.run("kubectl", "apply", "--server-side", *files)
    # A new CRD has no conditions at first, which `kubectl wait` takes for an error.
    waiting = ("kubectl", "wait", "--for=condition=Established", "crds", "--all")
    eventually(lambda: cluster.run(*waiting))


def start_karpenter(cluster):
    """It listens on every address, so it needs the sandbox's own network."""
    sandbox, folder = cluster.sandbox, programs.karpenter()
    assert sandbox.isolated
    add_crds(cluster, folder)
    node_class = {"group": "karpenter.kwok.sh", "kind": "KWOKNodeClass", "name": "gpu"}
    pool = recipe("karpenter-nodepool")
    pool["spec"]["template"]["spec"]["nodeClassRef"] = node_class
    pool["spec"]["disruption"] |= {"consolidateAfter": "1s", "budgets": [{"nodes": "100%"}]}
    pool["spec"]["limits"] = {"cpu": int(CAPACITY["cpu"]) * MOST_NODES}
    made_up = {"apiVersion": "karpenter.kwok.sh/v1alpha1", "kind": "KWOKNodeClass"}
    apply(cluster, made_up | {"metadata": {"name": "gpu"}}, pool)
    labels = {"karpenter.sh/capacity-type": "on-demand", "topology.kubernetes.io/zone": "a"}
    rules = [{"key": key, "operator": "In", "values": [value]} for key, value in labels.items()]
    instance_type = {
        "name": "g6.12xlarge",
        "architecture": "amd64",
        "operatingSystems": ["linux"],
        "resources": CAPACITY,
        "offerings": [{"Price": 4.6, "Available": True, "Requirements": rules}],
    }
    (file := sandbox.folder / "cache/instance-types.json").write_text(json.dumps([instance_type]))
    sandbox.launch(
        "autoscaler",
        [folder / "kwok", "--disable-leader-election", f"--instance-types-file-path={file}"],
        {"KUBECONFIG": str(sandbox.kubeconfig), "SYSTEM_NAMESPACE": "kube-system"},
    )


def _config_map(name, key, content):
    metadata = {"name": name, "namespace": "kube-system"}
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": metadata,
        "data": {key: json.dumps(content)},
    }


def start_cluster_autoscaler(cluster):
    sandbox, shape = cluster.sandbox, values("cluster-autoscaler")["nodeShapes"]["l4x4"]
    group = "cluster-autoscaler.kwok.nodegroup"
    template = {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": "template",
            "labels": shape["labels"] | {"kubernetes.io/hostname": "template"},
            "annotations": {f"{group}/name": "gpu", f"{group}/max-count": str(MOST_NODES)},
        },
        "spec": {"taints": shape["taints"]},
        "status": {"capacity": CAPACITY, "allocatable": CAPACITY},
    }
    config = {
        "apiVersion": "v1alpha1",
        "readNodesFrom": "configmap",
        "configmap": {"name": "kwok-provider-templates"},
        "nodegroups": {"fromNodeLabelKey": "node.kubernetes.io/instance-type"},
        "nodes": {"skipTaint": True},
    }
    templates = {"apiVersion": "v1", "kind": "List", "items": [template]}
    apply(
        cluster,
        _config_map("kwok-provider-config", "config", config),
        _config_map("kwok-provider-templates", "templates", templates),
    )
    flags = [
        "--cloud-provider=kwok",
        f"--kubeconfig={sandbox.kubeconfig}",
        "--leader-elect=false",
        f"--address=127.0.0.1:{control_plane.port(sandbox, 'autoscaler')}",
        "--scan-interval=2s",
        "--scale-down-unneeded-time=10s",
        "--scale-down-delay-after-add=1s",
        "--unremovable-node-recheck-timeout=2s",
    ]
    environment = {"KWOK_PROVIDER_MODE": "local", "POD_NAMESPACE": "kube-system"}
    sandbox.launch(
        "autoscaler",
        [programs.CLUSTER_AUTOSCALER, *flags],
        environment | {"KUBECONFIG": str(sandbox.kubeconfig)},
    )


START = {"karpenter": start_karpenter, "cluster-autoscaler": start_cluster_autoscaler}


def placeholders(cluster):
    query = f"labelSelector={make.GROUP}/placeholder"
    return cluster.list("pods", cluster.sandbox.namespace, query)
