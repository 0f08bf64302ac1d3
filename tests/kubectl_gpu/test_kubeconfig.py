"""Finding the cluster and signing in, against small servers that say what they were sent."""

import base64
import json
import os
import shutil
import ssl
import sys
import tempfile
import time
import traceback
from unittest import mock

import pytest
from aiohttp import web

from gpu_core.client import sign_in, token_store
from gpu_core.client.client import connect
from gpu_core.client.errors import KubeError, RefusedError
from gpu_sandbox import credentials


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / ".kube").mkdir()
    credentials.write_certificate(tmp_path / ".kube")
    return tmp_path / ".kube"


def token_for(seconds):
    claims = base64.urlsafe_b64encode(json.dumps({"exp": time.time() + seconds}).encode())
    return f"e30.{claims.decode().rstrip('=')}.signature"


@pytest.fixture
async def server(home):
    """An API server and an OpenID provider in one."""

    async def who(request):
        if request.headers.get("Authorization", "").startswith("Bearer revoked"):
            raise web.HTTPUnauthorized
        has_certificate = bool(request.transport.get_extra_info("peercert"))
        return web.json_response([request.headers.get("Authorization"), has_certificate])

    async def discover(request):
        return web.json_response({"token_endpoint": str(request.url.with_path("/token"))})

    async def renew(request):
        assert (await request.post())["refresh_token"] == "refresh"
        return web.json_response({"id_token": token_for(600) + "-renewed", "access_token": "a"})

    app = web.Application()
    app.router.add_get("/prefix/who", who)
    app.router.add_get("/who", who)
    app.router.add_get("/.well-known/openid-configuration", discover)
    app.router.add_post("/token", renew)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=home / "tls.crt")
    tls.load_cert_chain(home / "tls.crt", home / "tls.key")
    tls.verify_mode = ssl.CERT_OPTIONAL
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    yield f"https://127.0.0.1:{runner.addresses[0][1]}"
    await runner.cleanup()


