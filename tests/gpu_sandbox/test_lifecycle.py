import contextlib
import json
import os
import pkgutil
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from playwright.sync_api import expect

import kubectl_gpu
from gpu_sandbox import isolation
from gpu_sandbox.hardware.pids import started_at
from tests.support import console
from tests.support.cluster import ROOT, need_real_kubelet

pytestmark = pytest.mark.minutes(2)
BIN = Path(sys.executable).parent


def sandbox(folder, *words, stdin="", **variables):
    environment = os.environ | {"GPU_SANDBOX_DIR": str(folder), **variables}
    return subprocess.run(
        [BIN / "gpu-sandbox", *words], env=environment, input=stdin, capture_output=True, text=True
    )


def traces(folder):
    """Of the sandbox in `folder`, on this machine."""
    found = [line for line in Path("/proc/mounts").read_text().splitlines() if str(folder) in line]
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            found += [process.name] * (str(folder).encode() in (process / "cmdline").read_bytes())
    return found


def members_of(namespace):
    for link in Path("/proc").glob("[0-9]*/ns/pid"):
        with contextlib.suppress(OSError):
            if link.readlink() == namespace:
                yield int(link.parts[2])


@pytest.mark.nightly
def test_two_sandboxes_run_side_by_side_and_leave_nothing_behind(tmp_path):
    need_real_kubelet()
    full, plain = tmp_path / "with a kubelet", tmp_path / ("long" * 30)
    watched = [
        Path("/opt/containerd"),
        Path("/usr/libexec/kubernetes"),
        Path("/etc/cni"),
        Path("/etc/cdi"),
    ]
    host = [path.exists() for path in watched], Path("/proc/sys/vm/overcommit_memory").read_text()
    try:
        assert "ready, with a real kubelet" in sandbox(full, "up", "--gpus=t4:1").stderr
        assert (
            "ready, with the stand-in kubelet"
            in sandbox(plain, "up", "--gpus=l4:1", "--stand-in").stderr
        )
        assert "a sandbox runs in" in sandbox(full, "up").stderr
        assert sandbox(full, "image", "example.invalid/team/app:7").returncode == 0
        example = (
            (ROOT / "examples/whole-gpu.yaml")
            .read_text()
            .replace("ubuntu:22.04", "example.invalid/team/app:7")
        )
        for folder, model in ((full, "T4"), (plain, "L4")):
            assert (
                sandbox(folder, "exec", "--", "kubectl", "apply", "-f-", stdin=example).returncode
                == 0
            )
            assert (
                sandbox(
                    folder,
                    "exec",
                    "--",
                    "kubectl",
                    "wait",
                    "--for=condition=Ready",
                    "--timeout=90s",
                    "-nwhole-gpu",
                    "pod/trainer",
                ).returncode
                == 0
            )
            assert model in sandbox(folder, "exec", "--", "kubectl", "gpu", "list").stdout
            done = sandbox(
                folder, "exec", "--", "sh", "-c", "cat; pwd; echo oops >&2; exit 7", stdin="hello\n"
            )
            assert (done.stdout, done.stderr, done.returncode) == (
                f"hello\n{Path.cwd()}\n",
                "oops\n",
                7,
            )
        records = [json.loads((folder / "sandbox.json").read_text()) for folder in (full, plain)]
        namespace = Path(f"/proc/{records[0]['pid']}/ns/pid_for_children").readlink()
        inside = list(members_of(namespace))
        assert traces(tmp_path)
    finally:
        assert [sandbox(folder, "down").returncode for folder in (full, plain)] == [0, 0]
    assert traces(tmp_path) == []
    assert [
        path for path in (*records[0]["cgroups"], records[1]["runtime"]) if Path(path).exists()
    ] == []
    assert (len(inside) > 10, [pid for pid in inside if started_at(pid)]) == (True, [])
    assert (
        [path.exists() for path in watched],
        Path("/proc/sys/vm/overcommit_memory").read_text(),
    ) == host


def test_mistakes_are_explained(tmp_path):
    assert "choose from p4, v100, t4" in sandbox(tmp_path, "up", "--gpus=a1000").stderr
    assert "start one with `gpu-sandbox up`" in sandbox(tmp_path, "exec", "--", "true").stderr
    assert sandbox(tmp_path, "down").returncode == 0


@pytest.mark.parametrize(
    ("choice", "words"),
    [
        ("1.37", "neither a folder nor a whole version"),
        ("1.33.4", "needs 1.34 or later"),
        ("/", "has no executable kube-apiserver, kube-controller-manager"),
        ("v1.99.0", "needs Go, which is not on the PATH. Install Go, or pass --kubernetes FOLDER"),
    ],
)
def test_a_release_that_cannot_be_had_is_explained(tmp_path, choice, words):
    done = sandbox(tmp_path, "up", f"--kubernetes={choice}", PATH=str(tmp_path))
    assert (done.returncode, words in done.stderr) == (1, True), done.stderr


