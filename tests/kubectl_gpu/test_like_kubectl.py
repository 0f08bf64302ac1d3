"""The real kubectl and our client read the same kubeconfig, and a mock must see the same from both."""

import asyncio
import base64
import json
import os
import stat
import subprocess
import sys

import pytest

from gpu_core.client.client import connect
from gpu_core.client.errors import KubeError
from gpu_sandbox import programs
from tests.support.sign_in_mock import SERVER_NAME, Mock, token_for, write_certificates

# It notes what it was given, and prints the status that is in $STATUS.
PLUGIN = """#!/bin/sh
printf '{"info": %s, "folder": "%s", "arguments": "%s", "input": "%s"}' \\
  "$KUBERNETES_EXEC_INFO" "$(pwd)" "$*" "$([ -t 0 ] && echo terminal || cat)" > "$0.given"
echo "visit the sign-in page" >&2
printf '{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": %s}' "$STATUS"
"""


@pytest.fixture(scope="module")
def program():
    return programs.packaged() / "kubectl"


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("KUBE"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / ".kube"
    folder.mkdir()
    write_certificates(folder)
    (folder / "token").write_text("from-file\n")
    (folder / "plugin").write_text(PLUGIN)
    (folder / "plugin").chmod(0o755)
    return folder


class Both:
    """Has kubectl, or our client, ask the mock for its version."""

    def __init__(self, program, mock):
        self.program, self.mock, self.file = program, mock, mock.folder / "config"

    def config(self, user=None, cluster=None):
        cluster = {"server": self.mock.url, "certificate-authority": "root.crt"} | (cluster or {})
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "main",
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user or {"token": "plain"}}],
            "contexts": [{"name": "main", "context": {"cluster": "c", "user": "u"}}],
        }

    def write(self, user=None, cluster=None):
        self.file.write_text(json.dumps(self.config(user, cluster)))

    async def run(self, *command, **options):
        options = options or {"input": ""}
        return await asyncio.to_thread(
            subprocess.run, command, capture_output=True, text=True, **options
        )

    async def kubectl(self):
        # `get --raw` would leave out the path of the server's URL.
        done = await self.run(self.program, "version")
        assert done.returncode == 0, done.stderr
        return self.mock.seen.pop()

    async def ours(self):
        async with connect("test") as client:
            await client.transport.request("GET", "/version")
        return self.mock.seen.pop()

    async def agree(self):
        theirs = await self.kubectl()
        assert await self.ours() == theirs
        return theirs

    def given_to_plugin(self):
        file = self.mock.folder / "plugin.given"
        given = json.loads(file.read_text())
        file.unlink()
        return given


@pytest.fixture
async def both(program, home):
    async with Mock(home).serving() as mock:
        yield Both(program, mock)


def plugin(status=None, **fields):
    return {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "./plugin",
        "interactiveMode": "IfAvailable",
        "env": [{"name": "STATUS", "value": json.dumps(status or {"token": "from-plugin"})}],
        **fields,
    }


ALICE = {"client-certificate": "alice.crt", "client-key": "alice.key"}
NULLS = {"args": None, "installHint": None, "provideClusterInfo": None}
NANOSECONDS = {"token": "t", "expirationTimestamp": "2200-01-01T00:00:00.999999999+02:00"}
USERS = {
    "relative token file": ({"tokenFile": "token"}, "Bearer from-file", None),
    "file beats token": ({"tokenFile": "token", "token": "old"}, "Bearer from-file", None),
    "token if no file": ({"tokenFile": "absent", "token": "old"}, "Bearer old", None),
    "token beats plugin": ({"token": "plain", "exec": plugin()}, "Bearer plain", None),
    "file beats plugin": ({"tokenFile": "token", "exec": plugin()}, "Bearer from-file", None),
    "password beats plugin": (
        {"username": "a", "password": "ü", "exec": plugin()},
        "Basic YTrDvA==",
        None,
    ),
    "certificate beats plugin": (ALICE | {"exec": plugin()}, None, "alice"),
    "certificate and token": (ALICE | {"token": "plain"}, "Bearer plain", "alice"),
    "empty fields": ({"token": "", "username": None, "exec": plugin()}, "Bearer from-plugin", None),
    "nulls in exec": ({"exec": plugin(**NULLS)}, "Bearer from-plugin", None),
    "expiry in nanoseconds": ({"exec": plugin(NANOSECONDS)}, "Bearer t", None),
}


