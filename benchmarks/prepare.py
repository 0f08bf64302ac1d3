"""Prepare on the real kubelet: a node is filled with MPS shares, one pod at a time."""

import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.rig import devices, mps, pod, resident_mib, template
from gpu_sandbox import lifecycle
from gpu_sandbox.sandbox import Sandbox

_GPUS = 8
_SHARES_PER_GPU = 4


def _start_seconds(sandbox: Sandbox, name: str) -> float:
    manifest = json.dumps(pod(name, "share"))
    started = time.perf_counter()
    sandbox.run("kubectl", "create", "--validate=false", "-f-", stdin=manifest)
    sandbox.run("kubectl", "wait", "--for=condition=Ready", f"pod/{name}")
    return time.perf_counter() - started


def _plugin_memory(folder: Path) -> str:
    for process in Path("/proc").glob("[0-9]*"):
        try:
            command = (process / "cmdline").read_bytes()
        except OSError:
            continue
        if b"gpu-dra-plugin" in command and bytes(folder) in command:
            files = process.glob("task/*/children")
            children = [int(pid) for file in files for pid in file.read_text().split()]
            # The child maps the same interpreter and libraries, which must not count twice.
            added = sum(resident_mib(pid, "RssAnon") for pid in children)
            own = resident_mib(int(process.name))
            return f"the plugin holds {own:.0f} MiB, and its NVML child {added:.0f} MiB more"
    raise ProcessLookupError("the plugin is not running")


def prepare() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as name:
        sandbox = lifecycle.up(Path(name), lifecycle.Options(gpus=f"a100-40gb:{_GPUS}"))
        try:
            share = template("share", devices(mps(100 // _SHARES_PER_GPU, "8Gi")))
            sandbox.run("kubectl", "create", "-f-", stdin=json.dumps(share))
            pods = range(_GPUS * _SHARES_PER_GPU)
            start = statistics.median(_start_seconds(sandbox, f"pod-{number}") for number in pods)
            lines = (sandbox.folder / "logs/plugin-node-1.log").read_text().splitlines()
            prepared = [entry for entry in map(json.loads, lines) if entry["event"] == "prepared"]
            first_on_gpu = {entry["devices"][0]: entry for entry in reversed(prepared)}.values()
            for label, entries in (("all", prepared), ("those that start a daemon", first_on_gpu)):
                median = statistics.median(entry["seconds"] for entry in entries)
                yield (
                    f"{label} ({len(entries)}): median {1000 * median:.0f} ms, "
                    f"{100 * median / start:.1f} % of a pod's start of {start:.2f} s"
                )
            yield _plugin_memory(sandbox.folder)
        finally:
            lifecycle.down(Path(name))
