"""Finds the cluster and signs in, through the `kubernetes` package, which enters only here.

The package reads and merges kubeconfigs, runs credential plugins, renews OIDC tokens and reads a
pod's account. Each override below says where it would differ from kubectl. Its own errors are not
passed on, since many of them quote a user's whole entry, secrets included.

Everything here blocks, and raises InputError and OSError.
"""

import base64
import binascii
import codecs
import contextlib
import io
import math
import os
import shutil
import ssl
import subprocess
import sys
import threading
import time
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import certifi
import yaml
from kubernetes.client import Configuration
from kubernetes.config import ConfigException, exec_provider
from kubernetes.config.dateutil import parse_rfc3339
from kubernetes.config.incluster_config import InClusterConfigLoader
from kubernetes.config.kube_config import ConfigNode, FileOrData, KubeConfigLoader, KubeConfigMerger

from gpu_core.client import kubectl_rules, tls, token_store
from gpu_core.client.access import Account, Context, Identity
from gpu_core.client.kubectl_rules import Entry
from gpu_core.k8s.model import InputError, quoted, suggest

ACCOUNT_FOLDER = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# The kubelet replaces a pod's token long before it expires.
_TOKEN_FILE_SECONDS = 60
_EARLY_SECONDS = 10
_KINDS = ("cluster", "context", "user")
_running_a_plugin = threading.Lock()


def find(kubeconfig: str | None, context: str | None) -> Account:
    """A pod's own account is used only if nothing names another."""
    given = kubeconfig or os.environ.get("KUBECONFIG")
    listed = given or "~/.kube/config"
    files = _Files(listed)
    name = context or files.current_context
    if not name and not given and "KUBERNETES_SERVICE_HOST" in os.environ:
        return _PodAccount()
    if not files.paths:
        raise InputError(f"{listed} does not exist; name a kubeconfig with --kubeconfig")
    if not name:
        raise InputError(f"{listed} has no current context; choose one with --context")
    return _KubeconfigAccount(files, name)


class _PodAccount:
    def __init__(self) -> None:
        loaded = self._load()
        namespace = (ACCOUNT_FOLDER / "namespace").read_text().strip()
        authority = Path(loaded.ssl_ca_cert).read_bytes()
        self.context = Context("in-cluster", namespace, loaded.host, authority)

    def _load(self) -> Any:
        loaded = Configuration()
        loader = InClusterConfigLoader(
            str(ACCOUNT_FOLDER / "token"),
            str(ACCOUNT_FOLDER / "ca.crt"),
            environ={"KUBERNETES_SERVICE_PORT": "443", **os.environ},
        )
        try:
            loader.load_and_set(loaded)
        except ConfigException as error:
            raise InputError(
                f"the pod's service account in {ACCOUNT_FOLDER} cannot be used: {error} "
                "Set automountServiceAccountToken, or name a kubeconfig with --kubeconfig"
            ) from error
        return loaded

    def sign_in(self) -> Identity:
        token = self._load().api_key["BearerToken"].removeprefix("bearer ").strip()
        headers = (("Authorization", f"Bearer {token}"),)
        return Identity(headers, good_until=time.time() + _TOKEN_FILE_SECONDS)

    def reloaded(self) -> Account:
        return self


class _Files(KubeConfigMerger):  # type: ignore[misc]
    """The merged kubeconfigs."""

    config_merged: Any

    def __init__(self, listed: str) -> None:
        self.listed = listed
        self.current_context = ""
        super().__init__(listed)

    def load_config(self, path: str) -> None:
        """The package's own would guess the encoding, and let the last current context win."""
        config = _read(path)
        self.current_context = self.current_context or str(config.get("current-context") or "")
        if self.config_merged is None:
            self.config_merged = ConfigNode("kubeconfig", {f"{kind}s": [] for kind in _KINDS})
        for kind in _KINDS:
            try:
                entries = [_tidied(kind, item) for item in config.get(f"{kind}s") or ()]
            except (AttributeError, KeyError, TypeError):
                raise InputError(f"{path}: each of {kind}s needs a name and a {kind}") from None
            self._merge(f"{kind}s", entries, path)

    def named(self, kind: str, name: str) -> Entry:
        entries = {node["name"]: node.value[kind] for node in self.config.value[f"{kind}s"]}
        if name not in entries:
            hint = suggest(name, entries, f"{kind}s") if entries else "it has none"
            raise InputError(f"the kubeconfig has no {kind} {quoted(name)}; {hint}")
        return dict(entries[name])


