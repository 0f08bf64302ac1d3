"""What a container is given of the driver. tests/nvidia runs NVIDIA's real programs on the same."""

import os
import shutil

import pytest

from gpu_sandbox.hardware.state import library_folder
from tests.dra_driver.conftest import targets
from tests.support import make

LIBRARIES = f"/usr/lib/{os.uname().machine}-linux-gnu"


async def with_toolkit(node, knows="", folder="usr/bin", name="nvidia-cdi-hook", **hardware):
    (hook := node.folder / "host" / folder / "nvidia-cdi-hook").parent.mkdir(parents=True)
    hook.touch()
    hook.with_name(name).write_text(knows)
    await node.boot("t4", mps=False, flags=[f"--host-root={node.folder}/host"], **hardware)


def commands(edits):
    return [hook["args"][1] for hook in edits["hooks"]]


async def test_every_hook_has_an_environment_of_its_own(node):
    await with_toolkit(node, "enable-cuda-compat", cgpu=True)
    (cgpu_hook := node.folder / f"host{node.machine.cgpu_hook}").parent.mkdir(parents=True)
    cgpu_hook.touch()
    await node.scan()
    edits = await node.prepare("uid", node.claim(make.cgpu("1Gi")))
    assert {"update-ldcache", "prestart"} <= set(commands(edits))
    assert all(hook["env"][0].startswith("PATH=/") for hook in edits["hooks"])


@pytest.mark.parametrize(
    ("folder", "name"),
    [("usr/bin", "nvidia-cdi-hook"), ("usr/local/nvidia/toolkit", "nvidia-cdi-hook.real")],
    ids=["package", "operator"],
)
async def test_forward_compatibility_comes_before_the_cache_is_made(node, folder, name):
    await with_toolkit(node, "enable-cuda-compat", folder, name)
    edits = await node.prepare("uid", node.claim())
    assert commands(edits) == ["create-symlinks", "enable-cuda-compat", "update-ldcache"]
    assert edits["hooks"][1]["args"][2:] == ["--host-driver-version=570.86.15"]
    assert {hook["path"] for hook in edits["hooks"]} == {f"/{folder}/nvidia-cdi-hook"}
    # It would hide the image's newer libcuda from Triton.
    assert not any(entry.startswith("TRITON") for entry in edits["env"])


async def test_an_older_hook_is_asked_only_for_what_it_has(node):
    await with_toolkit(node)
    assert commands(await node.prepare("uid", node.claim())) == [
        "create-symlinks",
        "update-ldcache",
    ]


async def test_without_the_toolkit_triton_is_told_where_libcuda_is(node):
    await node.boot("t4", mps=False)
    edits = await node.prepare("uid", node.claim())
    assert "TRITON_LIBCUDA_PATH=/usr/local/nvidia/lib64" in edits["env"]
    assert {f"/usr/local/nvidia/lib64/libcuda.so{end}" for end in ("", ".1")} <= targets(
        edits
    ).keys()


async def test_libraries_load_by_their_unversioned_names(node):
    await node.boot("t4", mps=False)
    mounted = targets(await node.prepare("uid", node.claim()))
    for name in ("libnvidia-ml.so", "libnvcuvid.so", "libnvidia-opticalflow.so"):
        assert mounted[f"{LIBRARIES}/{name}"].endswith(f"/{name}.570.86.15")


async def test_a_debian_host_keeps_libraries_in_two_folders(node):
    await node.boot("t4", mps=False)
    upper = library_folder(node.machine.folder)
    shutil.move(shutil.move(upper, node.folder / "aside"), upper / "nvidia/current")
    (upper / "libnvidia-pkcs11-openssl3.so.570.86.15").touch()
    (upper / "libnvidia-old.so.535.1").touch()
    await node.restart()
    names = {path.rpartition("/")[2] for path in targets(await node.prepare("uid", node.claim()))}
    assert {"libcuda.so.1", "libnvidia-pkcs11-openssl3.so.570.86.15"} <= names
    assert "libnvidia-old.so.535.1" not in names


async def test_graphics_get_their_files_and_only_their_own_gpus_nodes(node):
    await node.boot("l40s:2,h100", mps=False)
    edits = await node.prepare("uid", node.claim(make.on_index(1)))
    assert {
        "/usr/share/glvnd/egl_vendor.d/10_nvidia.json",
        "/etc/vulkan/icd.d/nvidia_icd.json",
        "/etc/OpenCL/vendors/nvidia.icd",
        f"{LIBRARIES}/libGLX_indirect.so.0",
    } <= targets(edits).keys()
    in_mig = await node.prepare("mig", node.claim(make.mig("1g.10gb")))
    assert [
        [n["path"] for n in given["deviceNodes"] if "/dri/" in n["path"]]
        for given in (edits, in_mig)
    ] == [["/dev/dri/card2", "/dev/dri/renderD129"], []]
