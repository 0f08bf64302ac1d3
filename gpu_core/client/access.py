"""What signing in finds out: where the API server is, and who we are to it."""

import math
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Context:
    """Where the API server is, and how it is reached and trusted."""

    name: str
    namespace: str
    server: str
    authority: bytes = field(default=b"", repr=False)
    """The certificates to trust, in PEM. If there are none, the system's are trusted."""
    skips_verification: bool = False
    tls_server_name: str | None = None
    proxy_url: str = field(default="", repr=False)


@dataclass(frozen=True)
class Identity:
    """The credentials that each request carries."""

    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """Pairs, because a name may come several times."""
    certificate: bytes = field(default=b"", repr=False)
    """A client certificate and its key, in PEM."""
    good_until: float = field(default=math.inf, compare=False)
    """In seconds since the epoch. It is then asked for again."""


class Account(Protocol):
    """A context of a kubeconfig, or a pod's service account. Its methods block."""

    context: Context

    def sign_in(self) -> Identity: ...

    def reloaded(self) -> "Account":
        """The account as its files have it now, if they still name the same server."""
        ...