def _read(path: str) -> dict[str, Any]:
    content = Path(path).read_bytes()
    if content.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
        # JSON may be indented with tabs, which the package's YAML parser refuses.
        content = content.replace(b"\t", b" ")
    try:
        config = KubeConfigMerger(io.BytesIO(content)).config
    except ConfigException:
        return {}  # The file is empty, which kubectl allows.
    except yaml.reader.ReaderError:
        raise InputError(f"{path} is not text in UTF-8 or UTF-16; save it as UTF-8") from None
    except (yaml.YAMLError, ValueError) as error:
        # The error's own text would quote a line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise InputError(f"{path} is not valid YAML{where}") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a kubeconfig")
    return config


def _tidied(kind: str, item: Entry) -> Entry:
    entry = kubectl_rules.without_blanks(item.get(kind) or {})
    if kind == "context":
        # YAML reads a name such as 2024 as a number.
        entry = {key: str(value) for key, value in entry.items()}
    return {"name": str(item["name"]), kind: entry}


class _KubeconfigAccount(KubeConfigLoader):  # type: ignore[misc]
    """One context. The package sets `_cluster`, `_user` and, on signing in, `token`."""

    _user: Any

    def __init__(self, files: _Files, name: str) -> None:
        chosen = files.named("context", name)
        cluster = files.named("cluster", chosen.get("cluster", ""))
        super().__init__(files.config, name, config_base_path=None)
        self._listed, self._name = files.listed, name
        self._user_name = chosen.get("user", "")
        self._whole_user = self._user or ConfigNode("user", {})
        with self._naming_the_context():
            kubectl_rules.check(cluster, self._whole_user.value)
            self.context = Context(
                name,
                chosen.get("namespace", "default"),
                cluster["server"],
                self._content(self._cluster, "certificate-authority"),
                cluster.get("insecure-skip-tls-verify", False),
                cluster.get("tls-server-name"),
                cluster.get("proxy-url", ""),
            )

    @contextlib.contextmanager
    def _naming_the_context(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"the kubeconfig's context {quoted(self._name)}: {error}") from None

    def reloaded(self) -> Account:
        fresh = find(self._listed, self._name)
        return fresh if fresh.context.server == self.context.server else self

    def sign_in(self) -> Identity:
        user = self._whole_user.value
        self.token, self._certificate, self._good_until = "", b"", math.inf
        with self._naming_the_context():
            # Like kubectl, we send no secret over a connection that is not encrypted.
            if self.context.server.startswith("https://"):
                self._load_credentials(user)
            headers = kubectl_rules.impersonation_headers(user)
            if self.token:
                scheme, _, secret = self.token.partition(" ")
                headers.append(("Authorization", f"{scheme} {secret.strip()}"))
            for header, value in headers:
                if not value.isprintable():
                    raise InputError(f"user: the value for {header} must be one line of text")
        return Identity(tuple(headers), self._certificate, self._good_until)

    def _load_credentials(self, user: Entry) -> None:
        if kubectl_rules.has_certificate(user):
            fields = ("client-certificate", "client-key")
            self._certificate = b"\n".join(self._content(self._whole_user, key) for key in fields)
        token_file = self._beside_user(user.get("tokenFile", ""))
        way = kubectl_rules.chosen_way(user, token_file.is_file())
        self._user = ConfigNode("user", way, self._whole_user.path)
        self._load_authentication()
        if "tokenFile" in way:
            if not self.token.removeprefix("Bearer").strip():
                raise InputError(f"user.tokenFile: {token_file} is empty; put a token in it")
            self._good_until = time.time() + _TOKEN_FILE_SECONDS

    def _beside_user(self, path: str) -> Path:
        return Path(self._get_base_path(self._whole_user.path), path)

    def _content(self, entry: Any, field: str) -> bytes:
        """From base64 or a file. The package would copy keys to temporary files, and keep them."""
        source = FileOrData(entry, field, file_base_path=self._get_base_path(entry.path))
        try:
            if f"{field}-data" in entry:
                return base64.b64decode(source.as_data())
            return Path(source.as_file()).read_bytes() if field in entry else b""
        except binascii.Error:
            raise InputError(f"{field}-data: is not base64; copy it again, whole") from None
        except ConfigException as error:
            raise InputError(f"{field}: {error}") from None

    def _load_from_exec_plugin(self) -> bool:
        """The package's own would only log a failure, and then go on as nobody."""
        if "exec" not in self._user:
            return False
        plugin = dict(self._user.value["exec"])
        if Path(plugin["command"]).name != plugin["command"]:
            plugin["command"] = str(self._beside_user(plugin["command"]))
        plugin["env"] = [
            item | {"value": item.get("value") or ""} for item in plugin.get("env", ())
        ]
        cluster = kubectl_rules.cluster_for_plugin(self._cluster.value, self.context)
        try:
            self._take_status(_run_plugin(plugin, cluster))
        except (ConfigException, AttributeError, KeyError, TypeError):
            raise InputError(
                f"the credential plugin {plugin['command']} gave no credentials "
                f"for {plugin['apiVersion']}; sign in again"
            ) from None
        return True

    def _take_status(self, status: Entry) -> None:
        if status.get("token"):
            self.token = f"Bearer {status['token']}"
        if status.get("clientCertificateData") or not self.token:
            pair = (status["clientCertificateData"], status["clientKeyData"])
            self._certificate = "\n".join(pair).encode()
        if status.get("expirationTimestamp"):
            expiry = parse_rfc3339(status["expirationTimestamp"])
            self._good_until = expiry.timestamp() - _EARLY_SECONDS

    def _load_auth_provider_token(self) -> bool:
        """The package's own would renew five minutes early, and hide a failure to renew."""
        if "auth-provider" not in self._user:
            return False
        provider = self._user.value["auth-provider"]
        if provider.get("name") != "oidc":
            raise InputError(
                f"kubectl has dropped the auth-provider {provider.get('name')}; use a credential plugin"
            )
        config = provider.get("config", {})
        if kubectl_rules.expiry_of(config.get("id-token", "")) - _EARLY_SECONDS < time.time():
            file = Path(self._whole_user.path)
            token_store.check_writable(file)
            tokens = self._renewed(config)
            token_store.store(file, self._user_name, config["refresh-token"], tokens)
            config.update(tokens)
        self.token = f"Bearer {config['id-token']}"
        self._good_until = kubectl_rules.expiry_of(config["id-token"]) - _EARLY_SECONDS
        return True

    def _renewed(self, config: dict[str, str]) -> dict[str, str]:
        problem = "the OIDC token cannot be renewed"
        asked = {"client-secret": config.get("client-secret", "")}
        for key in ("idp-issuer-url", "client-id", "refresh-token"):
            if key not in config:
                raise InputError(
                    f"{problem} without user.auth-provider.config.{key}; sign in again"
                )
            asked[key] = config[key]
        issuer = asked["idp-issuer-url"] = config["idp-issuer-url"].rstrip("/")
        # Given no authority, the package would trust whoever answers in the provider's name.
        authority = self._content(ConfigNode("oidc", config), "idp-certificate-authority")
        system_file = Path(ssl.get_default_verify_paths().cafile or certifi.where())
        with tls.as_file(authority or system_file.read_bytes()) as path:
            asked["idp-certificate-authority"] = path
            try:
                self._refresh_oidc(ConfigNode("oidc", {"config": asked}))
            except Exception as error:  # Three libraries are at work, with no error in common.
                cause = type(getattr(error, "reason", error)).__name__
                raise InputError(f"{problem} at {issuer} ({cause}); sign in again") from None
        if not asked.get("id-token"):
            raise InputError(f"{problem}, as {issuer} gave none; sign in again")
        return {key: asked[key] or config[key] for key in ("id-token", "refresh-token")}


