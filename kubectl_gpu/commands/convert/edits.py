"""Changes to a YAML tree that keep its order and its comments."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ruamel.yaml.comments import CommentedMap

from kubectl_gpu.commands.convert.documents import as_tree


def maps_in(tree: Any) -> Iterator[Any]:
    """Every map in the tree, outermost first. The caller may change each as it comes."""
    if isinstance(tree, Mapping):
        yield tree
    for child in list(
        tree.values() if isinstance(tree, Mapping) else tree if isinstance(tree, list) else ()
    ):
        yield from maps_in(child)


def _texts(tokens: Any) -> Iterator[str]:
    if isinstance(tokens, list):
        for token in tokens:
            yield from _texts(token)
    elif tokens is not None:
        yield from (
            line.strip() for line in tokens.value.splitlines() if line.strip().startswith("#")
        )


def _comments_in(tree: Any) -> Iterator[str]:
    if hasattr(tree, "ca"):
        yield from _texts(tree.ca.comment)
        for key in tree if isinstance(tree, Mapping) else range(len(tree)):
            yield from _texts(tree.ca.items.get(key))
            yield from _comments_in(tree[key])


def _unmerge(target: CommentedMap) -> None:
    """A key that comes in through `<<` cannot be removed, so the map takes over its values."""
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
