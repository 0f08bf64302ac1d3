"""One node's simulated hardware, and everything that can be made to happen to it."""

import contextlib
import shutil
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from . import cgroups, driver_files, nvml, pids, processes
from . import state as store
from .models import HOPPER, MODELS, parse_gpus
from .mps_daemon import is_mps_client
from .state import Json

DRIVER_VERSION = "570.86.15"
CGROUP_BACKEND = "dmem"
RAM_MIB = 256 * 1024
_CGPU_INSTANCES = 20
_FIRST_PID = 3_000_000
# The recovery action that the driver asks for after an Xid, as NVML numbers them. After those for
# which NVIDIA's catalogue says to ignore them or to restart the application, it asks for none.
_RESET, _REBOOT, _DRAIN_P2P, _DRAIN_AND_RESET = 1, 2, 3, 4
_RECOVERY_ACTIONS = dict.fromkeys((46, 48, 62, 64, 95, 110, 119, 120, 136, 140, 143), _RESET)
_RECOVERY_ACTIONS |= dict.fromkeys((155, 156, 158), _RESET)
_RECOVERY_ACTIONS |= {79: _REBOOT, 74: _DRAIN_P2P, 63: _DRAIN_AND_RESET}
_HEALTHY = {"lost": False, "hangs": False, "recovery_action": 0, "mig_stuck": False}
_HEALTHY |= {"mps_terminate_fails": False, "hanging_call": False}
_HEALTHY |= {"mps_server_exits": False, "mps_delay_seconds": False, "lookup_seconds": False}


def _at_boot(mig: bool) -> Json:
    """The part of a GPU's state that a reboot resets."""
    return {
        **_HEALTHY,
        "mig": mig,
        "mig_pending": mig,
        "compute_mode": 0,
        "time_slice": 0,
        "cgroup_limits": {},
        "instances": [],
        "processes": [],
        "failing": {},
    }


class Container(NamedTuple):
    """Where a pod's load runs."""

    cgroup: str
    pid: int | None = None
    """Of a real container's first process, which then stands for the load."""
    ram_limits: Mapping[str, int] = {}
    """Of a made-up container: in bytes, by cgroup."""


