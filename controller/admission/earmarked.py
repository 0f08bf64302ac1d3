"""Refuses an allocation of another driver's device that the controller has taken for a mixed claim."""

from gpu_core.api import earmarks
from gpu_core.client import resources
from gpu_core.client.client import Client
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Allocation


async def check(client: Client, allocation: Allocation, now: float) -> None:
    """Raises InputError. It reads from the server, as any cache could be behind."""
    terms = allocation.node_selector.node_selector_terms if allocation.node_selector else ()
    nodes = [name for term in terms for rule in term.match_fields for name in rule.values]
    gpu_node = await client.get(resources.GPU_NODES, nodes[0]) if nodes else None
    marks = earmarks.read(gpu_node.metadata.annotations) if gpu_node else {}
    for result in allocation.devices.results:
        device = (result.driver, result.pool, result.device)
        mark = None if result.admin_access else marks.get(earmarks.key_of(device))
        if mark and mark.holds(await client.get(resources.CLAIMS, mark.claim), device, now):
            raise InputError(
                f"the device {'/'.join(device)} has just been given to a claim with a GPU; "
                "the scheduler will try again"
            )
