import json
import re
import signal
import subprocess
import time
from datetime import UTC, datetime

import pytest
from ruamel.yaml import YAML

from gpu_sandbox import control_plane, driver, sources
from tests.support import make, prometheus
from tests.support.cluster import ROOT, eventually

pytestmark = pytest.mark.slow
PORT = 9090


def test_promtool_passes_the_alert_rules():
    done = subprocess.run(
        [prometheus.program("promtool"), "test", "rules", ROOT / "tests/helm/alerts_test.yaml"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def values(cluster, tmp_path):
    """Starts Prometheus, and gives a function from a query to its values."""
    sandbox, address = cluster.sandbox, f"{cluster.sandbox.address}:{PORT}"
    targets = [
        f"127.0.0.1:{control_plane.port(sandbox, name)}" for name in ("controller", "standby")
    ]
    targets.append(f"{sandbox.address}:{sandbox.ports['plugin-node-1']}")
    sandbox.launch("prometheus", prometheus.command(tmp_path, address, targets))

    def values(query):
        words = ["query", "instant", "--format=json", f"http://{address}", query]
        answer = cluster.run(prometheus.program("promtool"), *words)
        return [sample["value"][1] for sample in json.loads(answer)]

    eventually(lambda: values("sum(up)") == ["2"])
    yield values
    sandbox.stop("prometheus")


def test_every_dashboard_query_returns_data_and_follows_its_filters(cluster, values):
    cluster.use_gpus("t4:1")
    cluster.add_for_test(make.budget("vision", [cluster.namespace], "1Gi", "64Gi"))
    uid = cluster.start("busy", make.mps(50, "4Gi"))["metadata"]["uid"]
    cluster.running("busy")
    cluster.tamper().add_process(0, 1024, uid, busy_percent=40)
    cluster.start("waiting")
    busy = 'gpu_dra_used_compute_ratio{pod="busy", node="node-1", index="0"}'
    eventually(lambda: values(busy) == ["0.4"])
    of_share = 'gpu_dra_used_share_ratio{pod="busy", resource="memory"}'
    assert values(of_share) == ["0.25"]
    (trigger,) = YAML(typ="safe").load(ROOT / "examples/recipes/keda.yaml")["spec"]["triggers"]
    scaled_by = trigger["metadata"]["query"].replace("default", cluster.namespace)
    eventually(lambda: values(scaled_by.replace("vllm-.*", "busy").replace("2m", "2s")) == ["0.4"])
    dashboard = json.loads((sources.CHART / "files/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    chosen = {
        "team": "vision",
        "namespace": cluster.namespace,
        "model": "Tesla T4",
        "node": "node-1",
    }

    def with_data(queries, **variables):
        variables = chosen | {"__rate_interval": "1m"} | variables
        filled = {q: re.sub(r"\$(\w+)", lambda name: variables[name[1]], q) for q in queries}
        return [query for query, text in filled.items() if set(values(text)) - {"NaN"}]

    def all_have_data():
        assert with_data(queries) == queries
        return queries

    eventually(all_have_data)
    assert with_data(queries, **dict.fromkeys(chosen, ".*")) == queries
    for variable in dashboard["templating"]["list"][1:]:
        name = variable["name"]
        assert with_data([re.fullmatch(rf"label_values\((.*), {name}\)", variable["query"])[1]])
        filtered = [query for query in queries if f"${name}" in query]
        assert (len(filtered) > 3, with_data(filtered, **{name: "other"})) == (True, [])
    cluster.remove("busy")
    eventually(lambda: values('{pod="busy"}') == [])


def as_service(cluster):
    """The API server proxies only to a pod. This one has the address that Prometheus listens on."""
    cluster.create(make.pod("prometheus", labels={"app": "prometheus"}, hostNetwork=True))
    metadata = {"name": "prometheus-operated", "labels": {"operated-prometheus": "true"}}
    spec = {"selector": {"app": "prometheus"}, "ports": [{"name": "web", "port": PORT}]}
    cluster.create({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
    cluster.running("prometheus")


@pytest.mark.nightly
def test_the_report_has_a_scripted_runs_hours_with_a_failover_in_the_middle(cluster, values):
    cluster.use_gpus("t4:1,l4:1")
    sandbox, other = cluster.sandbox, cluster.new_namespace()
    cluster.add_for_test(make.budget("vision", [cluster.namespace]))
    as_service(cluster)
    driver.launch_controller(sandbox, driver.render(sandbox, []), "standby")
    for number in range(4):
        pod = cluster.start(f"quarter-{number}", make.mps(25) | make.on_index(0))
        cluster.running(f"quarter-{number}")
        cluster.tamper().add_process(0, 512, pod["metadata"]["uid"], busy_percent=15)
    eventually(
        lambda: (
            values("sum(up)") == ["3"] and values("count(gpu_dra_used_compute_ratio > 0)") == ["4"]
        )
    )

    def sleep_until(second):
        time.sleep(max(0, began + second - time.time()))

    began = time.time()
    sleep_until(5)
    cluster.start("whole", make.on_index(1), other)
    eventually(lambda: cluster.get("pods", "whole", other)["spec"].get("nodeName"))
    allocated = (began + 5 + time.time()) / 2
    sleep_until(40)
    sandbox.stop("controller", signal.SIGKILL)
    try:
        sleep_until(120)
        period = [
            f"--{flag}={datetime.fromtimestamp(began + second, UTC).isoformat()}"
            for flag, second in (("since", 0), ("until", 120))
        ]
        report = json.loads(cluster.gpu("report", *period, "--by=team,model", "-o", "json"))
        assert len(values("last_over_time(gpu_dra_counted_seconds_total[2m])")) == 2
    finally:
        sandbox.stop("standby")
        sandbox.start("controller")
        cluster.wait_for_leader()
    seconds = {
        (row["team"], row["model"]): [
            3600 * row[f"{name}Hours"] for name in ("held", "used", "idle")
        ]
        for row in report["items"]
    }
    print(f"GPU-seconds: {seconds}; the L4 was held for {began + 120 - allocated:.1f}")
    assert seconds.keys() == {("vision", "Tesla T4"), ("", "NVIDIA L4")}
    # Each pod has used its quarter for 15 % of the time. The server was idle for 40 %.
    assert seconds["vision", "Tesla T4"] == pytest.approx([120, 0.15 * 120, 0.4 * 120], rel=0.02)
    assert seconds["", "NVIDIA L4"][:2] == pytest.approx([began + 120 - allocated, 0], rel=0.02)
