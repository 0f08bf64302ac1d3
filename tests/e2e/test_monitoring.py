import json
import subprocess

import pytest

from gpu_sandbox import programs, sources
from tests.support import make
from tests.support.cluster import ROOT, eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tools():
    return programs.debian("prometheus-debian", ["prometheus", "promtool"]) / "usr/bin"


def test_promtool_passes_the_alert_rules(tools):
    done = subprocess.run(
        [tools / "promtool", "test", "rules", ROOT / "tests/helm/alerts_test.yaml"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_dashboard_query_returns_data_from_a_real_prometheus(cluster, tools, tmp_path):
    cluster.use_gpus("t4:1")
    sandbox, address = cluster.sandbox, "127.0.0.1:9090"
    targets = [
        f"127.0.0.1:{sandbox.ports['controller']}",
        f"{sandbox.address}:{sandbox.ports['plugin-node-1']}",
    ]
    job = {
        "job_name": "gpu",
        "scrape_interval": "1s",
        "honor_labels": True,
        "static_configs": [{"targets": targets}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    flags = [
        f"--config.file={tmp_path}/prometheus.yml",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
    ]
    sandbox.launch("prometheus", [tools / "prometheus", *flags])

    def values(query):
        answer = cluster.run(
            tools / "promtool", "query", "instant", "--format=json", f"http://{address}", query
        )
        return [sample["value"][1] for sample in json.loads(answer)]

    eventually(lambda: values("up") == ["1", "1"])
    uid = cluster.start("busy", make.mps(50, "4Gi"))["metadata"]["uid"]
    cluster.running("busy")
    cluster.tamper().add_process(0, 1024, uid, busy_percent=40)
    cluster.start("waiting")
    eventually(lambda: values('gpu_dra_used_compute_ratio{pod="busy"}') == ["0.4"])
    panels = json.loads((sources.CHART / "files/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]

    def all_have_data():
        assert [query for query in queries if not set(values(query)) - {"NaN"}] == []
        return queries

    eventually(all_have_data)
    cluster.remove("busy")
    eventually(lambda: values('{pod="busy"}') == [])
    sandbox.stop("prometheus")
