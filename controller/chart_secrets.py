"""Fills the Secrets that the chart leaves empty: the webhook's certificate and the metrics' token.

Whatever the chart made up itself would differ in each rendering, which Argo CD and Flux take for
drift. Every replica does this work, and a write loses the race if its input was stale.
"""

import base64
import secrets
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path

import anyio
import structlog

from controller.admission import renewal
from gpu_core import names
from gpu_core.client import resources
from gpu_core.client.client import JSON_PATCH, Client
from gpu_core.client.errors import ConflictError, KubeError
from gpu_core.client.resources import Resource
from gpu_core.k8s.objects import WebhookConfiguration
from gpu_core.runtime.files import read_or_none, write_atomically

log = structlog.get_logger()

CHECK_SECONDS = 5


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


async def _succeeds(step: Awaitable[object]) -> bool:
    try:
        await step
    except ConflictError:
        return False  # another replica was first
    except KubeError as error:
        log.warning("a Secret of the chart was not checked", error=str(error))
        return False
    return True


class ChartSecrets:
    """Keeps one release's Secrets filled. `release` is what the names of its objects begin with."""

    def __init__(
        self, client: Client, namespace: str, release: str, certificate_secret: str, tls_dir: Path
    ) -> None:
        self._client = client
        self._namespace = namespace
        self._release = release
        self._certificate_secret = certificate_secret
        self._tls_dir = tls_dir

    async def fill(self) -> None:
        """Returns once this replica has a certificate to serve, which the API server trusts."""
        while not await _succeeds(self._keep_certificate()):
            await anyio.sleep(1)

    async def keep(self) -> None:
        await _succeeds(self._keep_certificate())
        await _succeeds(self._update(f"{self._release}-metrics", _with_token))

    async def _update(
        self, name: str, change: Callable[[Mapping[str, str]], dict[str, str]]
    ) -> dict[str, str]:
        secret = await self._client.get(resources.SECRETS, f"{self._namespace}/{name}")
        if secret is None:
            raise KubeError(f"the Secret {name} is gone; run `helm upgrade` to make it again")
        wanted = change(secret.data)
        if wanted != secret.data:
            data = dict.fromkeys(secret.data) | {k: _encoded(text) for k, text in wanted.items()}
            metadata = {"resourceVersion": secret.metadata.resource_version}
            body = {"metadata": metadata, "data": data}
            await self._client.patch(resources.SECRETS, secret.key, body)
            log.info("a Secret was filled", name=name, keys=sorted(wanted))
        return wanted

    async def _keep_certificate(self) -> None:
        if not self._certificate_secret:
            return
        service = f"{self._release}-webhook"
        # Read before the Secret, so that a slow replica cannot put an older bundle back.
        mutating, validating = resources.WEBHOOK_CONFIGURATIONS
        prefixes = ("", names.FIRST_HOOKS_PREFIX, names.LAST_HOOKS_PREFIX)
        wanted = [(validating, service), *((mutating, prefix + service) for prefix in prefixes)]
        configurations = [(kind, await self._client.get(kind, name)) for kind, name in wanted]
        host = f"{service}.{self._namespace}.svc"
        data = await self._update(
            self._certificate_secret, lambda old: renewal.renewed(old, host, datetime.now(UTC))
        )
        for resource, configuration in configurations:
            if configuration:
                await self._trust(resource, configuration, data[renewal.TRUSTED])
        # The server loads both files when the certificate changes, so the key goes first.
        for name in (renewal.KEY, renewal.CERTIFICATE):
            if read_or_none(self._tls_dir / name) != data[name].strip():
                write_atomically(self._tls_dir / name, data[name])

    async def _trust(
        self, resource: Resource[WebhookConfiguration], stored: WebhookConfiguration, bundle: str
    ) -> None:
        steps = [
            {"op": "add", "path": f"/webhooks/{n}/clientConfig/caBundle", "value": _encoded(bundle)}
            for n, webhook in enumerate(stored.webhooks)
            if webhook.client_config.ca_bundle != bundle
        ]
        if steps:
            version = stored.metadata.resource_version
            steps.append({"op": "replace", "path": "/metadata/resourceVersion", "value": version})
            await self._client.patch(resource, stored.key, steps, content_type=JSON_PATCH)


def _with_token(stored: Mapping[str, str]) -> dict[str, str]:
    return {**stored, "token": stored.get("token") or secrets.token_urlsafe(32)}
