"""Carries the API server's requests to the nodes of a sandbox that is on loopback.

The API server will not proxy to a loopback address. So the nodes report another, and its requests
for that address come here, as they would to a managed cluster's Konnectivity server.
"""

import asyncio
import contextlib
import functools
import json
import re
import sys
from pathlib import Path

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


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()


async def _carry(folder: Path, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """It leads only to the sandbox's own ports."""
    with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
        request = (await reader.readuntil(b"\r\n\r\n")).decode()
        target = re.match(rf"CONNECT {re.escape(NODE_ADDRESS)}:([0-9]+) ", request)
        if target is None or int(target[1]) not in Sandbox.load(folder).ports.values():
            writer.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
            return
        from_node, to_node = await asyncio.open_connection("127.0.0.1", int(target[1]))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(_copy(reader, to_node), _copy(from_node, writer))


async def _serve(folder: Path, socket: Path) -> None:
    server = await asyncio.start_unix_server(functools.partial(_carry, folder), socket)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(*map(Path, sys.argv[1:])))
