"""Debian's Prometheus."""

import json

from gpu_sandbox import driver, programs


def program(name):
    return programs.debian("prometheus-debian", ["prometheus", "promtool"]) / "usr/bin" / name


def command(folder, address, targets=()):
    job = {
        "job_name": "gpu",
        "scrape_interval": "500ms",
        "honor_labels": True,
        "authorization": {"credentials": driver.METRICS_TOKEN},
        "static_configs": [{"targets": list(targets)}],
    }
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    return [
        program("prometheus"),
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
        "--storage.tsdb.retention.time=100y",
        f"--web.listen-address={address}",
    ]
