"""The namespaces and cgroups that keep a full node from touching the machine."""

import contextlib
import os
import shlex
import shutil
import subprocess
import time
from pathlib import Path

from gpu_sandbox.errors import SandboxError

NODE_ADDRESS = "192.0.2.1"  # from a range for documentation; the kubelet refuses loopback
API_SERVICE_ADDRESS = "10.96.0.1"
_CGROUPS = Path("/sys/fs/cgroup")
_UNSHARE = [
    "unshare",
    "--net",
    "--mount",
    "--pid",
    "--uts",
    "--ipc",
    "--cgroup",
    "--fork",
    "--mount-proc",
]
# The kubelet sets these for the whole machine unless it finds them so already.
_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}


def obstacle() -> str | None:
    """Why this machine cannot run a real kubelet for us."""
    if os.geteuid():
        return "not running as root"
    if missing := [tool for tool in ("unshare", "nsenter", "mount") if not shutil.which(tool)]:
        return f"{missing[0]} is not installed"
    if subprocess.run([*_UNSHARE, "true"], capture_output=True, check=False).returncode:
        return "namespaces cannot be created"
    hierarchies = _hierarchies()
    if not hierarchies or not all(os.access(own, os.W_OK) for _, _, own in hierarchies):
        return "cgroups are not writable"
    control = _CGROUPS / "cgroup.subtree_control"
    if control.exists() and not {"cpu", "memory"} <= set(control.read_text().split()):
        return "the cpu and memory cgroup controllers are not delegated"
    return None


def _hierarchies() -> list[tuple[Path, str, Path]]:
    """For each cgroup mount: where it is, how to mount it again, and the cgroup to work below."""
    memberships = [
        line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()
    ]
    found = []
    for _, where, kind, options, *_ in map(
        str.split, Path("/proc/mounts").read_text().splitlines()
    ):
        mount = Path(where)
        if kind == "cgroup2" and mount.is_relative_to(_CGROUPS):
            found.append((mount, "-t cgroup2", mount))
        elif kind == "cgroup" and mount.is_relative_to(_CGROUPS):
            for _, controllers, path in memberships:
                if controllers and set(controllers.split(",")) <= set(options.split(",")):
                    own = mount / path.lstrip("/")
                    listed = (
                        f"none,{controllers}" if controllers.startswith("name=") else controllers
                    )
                    found.append((mount, f"-t cgroup -o {listed}", own if own.exists() else mount))
    return found


def make_cgroups(name: str) -> list[Path]:
    groups = [own / name for _, _, own in _hierarchies()]
    for group in groups:
        group.mkdir(exist_ok=True)
        for setting in ("cpuset.cpus", "cpuset.mems"):
            if (group / "tasks").exists() and (group / setting).exists():
                (group / setting).write_text((group.parent / setting).read_text())
    return groups


def remove_cgroups(groups: list[Path]) -> None:
    deadline = time.monotonic() + 20
    while remaining := [group for group in groups if group.exists()]:
        for group in remaining:
            for folder, _, _ in os.walk(group, topdown=False):
                with contextlib.suppress(OSError):
                    Path(folder).rmdir()
        if time.monotonic() > deadline:
            raise SandboxError(f"the cgroup {remaining[0]} is still in use")
        time.sleep(0.05)


def _cgroup_steps() -> list[str]:
    hierarchies = _hierarchies()
    if [mount for mount, _, _ in hierarchies] == [_CGROUPS]:
        # Version 2 lets a cgroup have either processes or controllers for its children.
        return [
            f"umount -l {_CGROUPS}; mount -t cgroup2 cgroup2 {_CGROUPS}; mkdir {_CGROUPS}/init",
            f"echo 1 > {_CGROUPS}/init/cgroup.procs",
            f"for c in $(cat {_CGROUPS}/cgroup.controllers); do "
            f"echo +$c > {_CGROUPS}/cgroup.subtree_control; done",
        ]
    links = [f"ln -s {link.readlink()} {link}" for link in _CGROUPS.iterdir() if link.is_symlink()]
    mounts = [f"mkdir {mount}; mount {how} cgroup {mount}" for mount, how, _ in hierarchies]
    return [f"umount -l {_CGROUPS}; mount -t tmpfs cgroups {_CGROUPS}", *mounts, *links]


def isolated(command: list[str], busybox: Path, cgroups: list[Path]) -> list[str]:
    """Wraps `command` to be process 1 of a machine of its own, which ends when it does."""
    ip = f"{shlex.quote(str(busybox))} ip"
    steps = [
        "set -e",
        *_cgroup_steps(),
        *(
            f"mount -t tmpfs -o mode=755 sandbox {folder}"
            for folder in ("/run", "/var/log", "/var/lib")
        ),
        *(
            f"[ ! -d {folder} ] || mount -t tmpfs sandbox {folder}"
            for folder in ("/etc/cdi", "/etc/cni")
        ),
        "mount --make-rshared /",
        "mkdir /run/sysctl",
        *(
            f"echo {value} > /run/sysctl/{index}; mount --bind /run/sysctl/{index} /proc/sys/{name}"
            for index, (name, value) in enumerate(_SYSCTLS.items())
            if Path("/proc/sys", name).exists()
        ),
        f"{ip} link set lo up; {ip} addr add {API_SERVICE_ADDRESS}/32 dev lo",
        f"{ip} link add node0 type bridge; {ip} addr add {NODE_ADDRESS}/24 dev node0; {ip} link set node0 up",
        f"exec {shlex.join(command)}",
    ]
    # Only the inner shell joins: version 2 lets no process stay in the namespace's root.
    join = "".join(f"echo $$ > {shlex.quote(str(group / 'cgroup.procs'))}; " for group in cgroups)
    inner = ["unshare", "--cgroup", "sh", "-c", "\n".join(steps)]
    outer = [flag for flag in _UNSHARE if flag != "--cgroup"]
    return [*outer, "--kill-child", "sh", "-c", f"set -e; {join} exec {shlex.join(inner)}"]


def entering(unshare_pid: int) -> list[str]:
    """The prefix that runs a command inside, in the current folder."""
    namespaces = {"net": "net", "mount": "mnt", "uts": "uts", "pid": "pid_for_children"}
    files = [f"--{flag}=/proc/{unshare_pid}/ns/{name}" for flag, name in namespaces.items()]
    return ["nsenter", *files, "--", "sh", "-c", 'cd "$0" 2>/dev/null; exec "$@"', str(Path.cwd())]
