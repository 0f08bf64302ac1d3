"""Whom a connection trusts, and the certificate that it shows."""

import contextlib
import os
import re
import ssl
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gpu_core.client.access import Context
from gpu_core.k8s.model import InputError, quoted

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\w\s+/=]+-----END CERTIFICATE-----")


@contextlib.contextmanager
def as_file(content: bytes) -> Iterator[str]:
    """A path for libraries that read keys only from files. It is gone after the block.

    On Linux the file is in memory, so a pod needs no writable folder for it.
    """
    if hasattr(os, "memfd_create") and Path("/proc/self/fd").is_dir():
        with os.fdopen(os.memfd_create("pem"), "wb") as stream:
            stream.write(content)
            stream.flush()
            yield f"/proc/self/fd/{stream.fileno()}"
        return
    # Only we may enter the folder. The file is closed first, as Windows cannot open it twice.
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "pem")
        file.write_bytes(content)
        yield str(file)


def _trusting(context: Context) -> ssl.SSLContext:
    if not context.authority:
        return ssl.create_default_context()
    # Go skips any text around the certificates, while Python refuses what is not ASCII.
    certificates = b"\n".join(_CERTIFICATE.findall(context.authority)).decode()
    if certificates:
        with contextlib.suppress(ssl.SSLError):
            return ssl.create_default_context(cadata=certificates)
    raise InputError(
        f"the certificate-authority of the context {quoted(context.name)} cannot be read; "
        "give certificates in PEM form"
    )


def for_connection(context: Context, certificate: bytes) -> ssl.SSLContext:
    tls = _trusting(context)
    # From Python 3.13 this demands extensions that many clusters' authorities do not have.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    # Go trusts every certificate that it is given, and not only a root.
    tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if context.skips_verification:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    if certificate:
        try:
            with as_file(certificate) as path:
                tls.load_cert_chain(path, password="")  # With none, OpenSSL would ask for one.
        except ssl.SSLError as error:
            raise InputError(
                f"the client certificate of the context {quoted(context.name)} cannot be used; "
                "give it and its own key in PEM form, with no passphrase"
            ) from error
    return tls
