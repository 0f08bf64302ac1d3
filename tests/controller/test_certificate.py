import asyncio
import itertools
import ssl
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509

from controller.admission import renewal
from controller.admission.server import Certificate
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


def test_over_years_the_api_server_always_trusts_what_any_replica_serves():
    data, served = {}, []
    start = datetime(2026, 1, 1, tzinfo=UTC)
    for step in range(3 * 365 * 2):
        now = start + timedelta(hours=12 * step)
        before, data = data, renewal.renewed(data, "hook.ops.svc", now)
        # A replica or the API server may still have the data of the step before.
        for replica, server in itertools.product(filter(None, (before, data)), repeat=2):
            assert replica["tls.crt"] in server["ca.crt"]
        certificate = x509.load_pem_x509_certificate(data["tls.crt"].encode())
        assert certificate.not_valid_after_utc - now > timedelta(days=100)
        assert data["ca.crt"].count("BEGIN") <= 2
        served.append(data["tls.crt"])
    assert len(set(served)) == 5


@pytest.mark.parametrize("damage", [{"tls.crt": "junk"}, {"tls.key": ""}, {"ca.crt": ""}, {}])
def test_a_certificate_that_is_damaged_or_has_expired_is_replaced_at_once(damage, tmp_path):
    now = datetime.now(UTC)
    stored = renewal.renewed({}, "hook.ops.svc", now if damage else now - timedelta(days=400))
    data = renewal.renewed(stored | damage, "hook.ops.svc", now)
    assert stored["tls.crt"] != data["tls.crt"] == data["ca.crt"]
    for name, text in data.items():
        (tmp_path / name).write_text(text)
    Certificate(tmp_path)
