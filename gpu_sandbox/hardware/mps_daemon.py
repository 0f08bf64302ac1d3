"""A stand-in for `nvidia-cuda-mps-control -f`. A test holds it to the real one's answers."""

import contextlib
import json
import os
import re
import socket
import sys
import time
from pathlib import Path

from . import state as store
from .driver_files import multi_user_flag
from .processes import is_on_gpu

_SUCCESS, _UNKNOWN_ERROR = 0, 999


def is_mps_client(process: store.Json) -> bool:
    return "daemon" not in process and not process.get("stray") and is_on_gpu(process)


class Daemon:
    """Answers the control commands, and keeps the servers that they start."""

    def __init__(self, machine: Path, pipe: Path) -> None:
        self._machine = machine
        self._pipe = pipe
        self._devices = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        self._percent = 100.0
        self._limits_mib: dict[str, int] = {}
        self._server = 0

    def answer(self, line: str) -> str:
        match line.split():
            case ["set_default_active_thread_percentage", value]:
                if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value) and 0 < float(value) <= 100:
                    self._percent = float(value)
                return f"{self._percent:.1f}\n"
            case ["get_default_active_thread_percentage"]:
                return f"{self._percent:.1f}\n"
            case ["set_default_device_pinned_mem_limit", device, value] if value[:-1].isdigit():
                self._limits_mib[device] = int(value[:-1]) * (1024 if value.endswith("G") else 1)
                return ""
            case ["get_default_device_pinned_mem_limit", device]:
                mib = self._limits_mib.get(device, 0)
                amount = f"{mib // 1024}G" if mib >= 1024 else f"{mib}M"
                return f"{amount}\n" if mib else ""
            case words:
                return self._answer_about_server(words)

    def _answer_about_server(self, words: list[str]) -> str:
        match words:
            case ["start_server", "-uid", _]:
                return self._start_server()
            case ["get_server_list"]:
                return f"{self._server}\n" if self._server else ""
            case ["get_server_status", pid]:
                is_ours = pid == str(self._server)
                return f"{self._status()}\n" if is_ours else f"Server {pid} not found\n"
            case ["get_client_list", server] if server == str(self._server):
                return "".join(f"{p['pid']}\n" for p in self._processes() if is_mps_client(p))
            case ["terminate_client", server, pid] if server == str(self._server):
                return self._terminate(int(pid))
            case ["simulated_client"]:
                # The simulated libcuda asks this, in place of the real ones' private protocol.
                ceiling = {"percent": self._percent, "limits_mib": self._limits_mib}
                ceiling["status"] = self._status()
                return json.dumps({"devices": self._devices, **ceiling}) + "\n"
            case ["quit"]:
                sys.exit(0)
            case _:
                return f'Unknown command "{words[0]}"\n' if words else ""

    def _start_server(self) -> str:
        if self._server:
            return ""
        state = store.read(self._machine)
        gpus = [g for g in state["gpus"] if self._device_on(g)]
        time.sleep(max((gpu["mps_delay_seconds"] for gpu in gpus), default=0))
        if not gpus or any(gpu["mps_server_exits"] or gpu["lost"] for gpu in gpus):
            print("[Other] Failed to start : no CUDA-capable device is detected")
            print("[Control] Server 1 exited with status 1", flush=True)
            return ""
        self._server = 4_000_000 + int.from_bytes(os.urandom(2))
        lock = self._machine / f"proc/{self._server}/comm"
        lock.parent.mkdir(exist_ok=True)
        store.hold(lock, "nvidia-cuda-mps\n")
        with store.changing(self._machine) as state:
            for gpu in state["gpus"]:
                if device := self._device_on(gpu):
                    server = {"pid": self._server, "mib": 28, "device": device, "lock": str(lock)}
                    gpu["processes"] = [
                        p for p in gpu["processes"] if not ("lock" in p and p["device"] == device)
                    ]
                    gpu["processes"].append(server | {"daemon": os.getpid()})
        return ""

    def _processes(self) -> list[store.Json]:
        gpus = filter(self._device_on, store.read(self._machine)["gpus"])
        return [process for gpu in gpus for process in gpu["processes"]]

    def _status(self) -> str:
        processes = self._processes()
        server = next((p for p in processes if p["pid"] == self._server), {})
        clients = {p["pid"] for p in processes if is_mps_client(p)}
        return "FAULT" if clients & set(server.get("affected", ())) else "ACTIVE"

    def _terminate(self, pid: int) -> str:
        """Ends a client, and answers with CUDA's result code."""
        with store.changing(self._machine) as state:
            for gpu in filter(self._device_on, state["gpus"]):
                if gpu["mps_terminate_fails"]:
                    return f"{_UNKNOWN_ERROR}\n"
                gpu["processes"] = [p for p in gpu["processes"] if p["pid"] != pid]
        return f"{_SUCCESS}\n"

    def _device_on(self, gpu: store.Json) -> str | None:
        uuids = [i["uuid"] for i in gpu["instances"]] if gpu["mig"] else [gpu["uuid"]]
        return next((device for device in self._devices if device in uuids), None)

    def serve(self) -> None:
        os.chdir(self._pipe)  # a socket's path is limited to 108 bytes
        for name in ("control", "control_privileged", "log"):
            Path(name).unlink(missing_ok=True)
        Path("control_lock").touch()
        Path("nvidia-cuda-mps-control.pid").write_text(f"{os.getpid()}\n")
        os.mkfifo("log")
        with socket.socket(socket.AF_UNIX) as privileged, socket.socket(socket.AF_UNIX) as control:
            privileged.bind("control_privileged")
            control.bind("control.new")
            control.listen()
            Path("control.new").chmod(0o666)
            Path("control.new").rename("control")
            while True:
                connection, _ = control.accept()
                with contextlib.suppress(OSError), connection, connection.makefile("rw") as stream:
                    for line in stream.readlines():
                        stream.write(self.answer(line))
                    stream.flush()


def main(machine: Path, arguments: list[str]) -> None:
    if set(arguments) - {"-f", multi_user_flag(store.read(machine))}:
        sys.exit("Unknown option")
    Daemon(machine, Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"])).serve()
