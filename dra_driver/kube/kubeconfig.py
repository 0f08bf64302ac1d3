"""Finds the cluster and the user as kubectl does: in kubeconfig files, or else in the pod.

No library does this for us. The official client alone is larger than the kubectl plugins' whole
install, and the small ones lack ways of signing in that managed clusters use.
"""

import base64
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from dra_driver.api.model import InputError, Record, parse, quoted, suggest

ACCOUNT_FOLDER = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_PATH_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class _Dashed(Record):
    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"))


class Cluster(_Dashed):
    server: str
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str | None = None
    proxy_url: str | None = None


class Variable(Record):
    name: str
    value: str


class Exec(Record):
    """A credential plugin."""

    api_version: str
    command: str
    args: tuple[str, ...] | None = None
    env: tuple[Variable, ...] | None = None
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: str = "IfAvailable"


class AuthProvider(Record):
    name: str
    config: dict[str, str] | None = None


class User(_Dashed):
    token: str = ""
    token_file: str = Field("", alias="tokenFile")
    username: str = ""
    password: str = ""
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    exec: Exec | None = None
    auth_provider: AuthProvider | None = None


@dataclass(frozen=True)
class Context:
    name: str
    cluster: Cluster
    user: User
    namespace: str
    files: str | None = None
    """The kubeconfig that it is from. None for a pod's own account."""


def content(data: str, path: str) -> bytes:
    """A kubeconfig holds a certificate or key either in base64 or as a file's path."""
    if data:
        return base64.b64decode(data)
    return Path(path).read_bytes() if path else b""


def _read(file: Path) -> dict[str, Any]:
    from ruamel.yaml import YAML  # a pod's processes never need it
    from ruamel.yaml.error import YAMLError

    reader = YAML(typ="safe")
    reader.allow_duplicate_keys = True
    try:
        config = reader.load(file) or {}
    except YAMLError as error:
        # The error's own text would quote a line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise InputError(f"{file} is not valid YAML{where}") from error
    if not isinstance(config, dict):
        raise InputError(f"{file} is not a kubeconfig")
    return config


def _anchored(entry: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The entry without its empty fields, and with its paths relative to its own file."""
    kept = {key: value for key, value in entry.items() if value not in (None, "")}
    kept |= {key: str(folder / kept[key]) for key in _PATH_FIELDS if key in kept}
    if "/" in kept.get("exec", {}).get("command", ""):
        kept["exec"] = kept["exec"] | {"command": str(folder / kept["exec"]["command"])}
    return kept


def _entries(configs: Mapping[Path, Any], kind: str) -> dict[str, dict[str, Any]]:
    """By name. Where several files have a name, the first wins."""
    found: dict[str, dict[str, Any]] = {}
    for file, config in configs.items():
        try:
            for entry in config.get(f"{kind}s") or ():
                found.setdefault(str(entry["name"]), _anchored(entry.get(kind) or {}, file.parent))
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(f"{file}: each of {kind}s needs a name and a {kind}") from error
    return found


def _named(configs: Mapping[Path, Any], kind: str, name: object) -> dict[str, Any]:
    entries = _entries(configs, kind)
    if str(name) not in entries:
        hint = suggest(str(name), entries, f"{kind}s") if entries else "it has none"
        raise InputError(f"the kubeconfig has no {kind} {quoted(name)}; {hint}")
    return entries[str(name)]


def _in_pod() -> Context:
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    address = f"[{host}]" if ":" in host else host
    cluster = Cluster(
        server=f"https://{address}:{os.environ.get('KUBERNETES_SERVICE_PORT', '443')}",
        certificate_authority=str(ACCOUNT_FOLDER / "ca.crt"),
    )
    namespace = (ACCOUNT_FOLDER / "namespace").read_text().strip()
    return Context("in-cluster", cluster, User(token_file=str(ACCOUNT_FOLDER / "token")), namespace)


def find(kubeconfig: str | None, context: str | None) -> Context:
    """A pod's own account is used only if nothing names another. Raises InputError and OSError."""
    given = kubeconfig or os.environ.get("KUBECONFIG")
    listed = given or "~/.kube/config"
    # Unlike Path's, these two do not fail for a pod's user who has no home, or may not look there.
    files = [os.path.expanduser(name) for name in listed.split(os.pathsep)]  # noqa: PTH111
    configs = {Path(file).absolute(): _read(Path(file)) for file in filter(os.path.exists, files)}
    currents = (config.get("current-context") for config in configs.values())
    name = context or next(filter(None, currents), None)
    if not name and not given and "KUBERNETES_SERVICE_HOST" in os.environ:
        return _in_pod()
    if not configs:
        raise InputError(f"{listed} does not exist; name a kubeconfig with --kubeconfig")
    if not name:
        raise InputError(f"{listed} has no current context; choose one with --context")
    chosen = _named(configs, "context", name)
    cluster = _named(configs, "cluster", chosen.get("cluster"))
    user = _entries(configs, "user").get(str(chosen.get("user")), {})
    where = f"the kubeconfig's context {quoted(name)}"
    return Context(
        str(name),
        parse(Cluster, cluster, where, "cluster"),
        parse(User, user, where, "user"),
        str(chosen.get("namespace", "default")),
        listed,
    )


def with_fresh_user(context: Context) -> Context:
    """The same with its user as the files have it now, if they still name the same server."""
    fresh = find(context.files, context.name) if context.files else context
    return fresh if fresh.cluster.server == context.cluster.server else context
