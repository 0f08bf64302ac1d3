"""Lays out a simulated driver root: libraries, programs and device nodes."""

import os
import shlex
import shutil
import stat
import sys
from pathlib import Path

from . import state as store

PACKAGE = "simulated_gpus"
_LIBRARIES = {
    "libnvidia-ml": ("libnvidia-ml.so.1", "libnvidia-ml.so"),
    "libcuda": ("libcuda.so.1", "libcuda.so"),
    "libnvidia-ptxjitcompiler": ("libnvidia-ptxjitcompiler.so.1",),
    "libnvidia-gpucomp": (),
    "libnvcuvid": ("libnvcuvid.so.1", "libnvcuvid.so"),
    "libnvidia-opticalflow": ("libnvidia-opticalflow.so.1",),
    "libnvidia-opencl": ("libnvidia-opencl.so.1",),
    "libEGL_nvidia": ("libEGL_nvidia.so.0",),
    "libGLX_nvidia": ("libGLX_nvidia.so.0",),
}
_CONFIGS = (
    "usr/share/glvnd/egl_vendor.d/10_nvidia.json",
    "usr/share/vulkan/icd.d/nvidia_icd.json",
    "etc/OpenCL/vendors/nvidia.icd",
)
_DOUBLE_DASH_FROM = 580

# Shell alone, because it runs in containers that have no Python.
_LIST_DEVICES = """
if [ "$#" = 0 ] || [ "$1" = -L ]; then
  for table in /usr/lib/*-linux-gnu/libnvidia-ml.so.1; do :; done
  [ -f "$table" ] || { echo "NVIDIA-SMI couldn't find libnvidia-ml.so library in your system."; exit 12; }
  gpus=0
  while IFS='|' read -r kind node uuid name; do
    [ -n "$uuid" ] && [ -e "/dev/$node" ] || continue
    if [ "$kind" = gpu ]; then
      echo "GPU $gpus: $name (UUID: $uuid)"; gpus=$((gpus + 1)); instances=0
    else
      printf '  MIG %-11s Device %2d: (UUID: %s)\\n' "$name" "$instances" "$uuid"
      instances=$((instances + 1))
    fi
  done < "$table"
  [ "$gpus" != 0 ] || { echo "No devices found."; exit 6; }
  exit 0
fi
"""

# Imports next to nothing, so that it starts about as fast as the real client.
_MPS_CLIENT = """
import _socket, posix, sys
link = _socket.socket(_socket.AF_UNIX)
try:
    posix.chdir(posix.environ[b"CUDA_MPS_PIPE_DIRECTORY"])
    link.connect("control")
except OSError:
    sys.exit("Cannot find MPS control daemon process")
link.sendall(sys.stdin.buffer.read())
link.shutdown(_socket.SHUT_WR)
while answer := link.recv(4096):
    posix.write(1, answer)
"""


def _script(path: Path, machine: Path, function: str, first: str = "") -> None:
    module, _, name = function.partition(":")
    code = (
        f"import sys, pathlib; sys.path.insert(0, {str(machine / 'python')!r}); "
        f"from {PACKAGE}.{module} import {name}; {name}(pathlib.Path({str(machine)!r}), sys.argv[1:])"
    )
    python = f'python={shlex.quote(os.path.realpath(sys.executable))}\n[ -x "$python" ] || python=python3'
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f'#!/bin/sh\n{python}\n{first}\nexec "$python" -I -S -c {shlex.quote(code)} "$@"\n'
    )
    path.chmod(0o755)


def multi_user_flag(state: store.Json) -> str | None:
    """The control daemon's flag for serving several users. None where it has no such mode."""
    if store.driver_series(state) >= _DOUBLE_DASH_FROM:
        return "--multiuser-server"
    return "-multiuser-server" if state["mps_multi_user"] else None


def drm_names(gpu: store.Json) -> tuple[str, str]:
    return f"card{gpu['minor'] + 1}", f"renderD{gpu['minor'] + 128}"


def install_driver(machine: Path, state: store.Json) -> None:
    folder, programs = store.library_folder(machine), machine / "driver/usr/bin"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for stem, aliases in _LIBRARIES.items():
        (library := folder / f"{stem}.so.{state['driver_version']}").touch()
        for alias in aliases:
            (folder / alias).symlink_to(library.name)
    (folder / "libcuda.so.1").write_text(f"{store.CUDA_MARKER}{machine}\n")
    for config in (machine / "driver" / path for path in _CONFIGS):
        config.parent.mkdir(parents=True, exist_ok=True)
        config.touch()
    _script(programs / "nvidia-modprobe", machine, "programs:nvidia_modprobe")
    _script(programs / "nvidia-smi", machine, "programs:nvidia_smi", _LIST_DEVICES)
    client = f'[ "$#" = 0 ] && exec "$python" -I -S -c {shlex.quote(_MPS_CLIENT)}'
    usage = f"# usage: -f {multi_user_flag(state) or ''}\n"
    _script(programs / "nvidia-cuda-mps-control", machine, "mps_daemon:main", usage + client)
    store.save(machine, state)


def make_device_nodes(machine: Path, state: store.Json) -> None:
    folder = machine / "driver/dev"
    (folder / "dri").mkdir(parents=True, exist_ok=True)
    store.list_device_majors(machine, uvm_loaded=True)
    names = [
        "nvidiactl",
        "nvidia-uvm",
        "nvidia-uvm-tools",
        *(f"nvidia{g['minor']}" for g in state["gpus"]),
        *(f"dri/{name}" for gpu in state["gpus"] for name in drm_names(gpu)),
    ]
    for node in (folder / name for name in names if not (folder / name).exists()):
        try:
            os.mknod(node, stat.S_IFCHR, os.makedev(1, 3))  # /dev/null's numbers
        except PermissionError:
            node.touch()
        node.chmod(0o666)


def install_support(machine: Path) -> None:
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(
        Path(__file__).parent, machine / "python" / PACKAGE, ignore=ignored, dirs_exist_ok=True
    )
    (machine / "python/sitecustomize.py").write_text(
        f"from {PACKAGE} import loader\n\nloader.install()\n"
    )
    _script(machine / "cgpu-hook", machine, "programs:cgpu_hook")
