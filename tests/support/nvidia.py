"""NVIDIA's real driver files, from Debian's non-free archive. For tests only; never shipped."""

import ctypes
import shutil

import pytest

from dra_driver.mps_supervisor import daemon
from gpu_sandbox import programs


def real_driver_root():
    if not shutil.which("apt-get"):
        pytest.skip("NVIDIA's files are fetched with apt-get")
    return programs.debian(
        "nvidia-550", ["nvidia-cuda-mps", "libnvidia-ml1", "libcuda1", "nvidia-smi"]
    )


def forbid_device_nodes(monkeypatch):
    """As root, NVIDIA's MPS server would leave a /dev/nvidiactl on this machine."""
    prepare_child, libc = daemon.die_with_parent, ctypes.CDLL(None)

    def without_mknod():
        prepare_child()
        libc.prctl(24, 27)  # PR_CAPBSET_DROP, CAP_MKNOD

    monkeypatch.setattr(daemon, "die_with_parent", without_mknod)
