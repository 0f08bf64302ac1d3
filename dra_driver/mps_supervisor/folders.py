"""A daemon's pipe, shm and log folders. Tenants write to the first two, so no link is followed."""

import contextlib
import ctypes
import os
import re
import shutil
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_CLONE_NEWNS = 0x20000
_MS_NOSUID_NODEV = 0x6
_MS_BIND = 0x1000
_MS_REC_SLAVE = 0x4000 | 0x80000
_MNT_DETACH_NOFOLLOW = 0x2 | 0x8
_LABEL_ATTRIBUTE = "security.selinux"
_CONTAINER_LABEL = b"system_u:object_r:container_file_t:s0"


def _check(result: int, action: str) -> None:
    if result:
        number = ctypes.get_errno()
        raise OSError(number, f"{action}: {os.strerror(number)}")


def _mount(
    source: Path | str, target: Path | str, kind: str, flags: int, options: str = ""
) -> None:
    source_b, target_b = os.fsencode(source), os.fsencode(target)
    result = _libc.mount(source_b, target_b, kind.encode(), ctypes.c_ulong(flags), options.encode())
    _check(result, f"mount {target}")


def _label_for_containers(folder: Path) -> None:
    """Under SELinux a container may use only what has this label. Elsewhere files have none."""
    with contextlib.suppress(OSError):
        if os.getxattr(folder, _LABEL_ATTRIBUTE):
            os.setxattr(folder, _LABEL_ATTRIBUTE, _CONTAINER_LABEL)


class Folders:
    """Makes, reads and removes the folders of one daemon."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.pipe, self.shm, self.log = root / "pipe", root / "shm", root / "log"
        self.spec_file = root / "daemon.json"

    def create(self, shm_size: str | None) -> None:
        """Keeps what exists: running containers have these very folders mounted."""
        for folder in (self.pipe, self.shm, self.log):
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o1777)  # the server runs as its clients' user
        if shm_size and not os.path.ismount(self.shm):
            _mount("shm", self.shm, "tmpfs", _MS_NOSUID_NODEV, f"size={shm_size},mode=1777")
        for folder in (self.pipe, self.shm):
            _label_for_containers(folder)

    def empty_pipe(self) -> None:
        for entry in os.scandir(self.pipe):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry.path)
            else:
                Path(entry.path).unlink(missing_ok=True)

    def take_shm(self) -> None:
        """Makes our shm folder the calling process's /dev/shm, unseen by any other process."""
        _check(_libc.unshare(_CLONE_NEWNS), "unshare")
        _mount("none", "/", "", _MS_REC_SLAVE)
        _mount(self.shm, "/dev/shm", "", _MS_BIND)

    def log_tail(self) -> str:
        lines = []
        for name in ("output.log", "control.log", "server.log"):
            try:
                file = os.open(self.log / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            except OSError:
                continue
            with os.fdopen(file, "rb") as log:
                log.seek(max(0, os.fstat(file).st_size - 2000))
                lines += log.read(2000).decode(errors="replace").strip().splitlines()
        telling = [
            line for line in lines if re.search("(?i)fail|error|cannot|exited", line)
        ] or lines
        return (
            "; ".join(line.partition("] ")[2] or line for line in telling[-2:])
            or "its logs are empty"
        )

    def remove(self) -> None:
        self.spec_file.unlink(missing_ok=True)
        if os.path.ismount(self.shm):
            _check(
                _libc.umount2(os.fsencode(self.shm), _MNT_DETACH_NOFOLLOW), f"unmount {self.shm}"
            )
        if self.root.exists():
            shutil.rmtree(self.root)


def die_with_parent() -> None:
    _libc.prctl(1, 9)  # PR_SET_PDEATHSIG, SIGKILL