def assert_demo_worked(done):
    assert done.returncode == 0, done.stderr
    for expected in (
        "PERCENTAGE=50",
        "LIMIT=0=10240M",
        "PERCENTAGE=20",
        "LIMIT=0=4096M",
        "- team-a/trainer",
        "- team-b/notebook",
    ):
        assert expected in done.stdout


@pytest.mark.slow
def test_without_privileges_the_demo_falls_back_to_the_stand_in_and_says_so():
    unprivileged = (
        [] if isolation.obstacle() else ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    )
    done = subprocess.run(
        [*unprivileged, BIN / "gpu-sandbox", "demo"], capture_output=True, text=True
    )
    assert_demo_worked(done)
    assert "ready, with the stand-in kubelet, which runs no containers" in done.stderr


def assert_lively(page):
    expect(page.locator("h1")).to_contain_text("12 GPUs")
    expect(page.locator(".teams a")).to_have_text(
        ["RE research", "SP speech", "ST students", "VI vision"]
    )
    expect(page.locator("#won-back")).to_contain_text("1 suspended pod")
    expect(page.locator(".meter:not(.unknown)").nth(20)).to_be_attached()
    page.get_by_role("link", name="Queue").click()
    expect(page.locator("main")).to_contain_text("BudgetLimit")
    page.get_by_role("link", name="Waste").click()
    expect(page.locator("#idle")).to_contain_text("research/notebook-a")
    expect(page.locator("#oversized")).to_contain_text("vision/embed")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.nightly)])
def test_installed_outside_the_checkout_the_commands_work_and_the_demo_runs(tmp_path, source):
    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)

    ignored = shutil.ignore_patterns(".*", "__pycache__")
    copy = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    if source == "wheel":
        run(BIN / "uv", "build", "--wheel", "--out-dir=dist", copy, check=True)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
        run(BIN / "uv", "build", "--wheel", "--out-dir=few", copy / "kubectl-plugins", check=True)
        (light,) = (tmp_path / "few").glob("*.whl")
    else:
        for words in (
            ["init"],
            ["add", "."],
            [
                "-c",
                "user.name=test",
                "-c",
                "user.email=test@example.invalid",
                "commit",
                "-m",
                "all",
            ],
        ):
            run("git", "-C", copy, *words, check=True)
        requirement = f"git+file://{copy}"
        light = f"{requirement}#subdirectory=kubectl-plugins"
    run(BIN / "uv", "venv", f"--python={sys.executable}", "env", check=True)
    run(BIN / "uv", "pip", "install", "--python=env", "--compile-bytecode", requirement, check=True)
    run(BIN / "uv", "venv", f"--python={sys.executable}", "light", check=True)
    run(BIN / "uv", "pip", "install", "--python=light", "--compile-bytecode", light, check=True)
    shutil.rmtree(copy)
    for name in (
        "gpu-dra-controller",
        "gpu-dra-plugin",
        "gpu-dra-mps",
        "kubectl-gpu",
        "kubectl-inspect-cgpu",
    ):
        assert run(tmp_path / "env/bin" / name, "--help").stdout.startswith("usage: ")
    assert_demo_worked(run(tmp_path / "env/bin/gpu-sandbox", "demo"))
    assert sum(file.lstat().st_size for file in (tmp_path / "light").rglob("*")) < 253 * 10**6
    environment = os.environ | {"GPU_SANDBOX_DIR": str(tmp_path / "state")}
    try:
        done = run(tmp_path / "env/bin/gpu-sandbox", "demo", "--ui", env=environment)
        assert done.returncode == 0, done.stderr
        plugins = [tmp_path / "light/bin/kubectl-gpu", f"--kubeconfig={tmp_path}/state/kubeconfig"]
        with console.serving(*plugins, "ui", cwd=tmp_path) as own, console.chromium() as chromium:
            for address in (done.stdout.strip(), own):
                with console.opened(chromium, address) as page:
                    assert_lively(page)
        example = ROOT / "examples/recipes/vllm.yaml"
        for words in (["list"], ["top"], ["doctor"], ["why", "-A"], ["fit", "-f", example]):
            assert (used := run(*plugins, *words)).stdout, used.stderr
    finally:
        run(tmp_path / "env/bin/gpu-sandbox", "down", env=environment)
    assert traces(tmp_path / "state") == []
    modules = [found.name for found in pkgutil.walk_packages(kubectl_gpu.__path__, "kubectl_gpu.")]
    run(tmp_path / "light/bin/python", "-c", f"import {', '.join(modules)}", check=True)


def test_the_light_install_asks_for_the_same_versions_and_has_every_kubectl_plugin():
    whole, light = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "kubectl-plugins")
    )
    assert set(light["dependencies"]) < set(whole["dependencies"])
    assert light["scripts"] == {
        k: v for k, v in whole["scripts"].items() if k.startswith("kubectl")
    }
