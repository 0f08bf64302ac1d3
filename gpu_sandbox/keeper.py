"""The sandbox's init. It starts processes on request, restarts those that exit, and reaps."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_sandbox.errors import SandboxError

_SOCKET = "keeper.sock"
_RESTART_SECONDS = 0.5
_PR_SET_CHILD_SUBREAPER = 36


@contextlib.contextmanager
def short_path(path: Path) -> Iterator[str]:
    """A short way to a socket: its path may be 108 bytes at most, and the folder may be anywhere."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def ask(folder: Path, **request: object) -> Any:
    try:
        with socket.socket(socket.AF_UNIX) as link, short_path(folder / _SOCKET) as path:
            link.settimeout(30)
            link.connect(path)
            link.sendall(json.dumps(request).encode() + b"\n")
            reply = json.loads(link.makefile().readline())
    except (OSError, ValueError) as error:
        raise SandboxError(
            f"no sandbox runs in {folder}; start one with `gpu-sandbox up`"
        ) from error
    if "error" in reply:
        raise SandboxError(reply["error"])
    return reply["result"]


@dataclass
class _Child:
    command: list[str]
    environment: dict[str, str]
    pid: int = 0
    wanted: bool = True
    not_before: float = 0


class _Keeper:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._children: dict[str, _Child] = {}

    def tend(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                for child in self._children.values():
                    if child.pid == pid:
                        child.pid, child.not_before = 0, time.monotonic() + _RESTART_SECONDS
        for name, child in self._children.items():
            if child.wanted and not child.pid and time.monotonic() >= child.not_before:
                log = (
                    os.POSIX_SPAWN_OPEN,
                    1,
                    str(self._folder / f"logs/{name}.log"),
                    os.O_WRONLY | os.O_CREAT | os.O_APPEND,
                    0o644,
                )
                child.pid = os.posix_spawn(
                    child.command[0],
                    child.command,
                    os.environ | child.environment,
                    file_actions=[log, (os.POSIX_SPAWN_DUP2, 1, 2)],
                    setsid=True,
                )

    def run(self, name: str, command: list[str], environment: dict[str, str]) -> None:
        if name in self._children:
            self.stop(name, signal.SIGTERM)
        self._children[name] = _Child(command, environment)
        self.tend()

    def start(self, name: str) -> None:
        self._children[name].wanted, self._children[name].not_before = True, 0
        self.tend()

    def stop(self, name: str, number: int) -> None:
        child, deadline = self._children[name], time.monotonic() + 10
        child.wanted = False
        self.send(name, number)
        while child.pid:
            if time.monotonic() > deadline:
                self.send(name, signal.SIGKILL)
            time.sleep(0.01)
            self.tend()

    def send(self, name: str, number: int) -> None:
        if pid := self._children[name].pid:
            os.kill(pid, number)

    def pids(self) -> dict[str, int]:
        return {name: child.pid for name, child in self._children.items()}

    def kill_all(self) -> None:
        """Kills every descendant. Orphans become our children, so each is reached in the end."""
        own = Path(f"/proc/self/task/{os.getpid()}/children")
        with contextlib.suppress(ChildProcessError):
            while True:
                for pid in own.read_text().split() if own.exists() else _children_by_scan():
                    os.kill(int(pid), signal.SIGKILL)
                os.wait()


def _children_by_scan() -> Iterator[str]:
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(status.read_text().rpartition(")")[2].split()[1]) == os.getpid():
                yield status.parent.name


def main(folder: Path) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    keeper = _Keeper(folder)
    with socket.socket(socket.AF_UNIX) as listener, short_path(folder / _SOCKET) as path:
        listener.bind(path)
        listener.listen()
        listener.settimeout(0.1)
        try:
            while True:
                keeper.tend()
                with contextlib.suppress(OSError, ValueError), listener.accept()[0] as link:
                    request = json.loads(link.makefile().readline())
                    try:
                        reply = {"result": getattr(keeper, request.pop("action"))(**request)}
                    except (KeyError, OSError) as error:
                        reply = {
                            "error": f"cannot do that to process {request.get('name')}: {error!r}"
                        }
                    link.sendall(json.dumps(reply).encode() + b"\n")
        finally:
            keeper.kill_all()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
