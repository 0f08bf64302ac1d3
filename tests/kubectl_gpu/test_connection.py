"""What the client does on the wire, and on systems that lack what Linux has."""

import base64
import contextlib
import json
import os
import socket
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from aiohttp import web

from gpu_core.client import proxy
from gpu_core.client.client import connect
from gpu_core.client.errors import DisruptionBudgetError, UnavailableError
from gpu_core.k8s.objects import KubeObject
from tests.support.sign_in_mock import Mock, write_certificates

POD = KubeObject.model_validate({"metadata": {"name": "p", "namespace": "n", "uid": "1"}})


def kubeconfig(folder, server, user=None, **cluster):
    config = {
        "current-context": "main",
        "clusters": [{"name": "c", "cluster": {"server": server, **cluster}}],
        "users": [{"name": "u", "user": user}],
        "contexts": [{"name": "main", "context": {"cluster": "c", "user": "u"}}],
    }
    (folder / "config").write_text(json.dumps(config))
    return str(folder / "config")


@contextlib.asynccontextmanager
async def client_of(folder, handler):
    runner = web.ServerRunner(web.Server(handler))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        server = f"http://127.0.0.1:{runner.addresses[0][1]}"
        async with connect("test", kubeconfig(folder, server)) as client:
            yield client
    finally:
        await runner.cleanup()


def open_files():
    """What each of this process's descriptors leads to."""
    found = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found[int(link.name)] = str(link.readlink())
    return found


async def test_the_kernel_gives_up_on_a_silent_connection_after_45_seconds(tmp_path):
    async def options_of_the_caller(request):
        for number in (n for n, target in open_files().items() if target.startswith("socket:")):
            with socket.socket(fileno=os.dup(number)) as link:
                if link.getsockname() == request.transport.get_extra_info("peername"):
                    names = (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT)
                    times = [link.getsockopt(socket.IPPROTO_TCP, name) for name in names]
                    is_on = link.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        return web.Response(text=f"{[is_on, *times]}\n")

    async with client_of(tmp_path, options_of_the_caller) as client:
        (line,) = [line async for line in client.transport.lines("/watch", {}, 255)]
    is_on, idle, interval, count = json.loads(line)
    assert (is_on, idle, interval * count) == (1, 30, 15)


async def test_a_system_without_the_keep_alive_options_still_connects(tmp_path, monkeypatch):
    async def answer(request):
        return web.Response(text="here")

    monkeypatch.delattr(socket, "TCP_KEEPIDLE")
    monkeypatch.setattr(socket, "TCP_KEEPCNT", 9999)  # Python knows it, and the kernel does not.
    async with client_of(tmp_path, answer) as client:
        assert await client.transport.request("GET", "/") == b"here"


@pytest.mark.parametrize(
    ("host", "no_proxy", "is_exempt"),
    [
        ("localhost", "", True),
        ("[::1]", "", True),
        ("127.8.0.1", "", True),
        ("10.96.0.1", "10.96.0.0/12", True),
        ("10.112.0.1", "10.96.0.0/12,nonsense/8,,", False),
        ("[fd00::1]", "10.0.0.0/8,fd00::/108", True),
        ("[fd00::1]", "fd00:0::1", True),
        ("[fd00::1]", "[fd00::1]:443", True),
        ("[fd00::1]:6443", "[fd00::1]:443", False),
        ("api.example.invalid", "*", True),
        ("api.example.invalid", "EXAMPLE.invalid", True),
        ("example.invalid", "example.invalid:443", True),
        ("api.example.invalid", "*.example.invalid", True),
        ("example.invalid", ".example.invalid", False),
        ("myexample.invalid", "example.invalid", False),
    ],
)
def test_no_proxy_is_read_as_go_reads_it(host, no_proxy, is_exempt):
    environment = {"HTTPS_PROXY": "proxy.invalid:3128", "NO_PROXY": no_proxy}
    expected = None if is_exempt else "http://proxy.invalid:3128"
    assert proxy.choose(f"https://{host}", "", environment) == expected


async def test_admission_learns_from_the_url_that_an_eviction_is_a_dry_run(tmp_path):
    seen = []

    async def note(request):
        seen.append((request.query_string, (await request.json())["deleteOptions"]["dryRun"]))
        return web.json_response({})

    async with client_of(tmp_path, note) as client:
        await client.evict(POD, dry_run=True)
        await client.evict(POD)
    assert seen == [("dryRun=All", ["All"]), ("", [])]


@pytest.mark.parametrize(
    ("message", "expected", "pauses"),
    [
        ("This pod has more than one PodDisruptionBudget, which", DisruptionBudgetError, False),
        ("etcd is away", UnavailableError, True),
    ],
)
async def test_two_budgets_are_told_from_a_failing_server(
    tmp_path, monkeypatch, message, expected, pauses
):
    slept = []

    async def sleep(seconds):
        slept.append(seconds)

    async def refuse(request):
        status = {"kind": "Status", "status": "Failure", "message": message, "code": 500}
        return web.json_response(status, status=500, headers={"Retry-After": "5"})

    monkeypatch.setattr("anyio.sleep", sleep)
    async with client_of(tmp_path, refuse) as client:
        with pytest.raises(expected, match=message):
            await client.evict(POD)
    assert any(slept) == pauses


@pytest.mark.parametrize("system", ["with no temporary folder", "like Windows"])
async def test_a_client_key_is_used_and_left_in_no_file(tmp_path, monkeypatch, system):
    temporary = tmp_path / "temporary"
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    write_certificates(tmp_path)
    load = ssl.SSLContext.load_cert_chain

    def load_unless_open(tls, file, *rest, **options):
        if str(file) in open_files().values():
            raise PermissionError(13, "the file is in use")
        load(tls, file, *rest, **options)

    if system == "like Windows":
        temporary.mkdir()
        monkeypatch.delattr(os, "memfd_create")
        monkeypatch.setattr(ssl.SSLContext, "load_cert_chain", load_unless_open)
    user = {
        "client-certificate-data": in_base64(tmp_path / "alice.crt"),
        "client-key-data": in_base64(tmp_path / "alice.key"),
    }
    authority = {"certificate-authority-data": in_base64(tmp_path / "root.crt")}
    async with (
        Mock(tmp_path).serving() as mock,
        connect("test", kubeconfig(tmp_path, mock.url, user, **authority)) as client,
    ):
        await client.transport.request("GET", "/version")
        # Not even while we run, since a signal may end us with no chance to clean up.
        assert not list(temporary.glob("*"))
    assert mock.seen[0].certificate == "alice"


def in_base64(file):
    return base64.b64encode(file.read_bytes()).decode()


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


def test_commands_run_where_there_is_no_sigpipe():
    code = "import signal; del signal.SIGPIPE; from kubectl_gpu.cli import main; main()"
    done = python(code, "version", "--client")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("words", [["--help"], ["version", "--client"]])
def test_commands_that_need_no_cluster_do_not_import_the_kubernetes_package(words):
    code = "import sys; sys.modules['kubernetes'] = None; from kubectl_gpu.cli import main; main()"
    done = python(code, *words)
    assert (done.returncode, done.stderr) == (0, "")
