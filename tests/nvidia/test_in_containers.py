"""NVIDIA's real libcuda and hook, and Triton's look-up, in real containers."""

import contextlib
import shutil

import pytest

from dra_driver.gpu.driver_root import TRIPLET
from gpu_sandbox import driver_image, real_node
from gpu_sandbox.hardware.state import library_folder
from tests.support import make, nvidia
from tests.support.cluster import Cluster, need_real_kubelet

pytestmark = [pytest.mark.upstream, pytest.mark.timeout(1200)]  # the first may build the image
CUDA_VERSION = """
import ctypes
version = ctypes.c_int()
ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
print(version.value)
"""
TRITON = """
import sys
sys.path.append("/triton")
from triton.backends.nvidia.driver import libcuda_dirs
print(*libcuda_dirs())
"""


@pytest.fixture(scope="module")
def with_real_libcuda(tmp_path_factory):
    """It is R550's, under the name of the simulated R570. The driver's image serves as a workload."""
    need_real_kubelet()
    with Cluster.up(tmp_path_factory.mktemp("nvidia"), gpus="t4:2") as cluster:
        real = next(nvidia.real_driver_root().rglob("libcuda.so.5*"))
        shutil.copyfile(real, library_folder(cluster.machine().folder) / "libcuda.so.1")
        real_node.ctr(cluster.sandbox, "images", "import", driver_image.build())
        yield cluster


@pytest.fixture
def cluster(with_real_libcuda):
    with with_real_libcuda.test():
        yield with_real_libcuda


@contextlib.contextmanager
def toolkit_installed(cluster):
    """In the sandbox's own mount namespace."""
    layers = f"lowerdir={nvidia.toolkit()}:/usr/local/bin"
    cluster.run("mount", "-t", "overlay", "-o", layers, "overlay", "/usr/local/bin")
    try:
        yield
    finally:
        cluster.run("umount", "--lazy", "/usr/local/bin")


def start(cluster, name, *, compat=False):
    folders = {"triton": (nvidia.triton(), "/triton")}
    if compat:
        folders["compat"] = (
            nvidia.forward_compatible_driver() / "cuda-compat",
            "/usr/local/cuda/compat",
        )
    common = {
        "image": driver_image.NAME,
        "command": ["sleep", "3600"],
        "volumeMounts": [
            {"name": n, "mountPath": at, "readOnly": True} for n, (_, at) in folders.items()
        ],
    }
    cluster.start(
        name,
        containers=[make.container("main", [name], **common), make.container("no-gpu", **common)],
        volumes=[{"name": n, "hostPath": {"path": str(path)}} for n, (path, _) in folders.items()],
    )
    cluster.running(name)


def python(cluster, name, code, container="main"):
    where = ["-n", cluster.namespace, name, "-c", container]
    done = cluster.attempt("kubectl", "exec", *where, "--", "python3", "-c", code)
    return (done.stdout or done.stderr).strip()


def test_without_the_toolkit_triton_finds_libcuda(cluster):
    start(cluster, "plain")
    assert python(cluster, "plain", TRITON) == "/usr/local/nvidia/lib64"
    assert python(cluster, "plain", CUDA_VERSION) == "12040"
    assert "libcuda.so cannot found" in python(cluster, "plain", TRITON, "no-gpu")


def test_nvidias_hook_fills_the_cache_and_switches_to_an_images_newer_libcuda(cluster):
    with toolkit_installed(cluster):
        start(cluster, "plain")
        start(cluster, "newer", compat=True)
    assert python(cluster, "plain", TRITON).endswith(f"/lib/{TRIPLET}")
    assert python(cluster, "newer", TRITON).split()[0] == "/usr/local/cuda/compat"
    assert [python(cluster, name, CUDA_VERSION) for name in ("plain", "newer")] == [
        "12040",
        "13020",
    ]