@pytest.mark.parametrize("case", USERS)
async def test_the_same_credentials_are_chosen(both, case):
    user, authorization, certificate = USERS[case]
    both.write(user)
    seen = await both.agree()
    assert (seen.authorization, seen.certificate) == (authorization, certificate)


async def test_a_plugin_may_give_a_token_and_a_certificate(both, home):
    status = {"token": "t", "clientCertificateData": (home / "alice.crt").read_text()}
    both.write({"exec": plugin(status | {"clientKeyData": (home / "alice.key").read_text()})})
    seen = await both.agree()
    assert (seen.authorization, seen.certificate) == ("Bearer t", "alice")


async def test_a_plugin_is_told_the_same_about_the_cluster(both):
    extensions = [
        {"name": "other", "extension": {"not": "for the plugin"}},
        {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a", "b": ""}},
    ]
    cluster = {"tls-server-name": SERVER_NAME, "proxy-url": f"http://{both.mock.proxy}"}
    user = {"exec": plugin(provideClusterInfo=True, args=["a", "", "b"])}
    both.write(user, cluster | {"extensions": extensions})
    await both.kubectl()
    theirs = both.given_to_plugin()
    await both.ours()
    assert both.given_to_plugin() == theirs
    assert theirs["info"]["spec"]["cluster"]["config"]["audience"] == "a"


OURS = (sys.executable, "-c", "from kubectl_gpu.cli import main; main()", "version")


@pytest.mark.parametrize(
    ("mode", "has_terminal"), [("IfAvailable", True), ("Never", True), ("IfAvailable", False)]
)
async def test_a_plugin_gets_only_a_terminal_as_input_and_is_always_heard(both, mode, has_terminal):
    both.write({"exec": plugin(interactiveMode=mode)})
    keyboard, terminal = os.openpty()
    options = {"stdin": terminal} if has_terminal else {"input": "a manifest"}
    given = []
    try:
        for command in ((both.program, "version"), OURS):
            assert "visit the sign-in page" in (await both.run(*command, **options)).stderr
            given.append(both.given_to_plugin())
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert given[0] == given[1]
    assert given[0]["input"] == ("terminal" if has_terminal and mode != "Never" else "")


async def test_impersonation_sends_the_same_headers(both):
    extra = {"example.invalid/team %": ["a", "b"], "scopes": ["view"]}
    user = {"as": "zoë", "as-uid": "7", "as-groups": ["x", "y"], "as-user-extra": extra}
    both.write(user | {"token": "plain"})
    assert len((await both.agree()).impersonation) == 7


async def test_a_server_may_have_a_path_or_another_name(both):
    both.write(cluster={"server": f"{both.mock.url}/k8s/c-1/"})
    assert (await both.agree()).path == "/k8s/c-1/version"
    both.write(cluster={"tls-server-name": SERVER_NAME})
    assert (await both.agree()).server_name == SERVER_NAME


async def test_a_server_may_have_an_ipv6_address(both):
    port = await both.mock.listen("::1")
    both.write(cluster={"server": f"https://[::1]:{port}"})
    await both.agree()


async def test_no_credentials_go_over_plain_http(both):
    port = await both.mock.listen("127.0.0.1", is_plain=True)
    both.write(cluster={"server": f"http://127.0.0.1:{port}"})
    assert (await both.agree()).authorization is None


@pytest.mark.parametrize("trusted", ["intermediate.crt", "leaf.crt"])
async def test_any_certificate_of_the_chain_may_be_the_authority(both, trusted):
    both.write(cluster={"certificate-authority": trusted})
    await both.agree()


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
async def test_text_between_certificates_is_skipped(both, home, encoding):
    blocks = [(home / name).read_text() for name in ("alice.crt", "root.crt")]
    bundle = "# Autorité\n".join(["", *blocks]).encode(encoding)
    (home / "bundle").write_bytes(bundle)
    both.write(cluster={"certificate-authority": "bundle"})
    await both.agree()
    data = base64.b64encode(bundle).decode()
    both.write(cluster={"certificate-authority": None, "certificate-authority-data": data})
    await both.agree()


async def test_proxy_url_is_used_whatever_the_variables_say(both, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "*")
    cluster = {"proxy-url": f"http://me:right@{both.mock.proxy}", "tls-server-name": SERVER_NAME}
    both.write(cluster=cluster)
    seen = await both.agree()
    assert seen.proxied == (f"127.0.0.1:{both.mock.port}", "Basic bWU6cmlnaHQ=")
    assert seen.server_name == SERVER_NAME


# 0.0.0.0 does not count as loopback, yet a connection to it reaches the mock on 127.0.0.1.
@pytest.mark.parametrize(
    ("host", "variables", "is_proxied"),
    [
        ("0.0.0.0", {}, True),
        ("127.0.0.1", {}, False),
        ("0.0.0.0", {"NO_PROXY": "example.invalid, 0.0.0.0/8"}, False),
        ("0.0.0.0", {"no_proxy": "0.0.0.0:{port}"}, False),
        ("0.0.0.0", {"NO_PROXY": "0.0.0.0:1,10.0.0.0/8,.0", "no_proxy": "*"}, True),
        ("0.0.0.0", {"HTTPS_PROXY": "", "https_proxy": "{proxy}"}, True),
        ("0.0.0.0", {"HTTPS_PROXY": "", "HTTP_PROXY": "{proxy}", "ALL_PROXY": "{proxy}"}, False),
    ],
)
async def test_the_variables_choose_the_same_proxy(both, monkeypatch, host, variables, is_proxied):
    for name, value in ({"HTTPS_PROXY": "http://{proxy}"} | variables).items():
        monkeypatch.setenv(name, value.format(proxy=both.mock.proxy, port=both.mock.port))
    both.write(cluster={"server": f"https://{host}:{both.mock.port}"})
    assert bool((await both.agree()).proxied) == is_proxied


async def test_netrc_is_ignored(both, home, monkeypatch):
    (home.parent / ".netrc").write_text("default login me password other\n")
    monkeypatch.setenv("HTTP_PROXY", f"http://{both.mock.proxy}")
    both.write()
    assert (await both.agree()).authorization == "Bearer plain"


async def test_socks_is_refused_by_name(both, monkeypatch):
    both.write(cluster={"proxy-url": f"socks5://me:secret@{both.mock.proxy}"})
    with pytest.raises(KubeError, match=r"proxy-url.*socks5.*not supported") as refusal:
        await both.ours()
    assert "secret" not in str(refusal.value)
    monkeypatch.setenv("HTTPS_PROXY", f"socks5://{both.mock.proxy}")
    both.write(cluster={"server": f"https://0.0.0.0:{both.mock.port}"})
    with pytest.raises(KubeError, match=r"HTTPS_PROXY.*socks5.*not supported"):
        await both.ours()


async def test_a_proxys_password_is_not_quoted(both):
    both.write(cluster={"proxy-url": f"http://me:secret@{both.mock.proxy}"})
    with pytest.raises(KubeError, match="407") as refusal:
        await both.ours()
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("user", "words"),
    [
        ({"token": "t", "as-groups": ["x"]}, "user.as-groups: needs `as`"),
        ({"token": "t", "username": "a", "password": "b"}, "both a token and a password"),
        ({"client-certificate": "alice.crt"}, "user.client-key: is required"),
        ({"exec": plugin(interactiveMode="Always")}, "needs a terminal"),
        ({"exec": plugin({"other": "t"})}, "gave no credentials"),
        ({"exec": plugin(), "auth-provider": {"name": "oidc"}}, "both exec and auth-provider"),
    ],
)
async def test_what_kubectl_refuses_is_refused(both, user, words):
    both.write(user)
    assert (await both.run(both.program, "version")).returncode == 1
    with pytest.raises(KubeError, match=words):
        await both.ours()
    assert not both.mock.seen


