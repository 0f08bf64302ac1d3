"""Makes large values cheap as keys, since placement's caches look them up all the time."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, TypeVar

H = TypeVar("H", bound=Hashable)


@functools.lru_cache(maxsize=8192)
def _first_seen(value: Hashable) -> Any:
    return value


def one_copy(value: H) -> H:
    """The same object for equal values, which are then compared by identity alone."""
    found: H = _first_seen(value)
    return found


def hash_once(value: Any) -> int:
    """A frozen dataclass's `__hash__`, for one whose fields take long to hash."""
    known: dict[str, int] = value.__dict__
    if "_hash" not in known:
        known["_hash"] = hash(tuple(getattr(value, f.name) for f in dataclasses.fields(value)))
    return known["_hash"]
