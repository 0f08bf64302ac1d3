"""kubectl's rules for a kubeconfig's entries, where the `kubernetes` package has others or none.

No message here quotes a value, because any of them may be a secret.
"""

import base64
import json
import math
import urllib.parse
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from gpu_core.client.access import Context
from gpu_core.k8s.model import InputError

Entry = dict[str, Any]
"""The fields of one cluster, context or user."""

_TEXT = (str, "text; put it in quotes")
_FLAG = (bool, "true or false")
_MAP = (dict, "a map")
_TEXTS = (list[str], "a list of texts")
_TYPES: dict[str, tuple[Any, str]] = {
    "cluster.server": _TEXT,
    "cluster.certificate-authority": _TEXT,
    "cluster.certificate-authority-data": _TEXT,
    "cluster.insecure-skip-tls-verify": _FLAG,
    "cluster.tls-server-name": _TEXT,
    "cluster.proxy-url": _TEXT,
    "cluster.extensions": (list[dict[str, Any]], "a list of maps"),
    "user.token": _TEXT,
    "user.tokenFile": _TEXT,
    "user.username": _TEXT,
    "user.password": _TEXT,
    "user.client-certificate": _TEXT,
    "user.client-certificate-data": _TEXT,
    "user.client-key": _TEXT,
    "user.client-key-data": _TEXT,
    "user.as": _TEXT,
    "user.as-uid": _TEXT,
    "user.as-groups": _TEXTS,
    "user.as-user-extra": (dict[str, list[str]], "a map from names to lists of texts"),
    "user.exec": _MAP,
    "user.exec.apiVersion": _TEXT,
    "user.exec.command": _TEXT,
    "user.exec.args": _TEXTS,
    "user.exec.env": (list[dict[str, str | None]], "a list of names and values, all in quotes"),
    "user.auth-provider": _MAP,
    "user.auth-provider.config": (dict[str, str], "a map of texts"),
}
_NESTED = ("exec", "auth-provider", "config")
_EXEC_EXTENSION = "client.authentication.k8s.io/exec"
# What a header's name may hold beside letters and digits, less the % that starts an escape.
_HEADER_NAME_MARKS = "!#$&'*+-.^_`|~"


def without_blanks(entry: Mapping[str, Any]) -> Entry:
    """kubectl takes a null or empty field for an absent one. The package would try to use it."""
    kept = {key: value for key, value in entry.items() if value not in (None, "", [], {})}
    for key in _NESTED:
        if isinstance(kept.get(key), dict):
            kept[key] = without_blanks(kept[key])
    return kept


def _check_types(path: str, value: object) -> None:
    if path not in _TYPES:
        return
    expected, words = _TYPES[path]
    try:
        TypeAdapter(expected).validate_python(value, strict=True)
    except ValidationError:
        raise InputError(f"{path}: must be {words}") from None
    if isinstance(value, dict):
        for key, inner in value.items():
            _check_types(f"{path}.{key}", inner)


def check(cluster: Entry, user: Entry) -> None:
    """Raises InputError for what the package would pass over, or fail on with no explanation."""
    for kind, entry in (("cluster", cluster), ("user", user)):
        for key, value in entry.items():
            _check_types(f"{kind}.{key}", value)
    if not cluster.get("server", "").startswith(("https://", "http://")):
        raise InputError("cluster.server: must be a URL that starts with https:// or http://")
    if has_certificate(user) and not user.keys() & {"client-key", "client-key-data"}:
        raise InputError("user.client-key: is required beside a client certificate")
    if _has_token(user) and _has_password(user):
        raise InputError("user: has both a token and a password; remove one")
    for key in ("as-uid", "as-groups", "as-user-extra"):
        if key in user and "as" not in user:
            raise InputError(f"user.{key}: needs `as`, the name of the user to act as")
    if "exec" in user:
        _check_plugin(user)


def _check_plugin(user: Entry) -> None:
    if "auth-provider" in user:
        raise InputError("user: has both exec and auth-provider; remove one")
    for key in ("apiVersion", "command"):
        if key not in user["exec"]:
            raise InputError(f"user.exec.{key}: is required")
    if not all(variable.get("name") for variable in user["exec"].get("env", ())):
        raise InputError("user.exec.env: each variable needs a name")


def has_certificate(user: Entry) -> bool:
    return "client-certificate" in user or "client-certificate-data" in user


def _has_token(user: Entry) -> bool:
    return "token" in user or "tokenFile" in user


def _has_password(user: Entry) -> bool:
    return "username" in user or "password" in user


def chosen_way(user: Entry, has_token_file: bool) -> Entry:
    """Only the fields that kubectl makes its Authorization header from.

    The package tries the ways of signing in in another order, so it is shown just the one.
    """
    if "tokenFile" in user and (has_token_file or "token" not in user):
        return {"tokenFile": user["tokenFile"]}
    if "token" in user:
        return {"token": user["token"]}
    if _has_password(user):
        # The package encodes these as Latin-1, and kubectl as UTF-8.
        keys = ("username", "password")
        return {key: user.get(key, "").encode().decode("latin-1") for key in keys}
    if "auth-provider" in user:
        return {"auth-provider": user["auth-provider"]}
    if "exec" in user and not has_certificate(user):
        return {"exec": user["exec"]}
    return {}


def impersonation_headers(user: Entry) -> list[tuple[str, str]]:
    names = {"as": "Impersonate-User", "as-uid": "Impersonate-Uid"}
    headers = [(name, user[key]) for key, name in names.items() if key in user]
    headers += [("Impersonate-Group", group) for group in user.get("as-groups", ())]
    for key, values in user.get("as-user-extra", {}).items():
        name = f"Impersonate-Extra-{urllib.parse.quote(key, safe=_HEADER_NAME_MARKS)}"
        headers += [(name, value) for value in values]
    return headers


def cluster_for_plugin(cluster: Entry, context: Context) -> Entry:
    """What `provideClusterInfo` tells a plugin. The package would pass the entry as it stands."""
    passed = ("server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url")
    info = {key: cluster[key] for key in (*passed, "disable-compression") if cluster.get(key)}
    if context.authority:
        info["certificate-authority-data"] = base64.b64encode(context.authority).decode()
    extensions = {item.get("name"): item.get("extension") for item in cluster.get("extensions", ())}
    return info | {"config": extensions.get(_EXEC_EXTENSION)}


def expiry_of(id_token: str) -> float:
    """In seconds since the epoch, or 0 for what is no JSON Web Token."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(id_token.split(".")[1] + "=="))
        return float(claims.get("exp", math.inf))
    except (IndexError, ValueError, AttributeError, TypeError):
        return 0