def write(file, server="https://127.0.0.1:1", user=None, name="main", current=True, **cluster):
    cluster = cluster or {"certificate-authority": "tls.crt"}
    config = {
        "current-context": name if current else "",
        "clusters": [{"name": name, "cluster": {"server": f"{server}/prefix/", **cluster}}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": name}}],
    }
    file.write_text(json.dumps(config))


async def who(client=None):
    if client:
        return json.loads(await client.transport.request("GET", "/who"))
    async with connect("test") as client:
        return await who(client)


def test_inside_a_pod_a_context_or_a_kubeconfig_wins_over_the_pods_account(home, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setattr(sign_in, "ACCOUNT_FOLDER", home)
    (home / "namespace").write_text("notebooks")
    (home / "token").write_text("of-the-pod")
    shutil.copy(home / "tls.crt", home / "ca.crt")
    assert sign_in.find(None, None).context.namespace == "notebooks"
    with pytest.raises(ValueError, match="does not exist"):
        sign_in.find(None, "staging")
    write(home / "config", name="staging", current=False)
    assert [sign_in.find(None, name).context.name for name in (None, "staging")] == [
        "in-cluster",
        "staging",
    ]
    with pytest.raises(ValueError, match="no context 'stagin'; did you mean staging"):
        sign_in.find(None, "stagin")
    write(home / "config", name="staging")
    assert sign_in.find(None, None).context.name == "staging"


async def test_a_pod_with_no_home_or_temporary_folder_follows_its_rotating_token(
    home, server, monkeypatch
):
    monkeypatch.setenv("HOME", str(home / "absent"))
    monkeypatch.setattr(tempfile, "tempdir", str(home / "absent"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", server.rpartition(":")[2])
    monkeypatch.setattr(sign_in, "ACCOUNT_FOLDER", home)
    with pytest.raises(KubeError, match="automountServiceAccountToken"):
        await who()
    (home / "namespace").write_text("system")
    (home / "token").write_text("revoked")
    shutil.copy(home / "tls.crt", home / "ca.crt")
    async with connect("test") as client:
        with pytest.raises(RefusedError):
            await who(client)
        (home / "token").write_text("second\n")
        assert await who(client) == ["Bearer second", False]
        (home / "token").write_text("third")
        assert await who(client) == ["Bearer second", False]
        later = time.time() + 61
        monkeypatch.setattr(time, "time", lambda: later)
        assert await who(client) == ["Bearer third", False]


def test_files_are_merged_and_the_first_to_name_something_wins(home, monkeypatch):
    write(home / "a", user={"token": "first"}, current=False)
    write(home / "b", name="other")
    write(home / "c", user={"token": "last"})
    (home / "empty").touch()
    monkeypatch.setenv(
        "KUBECONFIG",
        os.pathsep.join(["~/.kube/absent", "", "~/.kube/empty", *(str(home / n) for n in "abc")]),
    )
    assert sign_in.find(None, None).context.name == "other"
    assert sign_in.find(None, "main").sign_in().headers == (("Authorization", "Bearer first"),)


async def test_tokens_passwords_and_certificates_by_path_or_in_place(home, server):
    (home / "token").write_text("from-file\n")
    data = {
        name: base64.b64encode((home / f"tls.{name}").read_bytes()).decode()
        for name in ("crt", "key")
    }
    for user, seen in (
        (None, [None, False]),
        ({"token": "plain"}, ["Bearer plain", False]),
        ({"tokenFile": "token"}, ["Bearer from-file", False]),
        ({"username": "a", "password": "b"}, ["Basic YTpi", False]),
        ({"client-certificate": "tls.crt", "client-key": "tls.key"}, [None, True]),
        ({"client-certificate-data": data["crt"], "client-key-data": data["key"]}, [None, True]),
    ):
        write(home / "config", server, user, **{"certificate-authority-data": data["crt"]})
        assert await who() == seen


async def test_a_server_is_trusted_only_by_its_authority_unless_that_is_waived(home, server):
    for cluster in (
        {"extensions": []},
        {"certificate-authority": "tls.crt", "tls-server-name": "other"},
    ):
        write(home / "config", server, **cluster)
        with pytest.raises(KubeError, match="CERTIFICATE_VERIFY_FAILED"):
            await who()
    write(home / "config", server, **{"insecure-skip-tls-verify": True})
    assert await who() == [None, False]


PLUGIN = f"""#!{sys.executable}
import json, os, pathlib, sys
runs = pathlib.Path(__file__ + ".runs")
runs.write_text(runs.read_text() + "x" if runs.exists() else "x")
asked = json.loads(os.environ["KUBERNETES_EXEC_INFO"])
status = {{"token": os.environ["WHO"] + runs.read_text(), "expirationTimestamp": sys.argv[1]}}
print(json.dumps({{"apiVersion": asked["apiVersion"], "kind": "ExecCredential", "status": status}}))
"""


@pytest.mark.parametrize(("year", "second"), [(2999, "Bearer mex"), (2000, "Bearer mexxx")])
async def test_a_credential_plugin_runs_again_only_once_its_token_has_expired(
    home, server, year, second
):
    (home / "plugin").write_text(PLUGIN)
    (home / "plugin").chmod(0o755)
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "./plugin"}
    plugin |= {"args": [f"{year}-01-01T00:00:00Z"], "env": [{"name": "WHO", "value": "me"}]}
    write(home / "config", server, {"exec": plugin})
    async with connect("test") as client:
        await who(client)
        assert await who(client) == [second, False]


async def test_an_oidc_token_is_renewed_once_it_has_expired(home, server):
    config = {"client-id": "c", "refresh-token": "refresh", "idp-issuer-url": server}
    config["idp-certificate-authority"] = str(home / "tls.crt")
    for seconds in (600, -600):
        provider = {"name": "oidc", "config": config | {"id-token": token_for(seconds)}}
        write(home / "config", server, {"auth-provider": provider})
        assert (await who())[0].endswith("-renewed") == (seconds < 0)


@pytest.mark.parametrize(("renewed", "tries"), [("revoked", 1), ("new", 2), ("revoked-too", 2)])
async def test_a_refused_request_is_sent_once_more_if_there_are_other_credentials(
    home, server, renewed, tries
):
    write(home / "config", server, {"token": "revoked"})
    async with connect("test") as client:
        write(home / "config", server, {"token": renewed})
        before_send = mock.Mock()
        request = client.transport.request("GET", "/who", before_send=before_send)
        if renewed == "new":
            assert json.loads(await request) == ["Bearer new", False]
        else:
            with pytest.raises(RefusedError):
                await request
        assert before_send.call_count == tries


async def test_a_refused_watch_is_opened_again_with_other_credentials(home, server):
    write(home / "config", server, {"token": "revoked"})
    async with connect("test") as client:
        write(home / "config", server, {"token": "new"})
        assert [line async for line in client.transport.lines("/who", {}, 5)] == []


async def test_after_a_refusal_a_new_sign_in_counts_but_not_another_current_context(home, server):
    write(home / "config", server, {"token": "revoked"})
    async with connect("test") as client:
        with pytest.raises(RefusedError):
            await who(client)
        write(home / "config", server, {"token": "new"})
        (home / "config").write_text(
            (home / "config").read_text().replace('context": "main"', 'context": "x"')
        )
        assert await who(client) == ["Bearer new", False]


@pytest.mark.parametrize(
    ("user", "words"),
    [
        (
            {"exec": {"apiVersion": "v1", "command": "absent", "installHint": "get it"}},
            "absent is missing; get it",
        ),
        ({"exec": {"apiVersion": "v1", "command": "false"}}, "gave no credentials"),
        ({"auth-provider": {"name": "gcp"}}, "use a credential plugin"),
        ({"tokenFile": "absent"}, ".kube/absent"),
        ({"exec": {"command": "x"}}, "user.exec.apiVersion: is required"),
    ],
)
async def test_what_is_wrong_is_named(home, user, words):
    write(home / "config", user=user)
    with pytest.raises(KubeError, match=words):
        await who()


@pytest.mark.parametrize(
    ("user", "words"),
    [
        ({"token": ["secret"]}, "context 'main': user.token: must be text"),
        ({"token": "secret\nline"}, "Authorization must be one line"),
        ({"token": "secret", "as": "a", "as-groups": "x"}, "user.as-groups: must be a list"),
        ({"client-certificate": "tls.crt", "client-key-data": "secret"}, "client-key-data: is not"),
        ({"client-certificate": "tls.crt", "client-key-data": "secret=="}, "its own key in PEM"),
        ({"client-certificate": "absent", "client-key-data": "secret"}, "client-certificate: File"),
        ({"exec": {"apiVersion": "v1", "command": "echo", "args": ["secret"]}}, "no credentials"),
        ({"exec": {"apiVersion": "v1", "command": "x", "env": ["secret"]}}, "user.exec.env: must"),
        ({"auth-provider": {"name": "oidc", "config": {"id-token": "secret"}}}, "idp-issuer-url"),
    ],
)
async def test_a_broken_user_is_not_quoted_even_in_a_traceback(home, user, words):
    write(home / "config", user=user)
    with pytest.raises(KubeError, match=words) as refusal:
        await who()
    assert "secret" not in "".join(traceback.format_exception(refusal.value, limit=0))


async def test_a_refresh_token_is_not_spent_if_its_successor_cannot_be_stored(home, monkeypatch):
    config = {"client-id": "c", "refresh-token": "r", "idp-issuer-url": "https://127.0.0.1:1"}
    write(home / "config", user={"auth-provider": {"name": "oidc", "config": config}})
    monkeypatch.setattr(os, "access", lambda *_: False)  # No file's mode would stop root.
    with pytest.raises(KubeError, match=r"cannot be stored in .*config; make it writable"):
        await who()


def test_renewed_tokens_do_not_replace_those_of_a_newer_sign_in():
    file = b"users:\n- name: u\n  user: {auth-provider: {config: {refresh-token: newer}}}\n"
    tokens = {"refresh-token": "renewed"}
    assert token_store.with_tokens(file, "u", "older", tokens) == file
    assert token_store.with_tokens(file, "u", "newer", tokens) == file.replace(b"newer", b"renewed")


async def test_a_file_in_a_legacy_encoding_is_refused_by_name(home):
    (home / "config").write_text("# café\nusers: []\n", "cp1252")
    with pytest.raises(KubeError, match="save it as UTF-8"):
        await who()


async def test_a_broken_file_is_not_quoted_since_it_holds_secrets(home):
    (home / "config").write_text("users:\n- user: {token: secret: x\n")
    with pytest.raises(KubeError, match=r"config is not valid YAML at line 2$"):
        await who()
