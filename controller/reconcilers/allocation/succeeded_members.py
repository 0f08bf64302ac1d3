"""Counts the pods of a Job that have done their work, since its last wave may be smaller than its gang."""

from controller.reconcilers.handle import Handle
from gpu_core.api import gangs
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.k8s.pod import Pod

_FRESH_SECONDS = 30


class SucceededMembers:
    """Such pods are not watched, so they are listed, and only for a gang that lacks members."""

    def __init__(self, client: Client, handle: Handle) -> None:
        self._client = client
        self._handle = handle

    async def count(self, pod: Pod, gang: str) -> None:
        handle, labels, now = self._handle, gangs.run_selector(pod), self._handle.clock.now()
        before, counted_at = handle.gangs.succeeded.get(gang, (0, now - _FRESH_SECONDS))
        if not labels or now < counted_at + _FRESH_SECONDS:
            return
        handle.gangs.succeeded[gang] = (before, now)
        count = 0
        pages = self._client.pages(
            resources.PODS,
            namespace=pod.metadata.namespace,
            fields="status.phase=Succeeded",
            labels=",".join(f"{name}={value}" for name, value in labels.items()),
        )
        try:
            async for page in pages:
                done = (
                    p
                    for p in page.items
                    if p.status.phase == "Succeeded" and p.spec.resource_claims
                )
                count += sum(gangs.key_of(member) == gang for member in done)
                if count >= gangs.MAX_SIZE:
                    break
        except BaseException:
            handle.gangs.succeeded.pop(gang, None)
            raise
        if count != before and handle.watches.pods_by_gang[gang]:
            handle.gangs.succeeded[gang] = (count, now)
            handle.requeue_gang(gang)
