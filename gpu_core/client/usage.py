"""Fetches what is really in use from a node's plugin, through the API server."""

import re
from http import HTTPStatus

import anyio

from gpu_core.api.inventory import GpuNode
from gpu_core.api.usage import NodeUsage, UsageReport
from gpu_core.client.client import Client
from gpu_core.client.decoding import decode
from gpu_core.client.errors import KubeError, RefusedError

AT_ONCE = 32
NO_RIGHT = "that needs `get` on pods/proxy in the driver's namespace"
_PATIENCE_SECONDS = 10
# The node names this path, and it is fetched with the caller's rights.
_PATH = re.compile(
    r"/api/v1/(namespaces/[a-z0-9-]+/pods|nodes)/[a-z0-9][a-z0-9.-]*:[0-9]+/proxy/usage"
)


async def _fetch(client: Client, node: GpuNode) -> UsageReport:
    path = node.status.usage_path or ""
    if not _PATH.fullmatch(path):
        raise KubeError("its plugin reports no usage")
    # The API server does not pass an Authorization header on to a pod.
    query = {"token": node.status.usage_token or ""}
    with anyio.move_on_after(_PATIENCE_SECONDS):
        return decode(UsageReport, await client.transport.request("GET", path, query=query))
    raise KubeError(
        f"its plugin has not answered in {_PATIENCE_SECONDS} s, as when a GPU hangs or a firewall "
        "is in the way"
    )


async def ask(client: Client, node: GpuNode) -> NodeUsage:
    """The node's latest figures, or why they are not known."""
    try:
        return NodeUsage(node=node.key, report=await _fetch(client, node))
    except KubeError as error:
        is_forbidden = isinstance(error, RefusedError) and error.status == HTTPStatus.FORBIDDEN
        return NodeUsage(node=node.key, problem=NO_RIGHT if is_forbidden else str(error))
