"""What the driver's image is built from, and what it carries."""

import json
import re
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import pytest

from gpu_sandbox import driver_image
from tests.support.cluster import ROOT, need_real_kubelet


def test_docker_and_an_installed_sandbox_have_all_that_the_dockerfile_copies():
    copied = set(re.findall(r"^COPY (?!--from)(\S+)", (ROOT / "Dockerfile").read_text(), re.M))
    let_through = set(re.findall(r"^!(\S+)", (ROOT / ".dockerignore").read_text(), re.M))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert "LICENSE" in copied
    assert copied == let_through
    assert copied <= {*wheel["packages"], *wheel["force-include"]}


@pytest.mark.slow
def test_the_image_carries_the_licence():
    need_real_kubelet()  # for the right to build an image
    with tarfile.open(driver_image.build()) as archive:
        (manifest,) = json.load(archive.extractfile("manifest.json"))
        for name in reversed(manifest["Layers"]):
            with tarfile.open(fileobj=archive.extractfile(name)) as layer:
                if "licenses/LICENSE" in layer.getnames():
                    carried = layer.extractfile("licenses/LICENSE").read()
                    assert carried == (ROOT / "LICENSE").read_bytes()
                    return
    pytest.fail("no layer has /licenses/LICENSE")


@pytest.mark.nightly
def test_each_of_the_images_requirements_has_a_wheel_for_arm64(tmp_path):
    (python,) = re.findall(
        r"^ARG BASE=\S+/python:([\d.]+)", (ROOT / "Dockerfile").read_text(), re.M
    )
    command = [
        *(Path(sys.executable).with_name("uv"), "pip", "install", f"--target={tmp_path}"),
        *(f"--python-version={python}", "--python-platform=aarch64-manylinux_2_36"),
        *("--no-deps", "--require-hashes", "--only-binary=:all:"),
        f"--requirements={ROOT}/requirements/image.txt",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
