import asyncio
import ssl

import pytest

from controller.webhook.server import Certificate
from gpu_sandbox.credentials import write_certificate


async def test_a_replaced_certificate_is_served_without_a_restart(tmp_path):
    write_certificate(tmp_path)
    certificate = Certificate(tmp_path)
    server = await asyncio.start_server(
        lambda _, writer: writer.close(), "127.0.0.1", 0, ssl=certificate.context
    )

    async def connect():
        trusting = ssl.create_default_context(cafile=tmp_path / "tls.crt")
        _, writer = await asyncio.open_connection(*server.sockets[0].getsockname(), ssl=trusting)
        writer.close()

    async with server:
        await connect()
        write_certificate(tmp_path)
        with pytest.raises(ssl.SSLCertVerificationError):
            await connect()
        await certificate.reload()
        await connect()
