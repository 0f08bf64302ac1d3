"""A sandbox, with the verbs that tests use."""

import contextlib
import functools
import http.client
import itertools
import json
import math
import subprocess
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from gpu_sandbox import driver, isolation, lifecycle, sources
from gpu_sandbox.hardware.machine import CGROUP_BACKEND, DRIVER_VERSION
from gpu_sandbox.stand_in import ANNOTATION
from tests.support import forked, logs, make, release, skips
from tests.support.rest import ApiError, Rest

ROOT = Path(__file__).parents[2]
CONDITION = f"{make.GROUP}/Allocated"
_numbers = itertools.count()


def eventually(check, seconds=60):
    """Polls until `check` returns something true. An assertion that fails counts as "not yet"."""
    deadline = time.monotonic() + seconds
    while True:
        asked_at = time.monotonic()
        try:
            result = check()
            assert result, f"still {result!r}"
            return result
        except (AssertionError, ApiError, OSError):
            if time.monotonic() > deadline:
                raise
        # A costly check, or a busy machine, leaves time to the processes that are waited for.
        time.sleep(min(0.1 + 2 * (time.monotonic() - asked_at), 1))


def shared_data(relative):
    path = skips.SHARED / "data" / relative
    if not path.exists():
        pytest.skip(f"{skips.NO_PUBLIC_DATA}: {relative}")
    return path


def need_real_kubelet():
    if reason := isolation.obstacle():
        pytest.skip(f"a real kubelet cannot run here: {reason}")


