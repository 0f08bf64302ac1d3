"""Finds and kills the processes of pods' containers.

A signal goes to a pid in this process's own namespace, so only its own /proc is ever read here.
With hostPID that is the host's.
"""

import contextlib
import errno
import os
import re
import signal
from collections.abc import Callable, Collection
from pathlib import Path

from gpu_core.runtime.files import read_or_none
from gpu_core.runtime.steps import Steps

_PROC = Path("/proc")
# A pod's cgroup also holds the runtime's monitors, such as crio-conmon-ID, which report the exit.
_CONTAINER = re.compile(
    r"(?m)[/:](?:cri-containerd-|crio-|docker-)?[0-9a-f]{64}(?:\.scope)?(?:/|$)"
)

PodUidIn = Callable[[str], str | None]
"""From the text of a process's cgroup file to its pod's UID."""


def owner(cgroups: str, pod_uid_in: PodUidIn) -> str | None:
    """The UID of the pod in one of whose containers a process with these cgroups runs."""
    return pod_uid_in(cgroups) if _CONTAINER.search(cgroups) else None


def _owner_of(pid: int, pod_uid_in: PodUidIn) -> str | None:
    return owner(read_or_none(_PROC / str(pid) / "cgroup") or "", pod_uid_in)


def find(pod_uids: Collection[str], pod_uid_in: PodUidIn) -> Steps[dict[str, list[int]]]:
    """The pids of those of these pods that have any. It reads a file for every process."""
    found: dict[str, list[int]] = {}
    for pid in [int(entry.name) for entry in _PROC.iterdir() if entry.name.isdigit()]:
        if (uid := _owner_of(pid, pod_uid_in)) and uid in pod_uids:
            found.setdefault(uid, []).append(pid)
        yield
    return found


def kill(pid: int, pod_uid: str, pod_uid_in: PodUidIn) -> None:
    """Does nothing unless the process is still that pod's. Raises OSError."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        # Taken before the check, this handle cannot come to mean another process with the same pid.
        handle = os.open(_PROC / str(pid), os.O_RDONLY | os.O_DIRECTORY)
        try:
            if _owner_of(pid, pod_uid_in) == pod_uid:
                signal.pidfd_send_signal(handle, signal.SIGKILL)
        except OSError as error:
            if error.errno != errno.ENOSYS:
                raise
            os.kill(pid, signal.SIGKILL)  # Linux before 5.1
        finally:
            os.close(handle)