class Machine:
    """The handle by which the sandbox and tests build a node's hardware and change it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.driver_root = folder / "driver"
        self.proc_root = folder / "proc"
        self.sys_root = folder / "sys"
        self.cgpu_hook = folder / "cgpu-hook"
        self.environment = {"PYTHONPATH": str(folder / "python")}

    def plugin_flags(self) -> list[str]:
        return [f"--proc-root={self.proc_root}", f"--sys-root={self.sys_root}"]

    def build(
        self,
        gpus: str,
        *,
        cgpu: bool = False,
        mps_multi_user: bool = False,
        driver: str = DRIVER_VERSION,
        cgroup_backend: str = CGROUP_BACKEND,
    ) -> "Machine":
        """Puts these GPUs in, in place of any that it had."""
        state = {
            "driver_version": driver,
            "cgroup_backend": cgroup_backend,
            "mps_multi_user": mps_multi_user,
            "nvml_start_seconds": 0,
            "copy_time_scale": 1,
            "ram_mib": RAM_MIB,
            "jitters": False,
            "xids": [],
            "faults": [],
            "gpus": [self._gpu(minor, *entry) for minor, entry in enumerate(parse_gpus(gpus))],
        }
        for folder in (self.proc_root, self.sys_root, self.driver_root / "dev"):
            shutil.rmtree(folder, ignore_errors=True)
        (self.proc_root / "sys/kernel/random").mkdir(parents=True)
        (self.sys_root / "fs/cgroup").mkdir(parents=True)
        cgroups.mount(self.folder, state)
        (self.folder / "clients").mkdir(exist_ok=True)
        (self.folder / "clients").chmod(0o1777)  # containers of any user are clients
        self._new_boot()
        driver_files.install_support(self.folder)
        driver_files.install_driver(self.folder, state)
        driver_files.make_device_nodes(self.folder, state)
        for gpu in self.gpus():
            self._plug_in(gpu, cgpu=cgpu)
        return self

    def _gpu(self, minor: int, model: str, mig: bool) -> Json:
        return {
            **_at_boot(mig),
            "model": model,
            "uuid": f"GPU-{uuid.uuid4()}",
            "minor": minor,
            "bus": 0x10 + 8 * minor,
            "vgpu": False,
            "resets": 0,
        }

    def _plug_in(self, gpu: Json, *, cgpu: bool) -> None:
        bus_id = f"0000:{gpu['bus']:02x}:00.0"
        device = self.sys_root / f"devices/pci0000:{gpu['minor'] // 2:02x}/{bus_id}"
        device.mkdir(parents=True)
        for name in driver_files.drm_names(gpu):
            (device / "drm" / name).mkdir(parents=True)
        (device / "numa_node").write_text(f"{gpu['minor'] // 4}\n")
        (self.sys_root / "bus/pci/devices").mkdir(parents=True, exist_ok=True)
        (self.sys_root / "bus/pci/devices" / bus_id).symlink_to(device)
        if cgpu:
            (tree := self.proc_root / f"cgpu_km/{gpu['minor']}").mkdir(parents=True)
            (tree.parent / "version").write_text("1.5.20\n")
            for name, value in {
                "policy": 5,
                "max_inst": _CGPU_INSTANCES,
                "free_weight": _CGPU_INSTANCES,
            }.items():
                (tree / name).write_text(f"{value}\n")

    def _new_boot(self) -> None:
        (self.proc_root / "sys/kernel/random/boot_id").write_text(f"{uuid.uuid4()}\n")

    def gpus(self) -> list[Json]:
        return list(store.read(self.folder)["gpus"])

    @contextlib.contextmanager
    def changing_gpu(self, index: int) -> Iterator[Json]:
        with store.changing(self.folder) as state:
            if not 0 <= index < len(state["gpus"]):
                raise ValueError(f"there is no GPU {index}; the node has {len(state['gpus'])}")
            yield state["gpus"][index]

    def reboot(self, *, shuffle: bool = False) -> None:
        """Resets the GPUs. Ampere takes up its pending MIG mode and keeps it; Hopper loses the mode."""
        self._new_boot()
        with store.changing(self.folder) as state:
            for gpu in state["gpus"]:
                gpu |= _at_boot(gpu["mig_pending"] and MODELS[gpu["model"]].architecture < HOPPER)
                gpu["resets"] += 1
            if shuffle:
                state["gpus"] = state["gpus"][1:] + state["gpus"][:1]

    def set(self, index: int, **flags: object) -> None:
        with self.changing_gpu(index) as gpu:
            gpu.update(flags)

    def set_node(self, **settings: object) -> None:
        """Sets `ram_mib`, `copy_time_scale` (0 makes a checkpoint's copies instant) or `jitters`."""
        with store.changing(self.folder) as state:
            state.update(settings)

    def repair(self, index: int) -> None:
        with self.changing_gpu(index) as gpu:
            gpu.update(_HEALTHY, failing={})
            gpu["processes"] = [p for p in gpu["processes"] if not p.get("stray")]
            for instance in gpu["instances"]:
                instance.pop("held_open", None)

    def raise_xid(self, index: int, xid: int, instance_id: int | None = None) -> None:
        with self.changing_gpu(index) as gpu:
            if instance_id is None and gpu["recovery_action"] not in (_RESET, _REBOOT):
                gpu["recovery_action"] = _RECOVERY_ACTIONS.get(xid, gpu["recovery_action"])
        with store.changing(self.folder) as state:
            state["xids"].append({"minor": gpu["minor"], "xid": xid, "instance": instance_id})

    def fail_call(
        self, index: int, call: str, code: int = nvml.UNKNOWN, *, once: bool = False
    ) -> None:
        with self.changing_gpu(index) as gpu:
            gpu["failing"][call] = {"code": code, "once": once}

    def set_fault(self, name: str, *, present: bool = True) -> None:
        with store.changing(self.folder) as state:
            state["faults"] = sorted({*state["faults"]} - {name} | ({name} if present else set()))
            has_v2 = (self.cgroup("/").folder / cgroups.CONTROLLERS).exists()
            if name == "cgroup-v1" and present == has_v2:
                cgroups.mount(self.folder, state)

    def cgroup(self, name: str) -> cgroups.Cgroup:
        return cgroups.Cgroup(self.folder, name)

    def hold_instances_open(self, index: int) -> None:
        """Keeps MIG instances busy, as DCGM sometimes does until it is restarted."""
        with self.changing_gpu(index) as gpu:
            for instance in gpu["instances"]:
                instance["held_open"] = True

    def add_instance(self, index: int, profile_name: str, start: int) -> None:
        """Makes a MIG instance as an administrator would, with the largest compute profile."""
        with self.changing_gpu(index) as gpu:
            model = MODELS[gpu["model"]]
            profile = next(p for p in model.profiles if p.name == profile_name)
            offered = model.compute_profiles(profile)
            instance = nvml.add_instance(gpu, profile, start)
            instance |= {"uuid": f"MIG-{uuid.uuid4()}", "by_hand": True}
            instance["compute_profile"] = max(offered, key=lambda kind: offered[kind])

    def _new_process(self, container: Container) -> Json:
        """Call it while the state is being changed, so that no pid is given twice."""
        process: Json = {"cgroup": container.cgroup}
        if container.pid:
            return process | {"pid": container.pid, "real": pids.identity(container.pid)}
        taken = (int(entry.name) for entry in self.proc_root.glob("[0-9]*"))
        pid = 1 + max([_FIRST_PID, *taken])
        (self.proc_root / str(pid)).mkdir()
        (self.proc_root / f"{pid}/cgroup").write_text(f"0::{container.cgroup}\n")
        ticks = int(time.monotonic() * 100)
        (self.proc_root / f"{pid}/stat").write_text(
            f"{pid} (python) S{' 0' * 18} {ticks}{' 0' * 30}\n"
        )
        return process | {"pid": pid, "ram_limits": dict(container.ram_limits)}

    def _drop(self, gpu: Json, process: Json) -> None:
        gpu["processes"].remove(process)
        if "real" not in process:
            shutil.rmtree(self.proc_root / str(process["pid"]), ignore_errors=True)

    def set_load(
        self, pod_uid: str, gpu_uuids: Collection[str], container: Container, mib: int, busy: int
    ) -> None:
        """Starts or changes a pod's one process on each of these GPUs."""
        with store.changing(self.folder) as state:
            for gpu in (gpu for gpu in state["gpus"] if gpu["uuid"] in gpu_uuids):
                process = next((p for p in gpu["processes"] if p.get("pod") == pod_uid), None)
                if process and container.pid and not processes.is_alive(process):
                    self._drop(gpu, process)  # the container has restarted
                    process = None
                if process is None:
                    process = self._new_process(container) | {"pod": pod_uid}
                    gpu["processes"].append(process)
                can_allocate = processes.state_of(process) == processes.RUNNING
                processes.update(process, busy=busy, **{"mib" if can_allocate else "next_mib": mib})

    def loads(self) -> dict[str, Json]:
        """By its pod's UID, each load's process."""
        return {p["pod"]: p for gpu in self.gpus() for p in gpu["processes"] if "pod" in p}

    def end_load(self, pod_uid: str) -> None:
        with store.changing(self.folder) as state:
            for gpu in state["gpus"]:
                for process in [p for p in gpu["processes"] if p.get("pod") == pod_uid]:
                    self._drop(gpu, process)

    def add_process(
        self,
        index: int,
        mib: int,
        pod_uid: str | None,
        busy_percent: int = 0,
        ram_limit_mib: int | None = None,
        **details: object,
    ) -> int:
        """Adds one and returns its pid.

        `details` may have `device` (a MIG UUID), `graphics`, and `managed` for managed memory.
        """
        cgroup = f"/kubepods-pod{pod_uid.replace('-', '_')}.slice" if pod_uid else "/user.slice"
        limits = {cgroup: ram_limit_mib * 2**20} if ram_limit_mib else {}
        with self.changing_gpu(index) as gpu:
            process = self._new_process(Container(cgroup, ram_limits=limits))
            processes.update(process, mib=mib, busy=busy_percent, stray=pod_uid is None, **details)
            gpu["processes"].append(process)
        return int(process["pid"])

    def process(self, pid: int) -> Json | None:
        """A live one, made up or real. `processes` has the questions to ask of it."""
        everywhere = processes.everywhere(self.folder, store.read(self.folder))
        return next((process for _, process in everywhere if process["pid"] == pid), None)

    def set_busy(self, pid: int, percent: int) -> None:
        with processes.changing(self.folder, {"pid": pid}) as process:
            if process is None:
                raise ValueError(f"there is no made-up process {pid}")
            processes.update(process, busy=percent)

    def end_process(self, pid: int) -> None:
        with store.changing(self.folder) as state:
            for gpu in state["gpus"]:
                gpu["processes"] = [p for p in gpu["processes"] if p["pid"] != pid]
        shutil.rmtree(self.proc_root / str(pid))

    def fault_mps_server(self, index: int) -> None:
        """Puts the server in FAULT, as a bad address does, until each present client has ended."""
        with self.changing_gpu(index) as gpu:
            servers = [p for p in gpu["processes"] if "daemon" in p and processes.is_alive(p)]
            clients = [p["pid"] for p in gpu["processes"] if is_mps_client(p)]
            if not servers or not clients:
                raise ValueError(f"GPU {index} has no MPS server with a client")
            servers[0]["affected"] = clients
        self.raise_xid(index, 31)

    def mps_daemon_pids(self) -> list[int]:
        servers = (p for gpu in self.gpus() for p in gpu["processes"] if "daemon" in p)
        return sorted({server["daemon"] for server in servers if processes.is_alive(server)})

    def remove_driver(self) -> None:
        shutil.rmtree(self.driver_root / "usr")

    def remove_device_nodes(self) -> None:
        """Removes them, as a reboot does on a host that has no udev rule for them."""
        shutil.rmtree(self.driver_root / "dev")
        store.list_device_majors(self.folder, uvm_loaded=False)

    def install_driver(self, version: str | None = None) -> None:
        """Installs the GPU driver, which also brings back missing device nodes."""
        with store.changing(self.folder) as state:
            if version or not (self.driver_root / "usr").exists():
                state["driver_version"] = version or state["driver_version"]
                for gpu in state["gpus"]:
                    gpu["resets"] += 1
                driver_files.install_driver(self.folder, state)
            driver_files.make_device_nodes(self.folder, state)
