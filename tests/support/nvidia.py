"""NVIDIA's real programs and driver files, and Triton. For tests only; never shipped."""

import ctypes
import shutil
import sys
from pathlib import Path

import pytest

from dra_driver.mps_supervisor import daemon
from gpu_sandbox import go_modules, programs

_WHOLE_DRIVER = [
    *("libcuda1", "libcudadebugger1", "libegl-nvidia0", "libgles-nvidia1", "libgles-nvidia2"),
    *("libglx-nvidia0", "libnvcuvid1", "libnvidia-allocator1", "libnvidia-api1", "libnvidia-cfg1"),
    *("libnvidia-eglcore", "libnvidia-encode1", "libnvidia-fbc1", "libnvidia-glcore"),
    *("libnvidia-glvkspirv", "libnvidia-gpucomp", "libnvidia-ml1", "libnvidia-ngx1"),
    *("libnvidia-nvvm4", "libnvidia-opticalflow1", "libnvidia-pkcs11-openssl3"),
    *("libnvidia-ptxjitcompiler1", "libnvidia-rtcore", "nvidia-cuda-mps", "nvidia-smi"),
    *("nvidia-driver-bin", "nvidia-opencl-icd", "nvidia-opencl-common", "nvidia-egl-common"),
    *("nvidia-vulkan-common", "nvidia-vdpau-driver"),
]


def real_driver_root():
    if not shutil.which("apt-get"):
        pytest.skip("NVIDIA's files are fetched with apt-get")
    return programs.debian(
        "nvidia-550", ["nvidia-cuda-mps", "libnvidia-ml1", "libcuda1", "nvidia-smi"]
    )


def whole_driver_root():
    """With the libraries for video, graphics and OpenCL too."""
    return programs.debian("nvidia-550-whole", _WHOLE_DRIVER)


def daemon_555():
    return programs.debian("nvidia-mps-555", ["nvidia-cuda-mps"], "experimental")


def debian_12_runc():
    return programs.debian("runc-debian-12", ["runc"], "bookworm") / "usr/sbin"


def toolkit():
    commands = "github.com/NVIDIA/nvidia-container-toolkit/cmd"
    packages = [f"{commands}/nvidia-ctk", f"{commands}/nvidia-cdi-hook"]
    return go_modules.install_programs("nvidia-container-toolkit", "1.20.2", packages)


def forward_compatible_driver():
    what = "a forward-compatible libcuda"
    return programs.conda("cuda-compat-595", what, ["cuda-compat-impl 595.45.04.*"]).parent


def _wheel(name, version, what):
    """Unpacked, for the Python of the driver's image."""

    def fill(folder):
        uv = Path(sys.executable).with_name("uv")
        options = [
            "--no-deps",
            f"--python={sys.executable}",
            "--python-version=3.11",
            f"--target={folder}",
        ]
        programs.run([uv, "pip", "install", *options, f"{name}=={version}"])

    return programs.cached(f"{name}-{version}", what, fill)


def triton():
    return _wheel("triton", "3.9.0", "Triton")


def cuda_header():
    return _wheel("nvidia-cuda-runtime", "13.5.76", "CUDA's headers") / "nvidia/cu13/include/cuda.h"


def forbid_device_nodes(monkeypatch):
    """As root, NVIDIA's MPS server would leave a /dev/nvidiactl on this machine."""
    prepare_child, libc = daemon.die_with_parent, ctypes.CDLL(None)

    def without_mknod():
        prepare_child()
        libc.prctl(24, 27)  # PR_CAPBSET_DROP, CAP_MKNOD

    monkeypatch.setattr(daemon, "die_with_parent", without_mknod)


if __name__ == "__main__":
    for fetch in (
        whole_driver_root,
        daemon_555,
        debian_12_runc,
        forward_compatible_driver,
        triton,
        cuda_header,
        toolkit,
    ):
        fetch()
