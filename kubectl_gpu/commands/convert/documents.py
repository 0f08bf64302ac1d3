"""Reads and edits manifests as people write them, keeping their order and their comments."""

import io
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from gpu_core.k8s.model import InputError, printable, quoted

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 64
MAX_NODES = 1_000_000
"""In one document, with every alias expanded."""

# kubectl reads YAML 1.1, in which these are not text.
_KEYWORDS = {"y", "n", "yes", "no", "on", "off", "true", "false", "null"}


@dataclass
class Document:
    """One YAML document, which is written back as it came unless it has changed."""

    where: str
    text: str | None
    """As it was written, for as long as that is still right."""
    tree: Any
    dash_offset: int = 0

    def objects(self) -> list[tuple[Any, str]]:
        """Its objects, those in Lists too, each with the words that name it in an error."""
        return [] if self.tree is None else list(_objects_in(self.tree, self.where))

    def render(self) -> str:
        if self.text is not None:
            return self.text
        writer, output = _yaml(), io.StringIO()
        writer.indent(mapping=2, sequence=2 + self.dash_offset, offset=self.dash_offset)
        writer.dump(self.tree, output)
        return output.getvalue()


def require_map(value: Any, where: str) -> Any:
    if not isinstance(value, Mapping):
        raise InputError(f"{where} must be a map, not {quoted(value)}")
    return value


def plain(tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: plain(value) for key, value in tree.items()}
    return [plain(item) for item in tree] if isinstance(tree, list) else tree


def is_list(item: Any) -> bool:
    return str(item.get("kind")).endswith("List") and isinstance(item.get("items"), list)


def _objects_in(tree: Any, where: str) -> Iterator[tuple[Any, str]]:
    if not isinstance(tree, Mapping) or not isinstance(tree.get("kind"), str):
        raise InputError(f"{where}: not a Kubernetes object: it has no kind")
    if is_list(tree):
        for item in list(tree["items"]):
            yield from _objects_in(item, where)
    else:
        metadata = require_map(tree.get("metadata", {}), f"{where}: metadata")
        yield tree, printable(f"{where}: {tree['kind']} {metadata.get('name', '')}".strip())


def _yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 2**20
    return yaml


def as_tree(value: Any) -> Any:
    """Plain data as YAML nodes, with every string quoted that kubectl could take for another type."""
    if isinstance(value, CommentedMap | CommentedSeq):
        return value
    if isinstance(value, Mapping):
        return CommentedMap((as_tree(key), as_tree(item)) for key, item in value.items())
    if isinstance(value, list):
        return CommentedSeq(map(as_tree, value))
    if type(value) is str and (
        value.lower() in _KEYWORDS or not re.fullmatch(r"[A-Za-z][\w./-]*", value)
    ):
        return DoubleQuotedScalarString(value)
    return value


def files_named(given: Iterable[str]) -> list[tuple[str, bytes]]:
    """The name and content of each file that the -f flags stand for."""
    files = []
    for name in given:
        if name == "-":
            files.append(("standard input", sys.stdin.buffer.read(MAX_BYTES + 1)))
            continue
        paths = [Path(name)]
        if paths[0].is_dir():
            paths = sorted(p for p in paths[0].iterdir() if p.suffix in (".yaml", ".yml", ".json"))
        for path in paths:
            with path.open("rb") as file:
                files.append((str(path), file.read(MAX_BYTES + 1)))
    return files


def decode(data: bytes, name: str, max_bytes: int = MAX_BYTES) -> str:
    if len(data) > max_bytes:
        raise InputError(f"{name} is larger than {max_bytes // 2**20} MiB; split it")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{name}:{line}: byte {error.start} is not {error.encoding.upper()}; "
            "save the file as UTF-8"
        ) from error
    # Files that were joined with `cat` have their BOMs in the middle.
    return re.sub(r"(?m)^\ufeff", "", re.sub(r"\r\n?", "\n", text))


def _check_size(text: str, where: str) -> None:
    """Refuses a huge document before any tree is built, since aliases can multiply without end."""
    anchored: dict[str, tuple[int, int]] = {}
    open_nodes: list[tuple[str | None, int]] = []
    deepest: list[int] = [0]
    count = 0
    for event in _yaml().parse(text):
        if isinstance(event, events.AliasEvent):
            if event.anchor not in anchored:
                raise InputError(
                    f"{where}: the alias *{printable(event.anchor)} has no finished anchor before it"
                )
            size, height = anchored[event.anchor]
            count, deepest[-1] = count + size, max(deepest[-1], height)
        elif isinstance(event, events.CollectionStartEvent):
            open_nodes.append((event.anchor, count))
            anchored.pop(event.anchor, None)
            deepest.append(0)
            count += 1
        elif isinstance(event, events.CollectionEndEvent):
            (anchor, before), height = open_nodes.pop(), deepest.pop() + 1
            anchored[anchor or ""], deepest[-1] = (count - before, height), max(deepest[-1], height)
        elif isinstance(event, events.ScalarEvent):
            anchored[event.anchor or ""] = (1, 0)
            count += 1
        if len(open_nodes) + deepest[-1] > MAX_DEPTH:
            raise InputError(f"{where} is nested more than {MAX_DEPTH} levels deep")
        if count > MAX_NODES:
            raise InputError(
                f"{where} has more than {MAX_NODES:,} values once its aliases are expanded"
            )


