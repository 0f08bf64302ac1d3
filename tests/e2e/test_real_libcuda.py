import re
import shutil
import subprocess
from pathlib import Path

import pytest

from gpu_sandbox import images, programs, real_node
from gpu_sandbox.hardware.state import library_folder
from tests.support import make
from tests.support.nvidia import real_driver_root


@pytest.mark.slow
def test_nvidias_real_libcuda_loads_in_a_container_from_the_cdi_spec_alone(cluster):
    """The image has glibc and nothing of NVIDIA's: no link, no ld.so.cache, no library path."""
    real = next(real_driver_root().rglob("libcuda.so.5*"))
    cluster.use_gpus(
        "t4",
        prepare=lambda m: shutil.copyfile(
            real, (library_folder(m.folder) / "libcuda.so.1").resolve()
        ),
    )
    program = shutil.which("env")
    needed = set(
        re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", real, program], text=True))
    )
    files = {path.lstrip("/"): Path(path).read_bytes() for path in needed} | {
        "glibc-env": Path(program).read_bytes()
    }
    archive = cluster.sandbox.folder / "cache/glibc.tar"
    archive.write_bytes(
        images.workload_archive(programs.node_runtime() / "usr/bin/busybox", ["glibc:1"], files)
    )
    real_node.ctr(cluster.sandbox, "images", "import", archive)

    containers = [
        make.container("with", ["cuda"], image="glibc:1"),
        make.container("without", image="glibc:1"),
    ]
    cluster.start("cuda", containers=containers)
    cluster.running("cuda")
    script = "LD_DEBUG=libs LD_PRELOAD=libcuda.so.1 /glibc-env true 2>&1"
    assert re.search(
        r"calling init: \S*/libcuda\.so\.1", cluster.shell("cuda", script, container="with")
    )
    assert "cannot be preloaded" in cluster.shell("cuda", script, container="without")