async def test_the_first_file_wins_and_paths_start_at_their_own_file(both, home, monkeypatch):
    first = both.config({"exec": plugin(command="../plugin")})
    second = both.config({"token": "second"}) | {"current-context": "absent"}
    (home / "more").mkdir()
    (home / "more/first").write_text(json.dumps(first | {"clusters": None}))
    (home / "second").write_text(json.dumps(second))
    (home / "empty").touch()
    names = ("absent", "empty", "more/first", "second")
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(f".kube/{name}" for name in names))
    assert (await both.agree()).authorization == "Bearer from-plugin"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_file_may_be_saved_as_windows_does(both, encoding):
    text = json.dumps(both.config({"token": "plain", "as": "zoë"}), indent=2, ensure_ascii=False)
    both.file.write_text(text, encoding, newline="\r\n")
    assert (await both.agree()).impersonation == [("impersonate-user", "zoë")]


async def test_json_may_be_indented_with_tabs(both):
    both.file.write_text(json.dumps(both.config(), indent="\t"))
    await both.agree()


def oidc(both, seconds=-60, **changes):
    config = {
        "client-id": "c",
        "idp-issuer-url": f"{both.mock.url}/",
        "idp-certificate-authority": str(both.mock.folder / "root.crt"),
        "id-token": token_for(seconds),
        "refresh-token": "refresh-0",
    }
    config |= {key.replace("_", "-"): value for key, value in changes.items()}
    config = {key: value for key, value in config.items() if value is not None}
    return {"auth-provider": {"name": "oidc", "config": config}}


