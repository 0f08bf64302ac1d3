"""Makes the claim templates that translated pods name, and removes those that none does."""

import contextlib
import time

from controller.reconcilers.writes import Writes
from controller.state.watches import Watches
from dra_driver.api import names, translation
from dra_driver.api.pod import Pod
from dra_driver.kube.client import Client
from dra_driver.kube.errors import ConflictError
from dra_driver.kube.resources import TEMPLATES

_UNUSED_SECONDS = 20.0


class Templates:
    def __init__(self, client: Client, watches: Watches, writes: Writes) -> None:
        self._client = client
        self._watches = watches
        self._writes = writes
        self._unused_since: dict[str, float] = {}

    async def provide(self, pod: Pod) -> None:
        namespace = pod.metadata.namespace
        for amounts in translation.read_annotation(
            pod.metadata.annotations, f"pod {pod.key}"
        ).values():
            if not self._watches.templates.get(f"{namespace}/{translation.template_name(amounts)}"):
                template = translation.template_for(amounts)
                template["metadata"] |= {
                    "namespace": namespace,
                    "labels": {names.TRANSLATED: "true"},
                }
                with contextlib.suppress(ConflictError):
                    await self._client.create(TEMPLATES, template)
                # Kubernetes does not watch templates: it backs off until the pod changes.
                await self._writes.annotate(pod, names.TEMPLATES_READY, str(time.time_ns()))
        if names.TEMPLATES_READY not in pod.metadata.annotations:
            await self._writes.annotate(pod, names.TEMPLATES_READY, str(time.time_ns()))

    async def reconcile(self, key: str) -> float | None:
        template = self._watches.templates.get(key)
        if template is None or self._watches.pods_by_template[key]:
            self._unused_since.pop(key, None)
            return None
        now = time.monotonic()
        if (left := self._unused_since.setdefault(key, now) + _UNUSED_SECONDS - now) > 0:
            return left
        await self._client.delete(TEMPLATES, template)
        return None
