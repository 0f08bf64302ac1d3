"""Prepare on the real kubelet, with simulated hardware. Every sample starts an MPS daemon."""

import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.rig import mps, pod, resident_mib, template
from gpu_sandbox import lifecycle
from gpu_sandbox.sandbox import Sandbox

_SAMPLES = 15


def _start_seconds(sandbox: Sandbox, name: str) -> float:
    manifest = json.dumps(pod(name, "share"))
    started = time.perf_counter()
    sandbox.run("kubectl", "create", "--validate=false", "-f-", stdin=manifest)
    sandbox.run("kubectl", "wait", "--for=condition=Ready", f"pod/{name}")
    seconds = time.perf_counter() - started
    sandbox.run("kubectl", "delete", "pod", name)
    return seconds


def _plugin_mib(folder: Path) -> list[float]:
    """The plugin, and its NVML child."""
    for process in Path("/proc").glob("[0-9]*"):
        try:
            command = (process / "cmdline").read_bytes()
        except OSError:
            continue
        if b"gpu-dra-plugin" in command and bytes(folder) in command:
            children = [
                int(pid)
                for file in process.glob("task/*/children")
                for pid in file.read_text().split()
            ]
            return [round(resident_mib(pid)) for pid in (int(process.name), *children)]
    return []


def prepare() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as name:
        sandbox = lifecycle.up(Path(name), lifecycle.Options(gpus="a100-40gb:8"))
        try:
            sandbox.run(
                "kubectl", "create", "-f-", stdin=json.dumps(template("share", mps(25, "8Gi")))
            )
            start = statistics.median(
                _start_seconds(sandbox, f"pod-{number}") for number in range(_SAMPLES)
            )
            log = map(
                json.loads, (sandbox.folder / "logs/plugin-node-1.log").read_text().splitlines()
            )
            median = statistics.median(
                entry["seconds"] for entry in log if entry["event"] == "prepared"
            )
            yield (
                f"median {1000 * median:.0f} ms, {100 * median / start:.1f} % of a pod's start of "
                f"{start:.2f} s"
            )
            yield f"resident MiB of the plugin and its NVML child: {_plugin_mib(sandbox.folder)}"
        finally:
            lifecycle.down(Path(name))
