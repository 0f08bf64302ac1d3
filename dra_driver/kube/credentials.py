"""What a connection to the API server needs: whom to trust, and how to prove who we are."""

import base64
import json
import math
import os
import ssl
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from datetime import datetime

import aiohttp
import anyio
from pydantic import ValidationError

from dra_driver.api.model import InputError, Record
from dra_driver.kube.kubeconfig import AuthProvider, Cluster, Context, Exec, content

_TOKEN_FILE_SECONDS = 60
_EARLY_SECONDS = 10


@dataclass(frozen=True)
class Identity:
    authorization: str = field(default="", repr=False)
    """The header of that name."""
    certificate: bytes = field(default=b"", repr=False)
    """A client certificate and its key, in PEM."""
    good_until: float = math.inf
    """In seconds since the epoch. It is then asked for again."""


class _Status(Record):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _ExecCredential(Record):
    status: _Status


def _bearer(token: str) -> str:
    return f"Bearer {token.strip()}" if token else ""


def _pair(certificate: bytes, key: bytes) -> bytes:
    return b"\n".join((certificate, key)) if certificate else b""


def _authority(cluster: Cluster) -> bytes:
    return content(cluster.certificate_authority_data, cluster.certificate_authority)


async def _from_plugin(plugin: Exec, cluster: Cluster) -> Identity:
    is_interactive = plugin.interactive_mode != "Never" and bool(sys.stdin) and sys.stdin.isatty()
    spec: dict[str, object] = {"interactive": is_interactive}
    if plugin.provide_cluster_info:
        authority = base64.b64encode(_authority(cluster)).decode()
        spec["cluster"] = {"server": cluster.server, "certificate-authority-data": authority}
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    environment = {variable.name: variable.value for variable in plugin.env or ()}
    try:
        done = await anyio.run_process(
            [plugin.command, *(plugin.args or ())],
            stdin=None if is_interactive else subprocess.DEVNULL,
            stderr=None,
            env={**os.environ, **environment, "KUBERNETES_EXEC_INFO": json.dumps(request)},
        )
        status = _ExecCredential.model_validate_json(done.stdout).status
    except FileNotFoundError as error:
        hint = plugin.install_hint or "install it"
        raise InputError(f"the credential plugin {plugin.command} is missing; {hint}") from error
    except (subprocess.CalledProcessError, ValidationError) as error:
        raise InputError(
            f"the credential plugin {plugin.command} gave no credentials; sign in again"
        ) from error
    expiry = status.expiration_timestamp
    return Identity(
        _bearer(status.token),
        _pair(status.client_certificate_data.encode(), status.client_key_data.encode()),
        expiry.timestamp() - _EARLY_SECONDS if expiry else math.inf,
    )


def _expiry_of(token: str) -> float:
    """0 for what is no JSON Web Token."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        return float(claims.get("exp", math.inf)) - _EARLY_SECONDS
    except (IndexError, ValueError):
        return 0


async def _renewed(config: dict[str, str]) -> str:
    """A new ID token from an OpenID Connect provider."""
    authority = content(
        config.get("idp-certificate-authority-data", ""),
        config.get("idp-certificate-authority", ""),
    )
    connector = aiohttp.TCPConnector(
        ssl=ssl.create_default_context(cadata=authority.decode() or None)
    )
    async with aiohttp.ClientSession(
        connector=connector, raise_for_status=True, trust_env=True
    ) as session:
        issuer = config["idp-issuer-url"].rstrip("/")
        async with session.get(f"{issuer}/.well-known/openid-configuration") as answer:
            endpoint = (await answer.json())["token_endpoint"]
        form = {"grant_type": "refresh_token", "refresh_token": config["refresh-token"]}
        client = aiohttp.encode_basic_auth(config["client-id"], config.get("client-secret", ""))
        async with session.post(endpoint, data=form, headers={"Authorization": client}) as answer:
            return str((await answer.json())["id_token"])


async def _from_provider(provider: AuthProvider) -> Identity:
    if provider.name != "oidc":
        raise InputError(
            f"kubectl has dropped the auth-provider {provider.name}; use a credential plugin"
        )
    config = provider.config or {}
    token = config.get("id-token", "")
    if _expiry_of(token) < time.time():
        try:
            token = await _renewed(config)
        except (aiohttp.ClientError, KeyError) as error:
            raise InputError("the OIDC token cannot be renewed; sign in again") from error
    return Identity(_bearer(token), good_until=_expiry_of(token))


async def sign_in(context: Context) -> Identity:
    """Raises InputError and OSError."""
    user = context.user
    certificate = _pair(
        content(user.client_certificate_data, user.client_certificate),
        content(user.client_key_data, user.client_key),
    )
    if user.auth_provider:
        found = await _from_provider(user.auth_provider)
    elif user.exec:
        found = await _from_plugin(user.exec, context.cluster)
    elif user.token or not user.token_file:
        basic = user.username and aiohttp.encode_basic_auth(user.username, user.password)
        found = Identity(_bearer(user.token) or basic)
    else:
        # The kubelet replaces a pod's token long before it expires.
        token = content("", user.token_file).decode()
        found = Identity(_bearer(token), good_until=time.time() + _TOKEN_FILE_SECONDS)
    return Identity(found.authorization, found.certificate or certificate, found.good_until)


def tls_for(cluster: Cluster, certificate: bytes) -> ssl.SSLContext:
    tls = ssl.create_default_context(cadata=_authority(cluster).decode() or None)
    # From Python 3.13 this demands extensions that many clusters' authorities do not have.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if cluster.insecure_skip_tls_verify:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    if certificate:
        with tempfile.NamedTemporaryFile() as file:  # the library reads keys only from files
            file.write(certificate)
            file.flush()
            tls.load_cert_chain(file.name)
    return tls
