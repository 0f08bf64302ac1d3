"""The Python halves of the simulated nvidia-smi, nvidia-modprobe and cGPU hook."""

import contextlib
import json
import os
import select
import shutil
import stat
import sys
from pathlib import Path

from . import state as store
from .models import MODELS, PASCAL
from .nvml import is_busy


def _find(state: store.Json, name: str) -> store.Json:
    gpus: list[store.Json] = state["gpus"]
    for index, gpu in enumerate(gpus):
        if name in (str(index), gpu["uuid"]):
            return gpu
    sys.exit("No devices were found")


def _reset(machine: Path, gpu: store.Json) -> None:
    if is_busy(gpu) or store.nvml_clients(machine):
        sys.exit(f"{gpu['uuid']}: In use by another client")
    gpu |= {"lost": False, "hangs": False, "recovery_action": 0, "instances": []}
    gpu["mig"] = gpu["mig_pending"]
    gpu["resets"] += 1


def nvidia_smi(machine: Path, arguments: list[str]) -> None:
    with store.changing(machine) as state:
        match arguments:
            case ["compute-policy", "-i", name, "--set-timeslice", "0" | "1" | "2" | "3" as level]:
                gpu = _find(state, name)
                if gpu["lost"]:
                    sys.exit(f"Unable to determine the device handle for {name}: Unknown Error")
                if gpu["mig"] or MODELS[gpu["model"]].architecture <= PASCAL:
                    sys.exit("Failed to set timeslice policy: Not Supported")
                gpu["time_slice"] = int(level)
            case ["-i", name, "--gpu-reset"]:
                _reset(machine, _find(state, name))
            case ["-i", name, "-mig", "0" | "1" as mode]:
                gpu = _find(state, name)
                gpu["mig_pending"] = mode == "1"
                _reset(machine, gpu)
            case _:
                sys.exit("the simulated nvidia-smi knows -L, compute-policy, --gpu-reset and -mig")


def nvidia_modprobe(machine: Path, arguments: list[str]) -> None:
    """Only loads the module. The real one makes its nodes too, but in the host's own /dev."""
    if "-u" not in arguments or "no-uvm" in store.read(machine)["faults"]:
        sys.exit(1)
    store.list_device_majors(machine, uvm_loaded=True)


def cgpu_hook(machine: Path, arguments: list[str]) -> None:
    container, state = json.load(sys.stdin), store.read(machine)
    config = json.loads((Path(container["bundle"]) / "config.json").read_text())
    # A variable that the image sets too is there twice. NVIDIA's hook, which chooses the GPUs,
    # takes the last. What the vendor's wrapper takes is unknown, so this assumes the worse.
    entries = [entry.split("=", 1) for entry in config["process"]["env"]]
    visible, env = dict(entries).get("NVIDIA_VISIBLE_DEVICES", ""), dict(reversed(entries))
    if "cgpu-hook-fails" in state["faults"] or arguments != ["prestart"]:
        sys.exit("Error occurs when creating cGPU instance")
    gpus = [gpu for gpu in state["gpus"] if gpu["uuid"] in visible]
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
