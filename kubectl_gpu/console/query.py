"""The part of the address that says what is shown, so that a reload or a link keeps the view."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar
from urllib.parse import urlencode

T = TypeVar("T")

_MAX_LENGTH = 600
_PAGE_SIZE = 96


@dataclass(frozen=True)
class Query:
    """The view, the filters and the page that an address asks for."""

    view: str = ""
    team: str = ""
    namespace: str = ""
    model: str = ""
    node: str = ""
    q: str = ""
    fits: str = ""
    """A size. With it, `namespace` says for whom, and not whose GPUs."""
    state: str = ""
    least: str = ""
    """In the view of waste: for how many seconds something must have been so."""
    page: str = ""
    gpu: str = ""
    pod: str = ""

    @classmethod
    def of(cls, given: Mapping[str, str]) -> "Query":
        names = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: given.get(name, "").strip()[:_MAX_LENGTH] for name in names})

    @cached_property
    def _filters(self) -> dict[str, str]:
        fields = dataclasses.asdict(self)
        return {name: fields[name] for name in fields if name not in ("page", "gpu", "pod")}

    def encoded(self, **changes: object) -> str:
        """The address from its `?` on, with the same view and filters but for these changes."""
        kept = {name: value for name, value in (self._filters | changes).items() if value}
        return f"?{urlencode(kept, safe='/')}" if kept else ""

    def link(self, **changes: object) -> str:
        return f"./{self.encoded(**changes)}"

    @property
    def is_narrowed(self) -> bool:
        return any(value for name, value in self._filters.items() if name != "view")

    @cached_property
    def _words(self) -> list[str]:
        return self.q.lower().split()

    def finds(self, text: str) -> bool:
        """Whether the text, which is in lower case, has every word that is searched for."""
        return all(word in text for word in self._words)

    def takes_holder(self, path: Collection[str], namespace: str) -> bool:
        """`path` has its team, and the departments above that."""
        return self.team in ("", *path) and self.namespace in ("", namespace)

    def nodes_among(self, names: Collection[str]) -> list[str]:
        """The nodes that the filter takes. A whole name means one, so node-1 does not bring node-10."""
        if self.node in names:
            return [self.node]
        return sorted(name for name in names if self.node.lower() in name)


def number(text: str, default: int) -> int:
    return int(text) if text.isascii() and text.isdecimal() else default


@dataclass(frozen=True)
class Page(Generic[T]):
    """A part of a list that is short enough to draw at once."""

    items: Sequence[T]
    total: int
    number: int
    last: int

    @classmethod
    def of(cls, items: Sequence[T], query: Query, size: int = _PAGE_SIZE) -> "Page[T]":
        last = max(1, math.ceil(len(items) / size))
        wanted = min(last, max(1, number(query.page, 1)))
        return cls(items[(wanted - 1) * size : wanted * size], len(items), wanted, last)