USERS_FILE = """\
# Written by hand.
apiVersion: v1
kind: Config
users:
- name: other
  user:
    token: "0123"
- name: u
  user:
    auth-provider:
      name: oidc
      config:
        client-id: c  # of the café
        id-token: {id-token}
        refresh-token: {refresh-token}
        idp-issuer-url: {idp-issuer-url}
        idp-certificate-authority: {idp-certificate-authority}
"""


async def test_rotated_oidc_tokens_are_stored_where_kubectl_finds_them(both, home, monkeypatch):
    config = oidc(both)["auth-provider"]["config"]
    (home / "users").write_text(USERS_FILE.format_map(config))
    (home / "users").chmod(0o640)
    (home / "link").symlink_to("users")
    both.file.write_text(rest := json.dumps(both.config() | {"users": []}))
    monkeypatch.setenv("KUBECONFIG", f"{both.file}{os.pathsep}{home / 'link'}")
    await both.ours()
    token = (await both.ours()).authorization.removeprefix("Bearer ")
    renewed = config | {"id-token": token, "refresh-token": both.mock.refresh_token}
    assert (home / "users").read_text() == USERS_FILE.format_map(renewed)
    assert stat.S_IMODE((home / "users").stat().st_mode) == 0o640
    assert both.file.read_text() == rest
    assert (await both.kubectl()).authorization.endswith(f".renewed-{both.mock.renewals}")
    assert (await both.ours()).authorization.endswith(f".renewed-{both.mock.renewals}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_first_oidc_token_is_stored_in_the_files_own_format(both, home, encoding):
    data = base64.b64encode((home / "root.crt").read_bytes()).decode()
    authority = {"idp_certificate_authority": None, "idp_certificate_authority_data": data}
    config = both.config(oidc(both, id_token=None, **authority))
    both.file.write_text(json.dumps(config, indent=2), encoding, newline="\r\n")
    start = both.file.read_bytes()[:6]
    token = (await both.ours()).authorization.removeprefix("Bearer ")
    renewed = {"id-token": token, "refresh-token": both.mock.refresh_token}
    config["users"][0]["user"]["auth-provider"]["config"] |= renewed
    assert json.loads(both.file.read_text(encoding)) == config
    assert both.file.read_bytes().startswith(start)
    await both.kubectl()


async def test_an_oidc_token_is_used_until_it_expires(both):
    both.write(oidc(both, 200))
    await both.agree()
    assert both.mock.renewals == 0


async def test_an_oidc_provider_must_prove_who_it_is(both):
    both.write(oidc(both, idp_certificate_authority=None))
    assert (await both.run(both.program, "version")).returncode == 1
    with pytest.raises(KubeError, match="cannot be renewed"):
        await both.ours()
    assert both.mock.discoveries == 0


async def test_a_spent_refresh_token_is_explained_and_not_quoted(both):
    both.write(oidc(both, refresh_token="secret"))
    before = both.file.read_text()
    with pytest.raises(KubeError, match=r"cannot be renewed.*sign in again") as refusal:
        await both.ours()
    assert "secret" not in str(refusal.value)
    assert (both.file.read_text(), both.mock.seen) == (before, [])
