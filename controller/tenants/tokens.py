"""Proves that a caller may read a namespace.

The API server does not tell a pod whose request it passes on. So the caller has to give a token that
the leader has put into the namespace's GpuStanding, which only that namespace's readers can see.
"""

import hmac
import math
import secrets
from collections.abc import Callable
from typing import NamedTuple

# Someone who loses their role loses this within the hour, and a namespace that stops asking keeps nothing.
_LIFE_SECONDS = 3600


class _Token(NamedTuple):
    text: str
    ends_at: float


class Tokens:
    """The tokens of the namespaces that have been asked about lately. A new leader makes its own."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._by_namespace: dict[str, _Token] = {}
        self._next_end = math.inf
        self._version = 0

    def _expire(self) -> None:
        if (now := self._now()) >= self._next_end:
            kept = {name: t for name, t in self._by_namespace.items() if now < t.ends_at}
            self._by_namespace = kept
            self._next_end = min((token.ends_at for token in kept.values()), default=math.inf)
            self._version += 1

    def version(self) -> int:
        """It changes whenever `current` does."""
        self._expire()
        return self._version

    def current(self) -> dict[str, str]:
        self._expire()
        return {namespace: token.text for namespace, token in self._by_namespace.items()}

    def admits(self, namespace: str, given: str) -> bool:
        """Whether this is the namespace's token. If it has none, it gets one."""
        self._expire()
        if (token := self._by_namespace.get(namespace)) is None:
            token = _Token(secrets.token_urlsafe(32), self._now() + _LIFE_SECONDS)
            self._by_namespace[namespace] = token
            self._next_end = min(self._next_end, token.ends_at)
            self._version += 1
        return hmac.compare_digest(given.encode(errors="replace"), token.text.encode())