class Cluster(Rest):
    def __init__(self, sandbox, options):
        super().__init__(sandbox.folder / "api.sock")
        self.sandbox = sandbox
        self.options = options
        self._namespaces = set()
        self._cluster_wide = []
        self._controller_changed = False
        self._api_starts = []
        self._rendered = {}
        has_cgpu = options.cgpu_policy is not None
        self._hardware = (options.gpus, has_cgpu, False, options.driver, options.cgroup_backend)
        proxy = ["kubectl", "proxy", "--unix-socket=api.sock", f"--kubeconfig={sandbox.kubeconfig}"]
        script = 'cd "$0" && rm -f api.sock && exec "$@"'
        sandbox.launch(
            "proxy",
            ["/bin/sh", "-c", script, sandbox.folder, *proxy],
            {"PATH": f"{sandbox.kubernetes.program('kubectl').parent}:/bin"},
        )
        eventually(lambda: self.list("namespaces"))

    @classmethod
    @contextlib.contextmanager
    def up(cls, folder, stock=False, gates=(), **options):
        """`stock` leaves off the gates that only later releases have on by default."""
        gates = [*([] if stock else release.later_gates()), *gates]
        options = lifecycle.Options(**{"kubernetes": release.CHOICE, "gates": gates, **options})
        sandbox = lifecycle.up(folder, options)
        try:
            yield cls(sandbox, options)
        finally:
            lifecycle.down(folder)

    def attempt(self, *command, stdin=""):
        environment = self.sandbox.environment() | {"COLUMNS": "80"}
        if command[:2] == ("kubectl", "gpu"):
            network = f"/proc/{self.sandbox.pid}/ns/net" if self.sandbox.isolated else None
            return forked.run_kubectl_gpu(command[2:], environment, stdin, network)
        return subprocess.run(
            self.sandbox.inside(command),
            input=stdin,
            env=environment,
            capture_output=True,
            text=True,
        )

    def run(self, *command, stdin=""):
        done = self.attempt(*command, stdin=stdin)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def gpu(self, *words):
        return self.run("kubectl", "gpu", *words)

    def apply(self, text):
        """Returns the namespaces that the manifest made, which are cleaned up with the test's own."""
        made = self.run("kubectl", "apply", "-o=name", "-f-", stdin=text).split()
        namespaces = [name.partition("/")[2] for name in made if name.startswith("namespace/")]
        self._namespaces.update(namespaces)
        self._cluster_wide += [n for n in made if n.startswith(("gpubudget.", "priorityclass."))]
        return namespaces

    def add_for_test(self, *items):
        """Objects outside any namespace, which are removed when the test ends."""
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        self._cluster_wide += self.run("kubectl", "apply", "-o=name", "-f-", stdin=text).split()

    def add_sizes(self, recipe="sizes"):
        """Those of the recipe, as the chart makes them, until the test ends."""
        values = YAML(typ="safe").load(ROOT / f"examples/recipes/{recipe}-values.yaml")
        arguments = [f"--set-json=sizes={json.dumps(values['sizes'])}", "--kube-version=1.34.3"]
        arguments += [f"--set={setting}" for setting in self.options.chart_settings()]
        arguments += ["--show-only=templates/deviceclasses.yaml"]
        classes = YAML(typ="safe").load_all(self.run("helm", "template", sources.CHART, *arguments))
        self.add_for_test(*(c for c in classes if c["metadata"]["name"] in values["sizes"]))

    def warnings(self):
        """The Warning events of the test's namespace."""
        found = self.list("events", None, "fieldSelector=type=Warning")
        # The first pods of a new namespace can come before Kubernetes' own ConfigMap in it.
        found = [event for event in found if "kube-api-access" not in event["message"]]
        return [(e["involvedObject"]["name"], e["reason"], e["message"]) for e in found]

    def taint(self, *words, **fields):
        self.add_for_test(make.taint_rule(*words, api=release.taint_rule_api(), **fields))

    def translating(self):
        """Moves the test to a namespace whose pods are translated."""
        self.namespace = self.new_namespace({f"{make.GROUP}/translate": "true"})

    def _chart(self, *settings):
        """The chart's objects with these values."""
        if settings not in self._rendered:
            self._rendered[settings] = driver.render(self.sandbox, settings)
        return self._rendered[settings]

    def set_controller(self, *settings):
        """Restarts the controller with these chart values, until the test ends."""
        driver.launch_controller(self.sandbox, self._chart(*settings))
        self._controller_changed = bool(settings)
        self.wait_for_leader()

    def reinstall(self):
        """Puts back the chart's objects, and starts a controller that remembers nothing."""
        documents = self._chart(*self.options.chart_settings())
        driver.apply_without_pods(self.sandbox, documents)
        driver.launch_controller(self.sandbox, documents)
        self.wait_for_leader()

    def tenant_kubeconfig(self, namespace=None, role="view"):
        """For a user who has this role in one namespace, and no other rights."""
        namespace = namespace or self.namespace
        binding = [f"--clusterrole={role}", f"--serviceaccount={namespace}:default"]
        self.run("kubectl", "create", "rolebinding", "team", *binding, "-n", namespace)
        config = json.loads(self.sandbox.kubeconfig.read_text())
        token = self.run("kubectl", "create", "token", "default", "-n", namespace).strip()
        config["users"][0]["user"]["token"] = token
        config["contexts"][0]["context"]["namespace"] = namespace
        (file := self.sandbox.folder / "cache/tenant").write_text(json.dumps(config))
        return file

    def why(self, name):
        return json.loads(self.gpu("why", name, "-n", self.namespace, "-o", "json"))

    def new_namespace(self, labels=None):
        name = f"test-{next(_numbers)}"
        self.create(
            {
                "apiVersion": "v1",
                "kind": "Namespace",
                "metadata": {"name": name, "labels": labels or {}},
            }
        )
        eventually(lambda: self.get("serviceaccounts", "default", name))
        self._namespaces.add(name)
        return name

    def start(self, name, spec=None, namespace=None, request=None, **pod_fields):
        """A pod with a template of its own."""
        template = make.template(name, make.devices(spec, **request or {}))
        return self.create(template, make.pod(name, [name], **pod_fields), namespace=namespace)

    def running(self, name, namespace=None, seconds=60):
        def check():
            pod = self.get("pods", name, namespace)
            ready = [status["ready"] for status in pod["status"].get("containerStatuses", ())]
            assert ready, pod["status"].get("conditions")
            assert all(ready), pod["status"]["containerStatuses"]
            return pod

        try:
            return eventually(check, seconds)
        except AssertionError as error:
            error.add_note(f"events of {name}: {self.events(name, namespace)}")
            raise

    def all_running(self, count, namespace=None):
        eventually(lambda: len(self.list("pods", namespace)) == count)
        return [
            self.running(pod["metadata"]["name"], namespace) for pod in self.list("pods", namespace)
        ]

    def condition(self, name, namespace=None):
        conditions = self.get("pods", name, namespace)["status"].get("conditions", ())
        return next((c for c in conditions if c["type"] == CONDITION), {})

    def waiting(self, name, reason, namespace=None):
        """Returns the controller's message."""

        def check():
            condition = self.condition(name, namespace)
            assert (condition.get("status"), condition.get("reason")) == ("False", reason), (
                condition
            )
            return condition["message"]

        return eventually(check)

    def events(self, name, namespace=None):
        found = self.list("events", namespace, f"fieldSelector=involvedObject.name={name}")
        return {event["reason"]: event["message"] for event in found}

    def event(self, name, reason, namespace=None, seconds=60):
        return eventually(lambda: self.events(name, namespace).get(reason), seconds)

    def pod_names(self, namespace=None):
        return {pod["metadata"]["name"] for pod in self.list("pods", namespace)}

    def budget_status(self, name):
        """A new budget has none until the controller's next report."""
        return self.get("gpubudgets", name).get("status", {})

    def remove(self, *names, namespace=None):
        for name in names:
            self.delete("pods", name, namespace)
        eventually(lambda: self.pod_names(namespace).isdisjoint(names))

    def shell(self, name, script, namespace=None, container=None):
        where = [
            f"--namespace={namespace or self.namespace}",
            *([f"--container={container}"] if container else []),
        ]
        return self.run("kubectl", "exec", *where, name, "--", "sh", "-c", script)

    def seen_by(self, name, namespace=None, container=None):
        """The container's environment, and the lines of `nvidia-smi -L`."""
        pod = self.running(name, namespace)
        if given := pod["metadata"].get("annotations", {}).get(ANNOTATION):
            return json.loads(given)[container or "main"]["env"], None
        text = self.shell(name, "env; echo =====; nvidia-smi -L", namespace, container)
        variables, _, listed = text.partition("=====\n")
        return dict(line.split("=", 1) for line in variables.splitlines()), listed.splitlines()

    def grants(self, name, namespace=None):
        pod = self.get("pods", name, namespace)
        entries = pod["status"].get("resourceClaimStatuses", []) + pod["spec"]["resourceClaims"]
        claims = [
            self.get("resourceclaims", e["resourceClaimName"], namespace)
            for e in entries
            if "resourceClaimName" in e
        ]
        allocations = [
            claim["status"]["allocation"] for claim in claims if "allocation" in claim["status"]
        ]
        return [
            config["opaque"]["parameters"] for a in allocations for config in a["devices"]["config"]
        ]

    def machine(self, node=None):
        return self.sandbox.machine(node)

    def inventory(self, node="node-1"):
        return self.get("gpunodes", node).get("status", {})

    def fetch(self, process, path, token=driver.METRICS_TOKEN):
        """From the status port of a process that does not run as a pod."""
        host = self.sandbox.address if "node" in process else "127.0.0.1"
        bearer = f"Bearer {token}"
        with contextlib.closing(
            http.client.HTTPConnection(host, self.sandbox.ports[process])
        ) as connection:
            if not self.sandbox.isolated:
                connection.request("GET", path, headers={"Authorization": bearer})
                return connection.getresponse().read().decode()
        script = 'printf "GET $0 HTTP/1.0\\r\\nAuthorization: $1\\r\\n\\r\\n" >&3; cat <&3'
        opening = f"exec 3<>/dev/tcp/{host}/{self.sandbox.ports[process]}; "
        return self.run("bash", "-c", opening + script, path, bearer).partition("\n\n")[2]

    def metric(self, name, process="controller"):
        lines = self.fetch(process, "/metrics").splitlines()
        values = [float(line.split()[-1]) for line in lines if line.startswith(name)]
        assert values, f"{process} has no series of {name}"
        return sum(values)

    def wait_for_leader(self):
        eventually(lambda: "gpu_dra_fragmentation_ratio" in self.fetch("controller", "/metrics"))

    def start_api_server(self):
        began = datetime.now(UTC)
        self.sandbox.start("apiserver")
        eventually(lambda: self.attempt("kubectl", "get", "--raw=/readyz").returncode == 0)
        self._api_starts.append((began, datetime.now(UTC)))

    def log(self, name):
        return (self.sandbox.folder / f"logs/{name}.log").read_text()

    def use_gpus(
        self,
        gpus,
        *,
        cgpu=False,
        multi_user=False,
        settings=None,
        prepare=None,
        driver_version=DRIVER_VERSION,
        cgroup_backend=CGROUP_BACKEND,
    ):
        """Swaps every node's hardware. `prepare` gets each machine before its plugin starts."""
        wanted = (gpus, cgpu, multi_user, driver_version, cgroup_backend)
        if wanted == self._hardware and not settings and not prepare:
            return
        sandbox = self.sandbox
        documents = self._chart(*self.options.chart_settings(), *settings or ())
        for node in sandbox.nodes:
            sandbox.stop(f"plugin-{node}")
            machine = sandbox.machine(node).build(
                gpus,
                cgpu=cgpu,
                mps_multi_user=multi_user,
                driver=driver_version,
                cgroup_backend=cgroup_backend,
            )
            if prepare:
                prepare(machine)
            self.delete("gpunodes", node)
            self.call("DELETE", f"{self.path('resourceslices')}?fieldSelector=spec.nodeName={node}")
            driver.launch_on_node(sandbox, documents, node)
        lifecycle.wait_until_serving(sandbox)
        self._hardware = None if settings or prepare else wanted

    def relaunch_plugin(self, flags=None):
        driver.launch_on_node(self.sandbox, self._chart(), "node-1", flags)

    def tamper(self):
        """For a test that changes the hardware: the next one gets a fresh set."""
        self._hardware = None
        return self.machine()

    def leftovers(self, node):
        paths = {
            flag: self.sandbox.outside(path) for flag, path in self.sandbox.node_paths(node).items()
        }
        checkpoint = paths["kubelet-root"] / "plugins/gpu.nvidia.com/checkpoint.json"
        state = json.loads(checkpoint.read_text())["state"] if checkpoint.exists() else {}
        machine, mounts = (
            self.machine(node),
            Path(f"/proc/{self.sandbox.pid}/mounts").read_text().split(),
        )
        inventory = {
            gpu["uuid"]: gpu.get("mig", {}) for gpu in self.inventory(node).get("gpus", ())
        }
        found = {
            "claims": state.get("claims"),
            "changes": state.get("changes"),
            "suspensions": state.get("suspensions"),
            "cdi": list(paths["cdi-dir"].glob("*")),
            "folders": list(paths["mps-dir"].glob("gpu-*")),
            "mounts": [
                m
                for m in mounts
                if m.startswith(f"{self.sandbox.node_paths(node)['mps-dir']}/gpu-")
            ],
            "daemons": machine.mps_daemon_pids(),
            "cgpu": list(machine.proc_root.glob("cgpu_km/*/*/memsize")),
            "gpus": [
                gpu
                for gpu in machine.gpus()
                if (gpu["compute_mode"], gpu["time_slice"]) != (0, 0)
                or gpu["mig"] != inventory.get(gpu["uuid"], {}).get("enabled", False)
                or any(not instance.get("by_hand") for instance in gpu["instances"])
            ],
        }
        return {name: value for name, value in found.items() if value}

    def assert_clean(self, seconds=60):
        def check():
            assert {
                node: left for node in self.sandbox.nodes if (left := self.leftovers(node))
            } == {}
            return True

        eventually(check, seconds)

    def _end_pods(self, namespaces):
        """Returns the pods and allocated claims that it found."""
        pods = [pod for pod in self.list("pods", "") if pod["metadata"]["namespace"] in namespaces]
        grace = 1 if self.sandbox.nodes else 0  # with no kubelet, only force ends a pod
        unhurried = (p for p in pods if p["metadata"].get("deletionGracePeriodSeconds", 30) > grace)
        for namespace in {pod["metadata"]["namespace"] for pod in unhurried}:
            with contextlib.suppress(ApiError):  # the server gives up on a long deletion midway
                self.delete("pods", namespace=namespace, grace=grace)
        claims = [c for c in self.list("resourceclaims", "") if c["status"].get("allocation")]
        return [item["metadata"]["name"] for item in pods + claims]

    def clear(self):
        """Removes what a test made. Nothing may be left of it, in the API or on a node."""
        namespaces, self._namespaces = self._namespaces, set()
        if self._cluster_wide:
            self.run("kubectl", "delete", "--ignore-not-found", *self._cluster_wide)
            self._cluster_wide = []
        if self._controller_changed:
            self.set_controller()
        for namespace in namespaces:
            self.delete("deployments", namespace=namespace)
            self.call("DELETE", f"{self.path('jobs', '', namespace)}?propagationPolicy=Background")

        def fewer_than(count):
            left = self._end_pods(namespaces)
            assert len(left) < count, f"not going away: {left[:10]}"
            return [len(left)]

        # The deadline is for progress, since the time for all depends on how many there are.
        count = math.inf
        while count:
            (count,) = eventually(functools.partial(fewer_than, count), 90)
        for namespace in namespaces:
            self.delete("namespaces", namespace)
        for node in self.list("nodes"):
            ours = {
                k: None
                for k in node["metadata"].get("labels", {})
                if not k.startswith(("kubernetes.io", "beta.", "gpu-sandbox"))
            }
            self.patch(
                "nodes",
                node["metadata"]["name"],
                {"metadata": {"labels": ours}, "spec": {"taints": None, "unschedulable": None}},
            )
        self.assert_clean()

    @contextlib.contextmanager
    def test(self):
        self.namespace = self.new_namespace()
        sizes = {file: file.stat().st_size for file in (self.sandbox.folder / "logs").glob("*.log")}
        yield self
        self.clear()
        for file, size in sizes.items():
            if file.name.startswith(("controller", "plugin", "mps")):
                news = file.read_bytes()[size:].decode()
                found = logs.complaints(news, self._api_starts)
                assert not found, f"{file.name}: {found}"
