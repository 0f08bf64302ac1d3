"""The Python halves of the simulated nvidia-smi and cGPU hook."""

import contextlib
import json
import os
import select
import shutil
import stat
import sys
from pathlib import Path

from . import state as store
from .models import MODELS


def nvidia_smi(machine: Path, arguments: list[str]) -> None:
    match arguments:
        case ["compute-policy", "-i", uuid, "--set-timeslice", "0" | "1" | "2" | "3" as level]:
            with store.changing(machine) as state:
                gpu = next((gpu for gpu in state["gpus"] if gpu["uuid"] == uuid), None)
                if gpu is None or gpu["lost"] or gpu["mig"]:
                    sys.exit("Failed to set timeslice policy: Not Supported")
                gpu["time_slice"] = int(level)
        case _:
            sys.exit("the simulated nvidia-smi knows -L and compute-policy --set-timeslice")


def cgpu_hook(machine: Path, arguments: list[str]) -> None:
    container, state = json.load(sys.stdin), store.read(machine)
    config = json.loads((Path(container["bundle"]) / "config.json").read_text())
    env: dict[str, str] = {}
    for entry in config["process"]["env"]:
        env.setdefault(*entry.split("=", 1))
    if "cgpu-hook-fails" in state["faults"] or arguments != ["prestart"]:
        sys.exit("Error occurs when creating cGPU instance")
    gpus = [gpu for gpu in state["gpus"] if gpu["uuid"] in env.get("NVIDIA_VISIBLE_DEVICES", "")]
    if root := config.get("root", {}).get("path"):
        dev = Path(f"/proc/{container['pid']}/root") / str(
            Path(container["bundle"], root, "dev")
        ).lstrip("/")
        for name in ("nvidiactl", *(f"nvidia{gpu['minor']}" for gpu in gpus)):
            os.mknod(dev / name, stat.S_IFCHR | 0o666, os.makedev(1, 3))
    disabled = env.get("CGPU_DISABLE") == "true" or "ALIYUN_COM_GPU_MEM_CONTAINER" not in env
    if disabled or "cgpu-hook-skips" in state["faults"]:
        return
    folders = []
    for gpu in gpus:
        total = MODELS[gpu["model"]].memory_mib * 2**20
        size = (
            total * int(env["ALIYUN_COM_GPU_MEM_CONTAINER"]) // int(env["ALIYUN_COM_GPU_MEM_DEV"])
        )
        folder = machine / f"proc/cgpu_km/{gpu['minor']}/{container['id'][:12]}"
        if sum(e.is_dir() for e in folder.parent.iterdir()) >= int(
            (folder.parent / "max_inst").read_text()
        ):
            sys.exit("Error occurs when creating cGPU instance")
        folder.mkdir()
        files = {
            "memsize": size,
            "weight": env.get("ALIYUN_COM_GPU_SCHD_WEIGHT", 1),
            "meminfo": f"Free: {size}",
        }
        for name, value in files.items():
            (folder / name).write_text(f"{value}\n")
        folders.append(folder)
    _remove_when_gone(container["pid"], folders)


def _remove_when_gone(pid: int, folders: list[Path]) -> None:
    process = os.pidfd_open(pid)
    if os.fork():
        return
    os.setsid()
    os.closerange(0, 3)
    select.select([process], [], [])
    for folder in folders:
        with contextlib.suppress(OSError):
            shutil.rmtree(folder)
    os._exit(0)
