"""Carries the API server's requests to the nodes of a sandbox that is on loopback.

The API server will not proxy to a loopback address. So the nodes report another, and its requests
for that address come here, as they would to a managed cluster's Konnectivity server.
"""

import contextlib
import functools
import json
import re
import sys
from pathlib import Path

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream

from gpu_sandbox.isolation import NODE_ADDRESS
from gpu_sandbox.sandbox import Sandbox


def launch(sandbox: Sandbox) -> str:
    """Returns the API server's flag that makes it use the tunnel."""
    socket, file = sandbox.runtime / "tunnel.sock", sandbox.runtime / "egress.json"
    sandbox.launch("tunnel", [sys.executable, "-m", __name__, sandbox.folder, socket])
    connection = {"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": str(socket)}}}
    configuration = {
        "apiVersion": "apiserver.k8s.io/v1beta1",
        "kind": "EgressSelectorConfiguration",
        "egressSelections": [{"name": "cluster", "connection": connection}],
    }
    file.write_text(json.dumps(configuration))
    return f"--egress-selector-config-file={file}"


async def _copy(source: ByteStream, sink: ByteStream, both_ways: anyio.CancelScope) -> None:
    async for data in source:
        await sink.send(data)
    both_ways.cancel()


async def _carry(folder: Path, connection: ByteStream) -> None:
    """Serves one CONNECT request, which may lead only to the sandbox's own ports."""
    with contextlib.suppress(Exception):  # one connection's failure must not end the others
        async with BufferedByteStream(connection) as caller:
            request = (await caller.receive_until(b"\r\n\r\n", 2**16)).decode()
            target = re.match(rf"CONNECT {re.escape(NODE_ADDRESS)}:([0-9]+) ", request)
            if target is None or int(target[1]) not in Sandbox.load(folder).ports.values():
                await caller.send(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
                return
            node = await anyio.connect_tcp("127.0.0.1", int(target[1]))
            async with node, anyio.create_task_group() as tasks:
                await caller.send(b"HTTP/1.1 200 OK\r\n\r\n")
                tasks.start_soon(_copy, caller, node, tasks.cancel_scope)
                tasks.start_soon(_copy, node, caller, tasks.cancel_scope)


async def _serve(folder: str, socket: str) -> None:
    listener = await anyio.create_unix_listener(socket)
    await listener.serve(functools.partial(_carry, Path(folder)))


if __name__ == "__main__":
    anyio.run(_serve, sys.argv[1], sys.argv[2])
