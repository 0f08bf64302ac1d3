"""Fetches what is really in use from a node's plugin, through the API server."""

import re

from gpu_core.api.inventory import GpuNode
from gpu_core.api.usage import UsageReport
from gpu_core.client.client import Client
from gpu_core.client.decoding import decode
from gpu_core.client.errors import KubeError

AT_ONCE = 32
# The node names this path, and it is fetched with the user's rights.
_PATH = re.compile(
    r"/api/v1/(namespaces/[a-z0-9-]+/pods|nodes)/[a-z0-9][a-z0-9.-]*:[0-9]+/proxy/usage"
)


async def fetch(client: Client, node: GpuNode) -> UsageReport:
    """The node's latest figures. Raises KubeError."""
    path = node.status.usage_path or ""
    if not _PATH.fullmatch(path):
        raise KubeError("its plugin reports no usage")
    # The API server does not pass an Authorization header on to a pod.
    query = {"token": node.status.usage_token or ""}
    return decode(UsageReport, await client.transport.request("GET", path, query=query))
