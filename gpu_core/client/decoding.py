"""Reads whatever the API server has stored.

The server keeps JSON that our parsers refuse: 10,000 levels of nesting, integers of any length,
half a surrogate pair, null for a list, and the year 0. Any tenant can put some of those into an
object that we must read. They are cut out, and only when the plain way has failed.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, from_json

from gpu_core.client.errors import UnreadableError

M = TypeVar("M", bound=BaseModel)
Span = tuple[int, int]

# Far deeper than any field that we read, and shallow enough for code that recurses.
_MAX_DEPTH = 64
_MAX_DIGITS = 100
# A list's items are inside its array, which is inside the list.
_ITEM_DEPTH = 3
_UP_TO_A_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.?)*+"?)*+(?:([\[{])|[\]}]|$)')


def _spans_at(text: bytes, wanted_depth: int) -> Iterator[Span]:
    """Where the objects and arrays of one depth are. The outermost has depth 1."""
    depth = start = 0
    for found in _UP_TO_A_BRACKET.finditer(text):
        if found.lastindex:
            depth += 1
            if depth == wanted_depth:
                start = found.end() - 1
        else:
            if depth == wanted_depth:
                yield start, found.end()
            depth -= 1


def _with_null_for(spans: Iterable[Span], text: bytes) -> bytes:
    kept, position = [], 0
    for start, end in spans:
        kept.append(text[position:start])
        position = end
    return b"null".join([*kept, text[position:]])


def _integer(digits: str) -> int | float:
    return int(digits) if len(digits) <= _MAX_DIGITS else float(digits)


def loads(text: bytes) -> Any:
    """Parses JSON. What lies too deep becomes null, which no parameter of ours accepts."""
    with contextlib.suppress(ValueError):
        return from_json(text)
    shallow = _with_null_for(_spans_at(text, _MAX_DEPTH + 1), text)
    data = json.loads(shallow.decode(errors="replace"), parse_int=_integer)
    return json.loads(json.dumps(data, ensure_ascii=False).encode(errors="replace"))


def _drop_if_empty(data: Any, error: ErrorDetails) -> None:
    """Removes a field that is null, or that holds a time which Python cannot represent."""
    if error["input"] is None or error["type"].startswith("datetime"):
        *path, name = error["loc"]
        for step in path:
            data = data[step]
        del data[name]


def decode(model: type[M], text: bytes) -> M:
    """Raises UnreadableError if the object does not have the model's shape."""
    with contextlib.suppress(ValidationError):
        return model.model_validate_json(text)
    try:
        data = loads(text)
        try:
            return model.model_validate(data)
        except ValidationError as error:
            for detail in reversed(error.errors()):
                _drop_if_empty(data, detail)
            return model.model_validate(data)
    except (ValueError, LookupError) as error:
        raise UnreadableError(f"an object cannot be read: {str(error)[:500]}") from error


def item_spans(page: bytes) -> Iterator[Span]:
    """Where a list's items are. Each is decoded alone, so that no item can spoil the others."""
    return _spans_at(page, _ITEM_DEPTH)


def list_metadata(page: bytes, items: Iterable[Span]) -> dict[str, str]:
    found: dict[str, str] = json.loads(_with_null_for(items, page))["metadata"]
    return found