def _run_plugin(plugin: Entry, cluster: Entry) -> Any:
    """Has the package run a credential plugin with the streams that kubectl would give it.

    Unless our output is a terminal, the package hides the plugin's prompts and lets it read our
    input, which may be a manifest. It has no setting for that, so for the length of the call we
    replace the two modules through which it sees the terminal and starts the process.
    """
    command, mode = plugin["command"], plugin.get("interactiveMode")
    program = shutil.which(command)
    if program is None:
        hint = plugin.get("installHint", "install it")
        raise InputError(f"the credential plugin {command} is missing; {hint}")
    is_interactive = mode != "Never" and sys.stdin is not None and sys.stdin.isatty()
    if mode == "Always" and not is_interactive:
        raise InputError(f"the credential plugin {command} needs a terminal; run this in one")

    def start(arguments: list[str], env: dict[str, str], **_: object) -> subprocess.Popen[bytes]:
        stdin = None if is_interactive else subprocess.DEVNULL
        return subprocess.Popen(
            [program, *arguments[1:]], env=env, stdin=stdin, stdout=subprocess.PIPE
        )

    provider = exec_provider.ExecProvider(
        ConfigNode("exec", plugin), None, ConfigNode("cluster", cluster)
    )
    terminal = types.SimpleNamespace(isatty=lambda: is_interactive)
    with _running_a_plugin:
        exec_provider.subprocess = types.SimpleNamespace(Popen=start, PIPE=subprocess.PIPE)
        exec_provider.sys = types.SimpleNamespace(
            stdout=terminal, stdin=None, stderr=None, platform=sys.platform
        )
        try:
            return provider.run()
        finally:
            exec_provider.subprocess, exec_provider.sys = subprocess, sys
