"""When the webhook's certificate is replaced, and what has to be trusted meanwhile.

Each certificate is its own authority. A successor is trusted for a while before it is served, and
its forerunner until that expires, so the API server can call every replica at every moment.
"""

from collections.abc import Mapping
from datetime import datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

CERTIFICATE, KEY, TRUSTED = "tls.crt", "tls.key", "ca.crt"
_NEXT_CERTIFICATE, _NEXT_KEY = "next.crt", "next.key"
_LIFE = timedelta(days=365)
_RENEW_BEFORE = timedelta(days=120)
_TRUSTED_BEFORE_USE = timedelta(hours=1)
_CLOCK_SKEW = timedelta(hours=1)
_PEM = serialization.Encoding.PEM


def _issue(host: str, now: datetime) -> tuple[str, str]:
    """A certificate and its key."""
    key, serial = ec.generate_private_key(ec.SECP256R1()), x509.random_serial_number()
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"gpu-dra-driver {serial:x}")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), serial)
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + _LIFE)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    plain = serialization.NoEncryption()
    private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, plain)
    return certificate.public_bytes(_PEM).decode(), private.decode()


def _unexpired(text: str, now: datetime) -> list[x509.Certificate]:
    """The certificates in the text that are still valid. None if it is missing or damaged."""
    try:
        found = x509.load_pem_x509_certificates(text.encode())
    except ValueError:
        return []
    return [certificate for certificate in found if certificate.not_valid_after_utc > now]


def renewed(stored: Mapping[str, str], host: str, now: datetime) -> dict[str, str]:
    """The Secret's data as it should be now. It equals `stored` if no step is due."""
    serving = _unexpired(stored.get(CERTIFICATE, ""), now)
    trusted = _unexpired(stored.get(TRUSTED, ""), now)
    if not serving or not trusted or not stored.get(KEY):
        certificate, key = _issue(host, now)
        return {CERTIFICATE: certificate, KEY: key, TRUSTED: certificate}
    if successor := _unexpired(stored.get(_NEXT_CERTIFICATE, ""), now):
        issued = successor[0].not_valid_before_utc + _CLOCK_SKEW
        if now - issued < _TRUSTED_BEFORE_USE:
            return dict(stored)
        return {
            CERTIFICATE: stored[_NEXT_CERTIFICATE],
            KEY: stored[_NEXT_KEY],
            TRUSTED: stored[TRUSTED],
        }
    if serving[0].not_valid_after_utc - now > _RENEW_BEFORE:
        return dict(stored)
    certificate, key = _issue(host, now)
    bundle = "".join(authority.public_bytes(_PEM).decode() for authority in trusted) + certificate
    return {**stored, _NEXT_CERTIFICATE: certificate, _NEXT_KEY: key, TRUSTED: bundle}
