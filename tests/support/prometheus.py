"""Debian's Prometheus."""

import json

from gpu_sandbox import driver, programs


def program(name):
    return programs.debian("prometheus-debian", ["prometheus", "promtool"]) / "usr/bin" / name


def command(folder, address, targets=(), rules=()):
    job = {
        "job_name": "gpu",
        "scrape_interval": "500ms",
        "honor_labels": True,
        "authorization": {"credentials": driver.METRICS_TOKEN},
        "static_configs": [{"targets": list(targets)}],
    }
    config = {"scrape_configs": [job], "rule_files": list(map(str, rules))}
    config["global"] = {"evaluation_interval": "1s"}
    (folder / "prometheus.yml").write_text(json.dumps(config))
    return [
        program("prometheus"),
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
        "--storage.tsdb.retention.time=100y",
        f"--web.listen-address={address}",
    ]
