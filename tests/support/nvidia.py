"""NVIDIA's real driver files, from Debian's non-free archive. For tests only; never shipped."""

import shutil

import pytest

from gpu_sandbox import programs


def real_driver_root():
    if not shutil.which("apt-get"):
        pytest.skip("NVIDIA's files are fetched with apt-get")
    return programs.debian(
        "nvidia-550", ["nvidia-cuda-mps", "libnvidia-ml1", "libcuda1", "nvidia-smi"]
    )