def _no_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("a key is given twice")
    return found


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _json_values(text: str) -> list[Any] | None:
    """The values, if the text is JSON. Otherwise None, and YAML's reader has its say."""
    decoder, values, rest = json.JSONDecoder(object_pairs_hook=_no_duplicates), [], text.strip()
    position = 0
    try:
        while rest[position : position + 1] in ("{", "["):
            value, position = decoder.raw_decode(rest, position)
            values += value if isinstance(value, list) else [value]
            while rest[position : position + 1].isspace():
                position += 1
        return values if values and position == len(rest) and _depth(values) <= MAX_DEPTH else None
    except (ValueError, RecursionError):
        return None


def _load(text: str, name: str, first_line: int) -> Document:
    where = f"{name}:{first_line}"
    try:
        _check_size(text, where)
        tree = _yaml().load(text)
    except InputError:
        raise
    except MarkedYAMLError as error:
        line = first_line + (error.problem_mark.line if error.problem_mark else 0)
        odd = re.search(r"(?m)^ *\t|:\xa0|^ *\xa0", text)
        hint = "; write plain spaces, not tabs or no-break spaces" if odd else ""
        raise InputError(
            f"{name}:{line}: not valid YAML: {printable(str(error.problem))[:200]}{hint}"
        ) from error
    except (
        YAMLError,
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        AssertionError,
        IndexError,
    ) as error:
        raise InputError(f"{where}: not valid YAML: {printable(str(error))[:200]}") from error
    indented = re.search(r"(?m)^( *)[^\s#-][^\n]*:\n\1( *)- ", text)
    return Document(where, text, tree, 2 if indented and indented[2] else 0)


def read(data: bytes, name: str) -> Iterator[Document]:
    text, name, line = decode(data, printable(name)), printable(name), 1
    # At the start of a line these are markers wherever they stand, even inside a block of text.
    for chunk in re.split(r"(?m)^(?:---|\.\.\.)(?=\s|$) *", text):
        body = re.sub(r"(?m)\A((?:#.*\n|\n)*)%YAML .*\n", r"\1", chunk).lstrip("\n")
        if (values := _json_values(body)) is not None:
            yield from (Document(f"{name}:{line}", None, as_tree(value)) for value in values)
        elif body.strip():
            skipped = chunk.count("\n") - body.count("\n")
            yield _load(body if body.endswith("\n") else f"{body}\n", name, line + skipped)
        line += chunk.count("\n")


def maps_in(tree: Any) -> Iterator[Any]:
    """Every map in the tree, outermost first. The caller may change each as it comes."""
    if isinstance(tree, Mapping):
        yield tree
        tree = list(tree.values())
    for child in list(tree) if isinstance(tree, list) else ():
        yield from maps_in(child)


def _texts(tokens: Any) -> Iterator[str]:
    if isinstance(tokens, list):
        for token in tokens:
            yield from _texts(token)
    elif tokens is not None:
        yield from (line for line in map(str.strip, tokens.value.splitlines()) if line[:1] == "#")


def _comments_in(tree: Any) -> Iterator[str]:
    if hasattr(tree, "ca"):
        yield from _texts(tree.ca.comment)
        for key in tree if isinstance(tree, Mapping) else range(len(tree)):
            yield from _texts(tree.ca.items.get(key))
            yield from _comments_in(tree[key])


def _unmerge(target: CommentedMap) -> None:
    """Makes the map take over what comes in through `<<`, as such a key cannot be removed."""
    if target.merge:
        items = list(target.items())
        target.clear()
        delattr(target, "_yaml_merge")
        target.update(items)


def replace_keys(target: CommentedMap, old: Sequence[Any], new: Mapping[str, Any]) -> None:
    """Puts `new` where the first of `old` stood. The comments of what goes move onto it."""
    _unmerge(target)
    present = [key for key in target if key in old]
    position = list(target).index(present[0]) if present else len(target)
    kept = [id(tree) for value in new.values() for tree in maps_in(value)]
    comments: list[str] = []
    for key in present:
        comments += _texts(target.ca.items.pop(key, None))
        gone = target.pop(key)
        comments += () if id(gone) in kept else _comments_in(gone)
    for offset, (key, value) in enumerate(new.items()):
        target.insert(position + offset, as_tree(key), as_tree(value))
    if comments and target:
        target.yaml_add_eol_comment(
            " ".join(dict.fromkeys(comments)), list(target)[min(position, len(target) - 1)], 0
        )
