"""An API server, an OpenID provider and a proxy on loopback, which note what they were sent."""

import asyncio
import base64
import contextlib
import datetime
import ipaddress
import json
import ssl
import time
from dataclasses import dataclass

from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

SERVER_NAME = "api.example.invalid"


def token_for(seconds, signature="signature"):
    claims = json.dumps({"exp": int(time.time() + seconds)}).encode()
    return f"e30.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.{signature}"


def _issue(folder, name, issuer=None, alternatives=(), is_authority=False):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    issuer_name, issuer_key = issuer or (subject, key)
    builder = (
        x509.CertificateBuilder(issuer_name, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=1))
    )
    signs_certificates = x509.KeyUsage(True, False, False, False, False, is_authority, *[False] * 3)
    extensions = [
        (x509.BasicConstraints(is_authority, None), True),
        (signs_certificates, True),
        (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
        (x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), False),
    ]
    if alternatives:
        extensions.append((x509.SubjectAlternativeName(alternatives), False))
    for extension, is_critical in extensions:
        builder = builder.add_extension(extension, is_critical)
    pem = serialization.Encoding.PEM
    (folder / f"{name}.crt").write_bytes(
        builder.sign(issuer_key, hashes.SHA256()).public_bytes(pem)
    )
    (folder / f"{name}.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return subject, key


def write_certificates(folder):
    """`root` signs `intermediate` and the client `alice`, and `intermediate` signs `leaf`."""
    root = _issue(folder, "root", is_authority=True)
    intermediate = _issue(folder, "intermediate", root, is_authority=True)
    addresses = [x509.IPAddress(ipaddress.ip_address(a)) for a in ("127.0.0.1", "::1", "0.0.0.0")]
    _issue(folder, "leaf", intermediate, [*addresses, x509.DNSName(SERVER_NAME)])
    _issue(folder, "alice", root)
    chain = (folder / "leaf.crt").read_text() + (folder / "intermediate.crt").read_text()
    (folder / "chain.crt").write_text(chain)


@dataclass
class Seen:
    """One request, without the path's query."""

    path: str
    authorization: str | None
    certificate: str | None
    impersonation: list[tuple[str, str]]
    server_name: str | None
    proxied: tuple[str, str | None] | None
    """The target and the credentials that the proxy was given."""


class Mock:
    """The provider takes each refresh token only once. The proxy leads only to this server."""

    def __init__(self, folder):
        self.folder = folder
        self.seen = []
        self.refresh_token = "refresh-0"
        self.renewals = 0
        self.discoveries = 0
        self._server_name = None
        self._tunnels = {}

    @contextlib.asynccontextmanager
    async def serving(self):
        app = web.Application()
        app.router.add_get("/.well-known/openid-configuration", self._discover)
        app.router.add_post("/token", self._renew)
        app.router.add_get("/{path:.*}", self._version)
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.folder / "root.crt")
        tls.load_cert_chain(self.folder / "chain.crt", self.folder / "leaf.key")
        tls.verify_mode = ssl.CERT_OPTIONAL
        tls.sni_callback = lambda _socket, name, _tls: setattr(self, "_server_name", name)
        runner = web.AppRunner(app, shutdown_timeout=0.1)
        await runner.setup()
        self._runner, self._tls = runner, tls
        self.port = await self.listen("127.0.0.1")
        self.url = f"https://127.0.0.1:{self.port}"
        proxy = await asyncio.start_server(self._tunnel, "127.0.0.1", 0)
        self.proxy = f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        try:
            yield self
        finally:
            proxy.close()
            await runner.cleanup()

    async def listen(self, host, is_plain=False):
        """Returns the port."""
        await web.TCPSite(
            self._runner, host, 0, ssl_context=None if is_plain else self._tls
        ).start()
        return self._runner.addresses[-1][1]

    async def _version(self, request):
        peer = request.transport.get_extra_info("peercert")
        headers = [(name.lower(), value) for name, value in request.headers.items()]
        self.seen.append(
            Seen(
                request.path,
                request.headers.get("Authorization"),
                peer["subject"][0][0][1] if peer else None,
                sorted(header for header in headers if header[0].startswith("impersonate-")),
                self._server_name,
                self._tunnels.get(request.transport.get_extra_info("peername")),
            )
        )
        if request.headers.get("Authorization") == "Bearer revoked":
            raise web.HTTPUnauthorized
        return web.json_response({"major": "1", "minor": "34", "gitVersion": "v1.34.3"})

    async def _discover(self, request):
        self.discoveries += 1
        return web.json_response({"token_endpoint": f"{self.url}/token"})

    async def _renew(self, request):
        if (await request.post())["refresh_token"] != self.refresh_token:
            return web.json_response({"error": "invalid_grant"}, status=400)
        self.renewals += 1
        self.refresh_token = f"refresh-{self.renewals}"
        # The new token has expired already, so that every command must renew it.
        tokens = {"id_token": token_for(-1, f"renewed-{self.renewals}"), "access_token": "unused"}
        return web.json_response(tokens | {"refresh_token": self.refresh_token})

    async def _tunnel(self, reader, writer):
        with contextlib.closing(writer):
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            credentials = dict(line.split(": ", 1) for line in lines).get("Proxy-Authorization")
            if credentials and base64.b64decode(credentials.split()[1]) != b"me:right":
                writer.write(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
                return
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
            self._tunnels[far_writer.get_extra_info("sockname")] = (first.split()[1], credentials)
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while data := await reader.read(65536):
            writer.write(data)
