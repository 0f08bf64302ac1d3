"""Makes the claim templates that the webhook has not, and removes those that no pod names."""

import contextlib
from typing import Any

from controller.admission.translation import templates
from controller.cache.watches import Watches
from controller.reconcilers.writes import Writes
from gpu_core import names
from gpu_core.api.reasons import Reason, ReasonError
from gpu_core.client.client import Client
from gpu_core.client.errors import ConflictError, RefusedError
from gpu_core.client.resources import TEMPLATES
from gpu_core.k8s.pod import Pod
from gpu_core.runtime.clock import Clock

RETRY_SECONDS = 5.0
"""How long Kubernetes may take to make a claim from a template before the pod is looked at again."""
# As a rule the claim has come by then, and the pod needs no write.
_NUDGE_AFTER_SECONDS = 1.0
_UNUSED_SECONDS = 20.0


class Templates:
    """Keeps translated pods' templates. A name follows from what it asks for, so like pods share one."""

    def __init__(self, client: Client, watches: Watches, writes: Writes, clock: Clock) -> None:
        self._client = client
        self._watches = watches
        self._writes = writes
        self._clock = clock
        self._unused_since: dict[str, float] = {}

    async def _nudge(self, pod: Pod) -> None:
        """Kubernetes does not watch templates: it backs off until the pod changes."""
        await self._writes.annotate(pod, names.TEMPLATES_READY, self._clock.wall().isoformat())

    async def _create(self, template: dict[str, Any]) -> None:
        try:
            with contextlib.suppress(ConflictError):
                await self._client.create(TEMPLATES, template)
        except RefusedError as error:
            message = f"its ResourceClaimTemplate cannot be made: {error}"
            raise ReasonError(Reason.MISSING_CLAIM, message) from error

    async def provide(self, pod: Pod, waited_seconds: float) -> float:
        """Returns when to look at the pod again. Raises InputError."""
        namespace = pod.metadata.namespace
        asks = templates.read_annotation(pod.metadata.annotations, f"pod {pod.key}")
        made_by_us = {e.name for e in pod.spec.resource_claims if e.resource_claim_name}
        for terms in (ask for alias, ask in asks.items() if alias not in made_by_us):
            if not self._watches.templates.get(f"{namespace}/{templates.template_name(terms)}"):
                await self._create(templates.owned_template(terms, namespace))
                await self._nudge(pod)
        if waited_seconds < _NUDGE_AFTER_SECONDS:
            return _NUDGE_AFTER_SECONDS - waited_seconds
        if names.TEMPLATES_READY not in pod.metadata.annotations:
            await self._nudge(pod)
        return RETRY_SECONDS

    async def reconcile(self, key: str) -> float | None:
        template = self._watches.templates.get(key)
        if template is None or self._watches.pods_by_template[key]:
            self._unused_since.pop(key, None)
            return None
        now = self._clock.now()
        if (left := self._unused_since.setdefault(key, now) + _UNUSED_SECONDS - now) > 0:
            return left
        await self._client.delete(TEMPLATES, template)
        return None
