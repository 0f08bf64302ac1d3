"""What a selector reads of a device, and the most that one evaluation can cost.

The CEL runtime cannot be interrupted and has no limit on memory, so both are worked out from the
syntax, before anything runs. Each subexpression gets an upper bound on its value, and each call is
charged by the bounds of its arguments. A unit of cost is about 10 ns, or one byte that is made.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpu_core.cel import syntax_pb2 as syntax

_NODE_COST = 25
_PYTHON_CALL_COST = 1500
_REGEX_COST = 2500
_LONGEST_RANGE = 1_000_000
_LONGEST_FORMATTED_NUMBER = 1400
_LONGEST_ESCAPE = 6
# `device`, `device.attributes` and `device.attributes[domain]` are maps. Below them are values.
_DOMAINS, _NAMES = 1, 2
_LOOK_UPS = frozenset({"_[_]", "_[?_]", "_?._"})
_OPERATORS = ("&&", "||", "==", "!=", "<", "<=", ">", ">=", "-", "*", "/", "%")
_SCALAR_RESULTS = (
    {f"_{operator}_" for operator in _OPERATORS}
    | {"!_", "-_", "@not_strictly_false", "size", "startsWith", "endsWith", "hasValue"}
    | {"int", "uint", "double", "bool"}
)
_COMPARISONS = frozenset({"_==_", "_!=_", "@in"})
_SEARCHES = frozenset({"contains", "indexOf", "lastIndexOf"})
_PAIRWISE = frozenset({"distinct", "sort", "@sortByAssociatedKeys"})


@dataclass(frozen=True)
class _Bound:
    size: int = 1
    """Bytes and elements, at every depth together."""
    count: int = 0
    """Its own elements, if it is a list or a map."""
    element_size: int = 1
    inner_count: int = 0
    """The elements of the longest list or map inside it, at any depth."""
    has_regex_syntax: bool = False
    """It may hold a brace or a backslash, with which a short pattern is slow to compile."""
    device_depth: int | None = None
    """Set for `device` and the maps in it."""
    attribute: str | None = None
    """Set for the value of one of the device's attributes."""

    def element(self) -> "_Bound":
        return replace(self, size=self.element_size, count=self.inner_count, device_depth=None)


_ATTRIBUTE = _Bound(64)
_DEVICE = _Bound(4096, 32, 4096, 32, device_depth=0)


def _together(bounds: Sequence[_Bound]) -> _Bound:
    return _Bound(
        sum(bound.size for bound in bounds),
        sum(bound.count for bound in bounds),
        max((bound.element_size for bound in bounds), default=1),
        max((bound.inner_count for bound in bounds), default=0),
        any(bound.has_regex_syntax for bound in bounds),
    )


def _either(bounds: Sequence[_Bound]) -> _Bound:
    size = max((bound.size for bound in bounds), default=1)
    return replace(_together(bounds), size=size, count=max((b.count for b in bounds), default=0))


def _text(node: syntax.Node) -> str | None:
    return node.constant.text if node.constant.HasField("text") else None


def _is_constant(node: syntax.Node) -> bool:
    return node.HasField("constant") or (
        node.HasField("list") and all(map(_is_constant, node.list.items))
    )


def _regex_cost(pattern: str | None, bound: _Bound) -> int:
    """Compiling one Unicode class takes a millisecond, and a count multiplies what it repeats."""
    if pattern is None:
        return bound.size * (1_000_000 if bound.has_regex_syntax else 100)
    counts = (int(digits) for digits in re.findall(r"([0-9]{1,4}),?\}", pattern))
    repeats = min(1000, math.prod(filter(None, counts)))
    classes = pattern.lower().count("\\p")
    return repeats * (10 * len(pattern) + 100_000 * classes) + 100 * len(pattern) + _REGEX_COST


def _result(function: str, nodes: Sequence[syntax.Node], given: Sequence[_Bound]) -> _Bound:
    """A function that is not named here returns no more than it was given, or a number as text."""
    total = _together(given)
    match function, given:
        case "_?_:_", [_, *branches]:
            return _either(branches)
        case "_+_", _:
            return total
        case "range", _:
            limit = nodes[-1].constant
            length = max(0, limit.integer) if limit.HasField("integer") else _LONGEST_RANGE
            return _Bound(length, length)
        case "replace", [text, _, new, *_]:
            return replace(total, size=(text.size + 1) * (new.size + 1))
        case "split", [text, *_]:
            return replace(
                total, size=2 * text.size + 1, count=text.size + 1, element_size=text.size
            )
        case "join", [parts, separator]:
            return replace(total, size=parts.size + parts.count * separator.size)
        case "flatten", _:
            return replace(total, count=total.size)
        case "format" | "quote", _:
            numbers = total.size if total.inner_count else total.count
            size = _LONGEST_ESCAPE * total.size + _LONGEST_FORMATTED_NUMBER * numbers
            return _Bound(size, has_regex_syntax=True)
    if function in _SCALAR_RESULTS or function in _SEARCHES or function == "matches":
        return _Bound()
    return replace(total, size=total.size + 32)


@dataclass
class Analysis:
    """One walk over a selector. `python_functions` names those that are slow to call."""

    python_functions: Collection[str]
    list_length: int = 0
    """Of the longest attribute that is a list."""
    cost: int = 0
    domains: set[str] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)
    """Its string constants, any of which may become a domain if it reads all."""
    names: set[str] = field(default_factory=set)
    """The attributes and capacities that are read by name, without their domains."""
    inspected: set[str] = field(default_factory=set)
    """Those of the names whose values are used for more than a comparison with constants."""
    reads_all: bool = False
    """One of the device's maps is used whole, or with a key that is not written out."""

    def run(self, root: syntax.Node) -> None:
        count = max(_DEVICE.count, self.list_length)
        self._value(root, {"device": replace(_DEVICE, inner_count=count)})

    def _value(self, node: syntax.Node, scope: Mapping[str, _Bound]) -> _Bound:
        """For a place where the whole of a value may be read."""
        bound = self._visit(node, scope)
        self.reads_all |= bound.device_depth is not None
        if bound.attribute:
            self.inspected.add(bound.attribute)
        return replace(bound, device_depth=None, attribute=None)

    def _visit(self, node: syntax.Node, scope: Mapping[str, _Bound]) -> _Bound:
        self.cost += _NODE_COST
        match node.WhichOneof("kind"):
            case "constant":
                text = node.constant.text + node.constant.data.decode("latin-1")
                self.texts.add(text)
                size = len(text.encode()) + 1
                return _Bound(size, has_regex_syntax="{" in text or "\\" in text)
            case "variable":
                return scope.get(node.variable.name.lstrip("."), _Bound())
            case "field":
                found = self._look_up(self._visit(node.field.owner, scope), node.field.name)
                return _Bound() if node.field.only_tested else found
            case "call":
                return self._call(node.call, scope)
            case "loop":
                return self._loop(node.loop, scope)
        parts = [*node.list.items, *(p for e in node.map.entries for p in (e.key, e.value))]
        items = [self._value(part, scope) for part in parts]
        largest, size = _either(items), _together(items).size + len(items)
        self.cost += size
        inner_count = max(largest.count, largest.inner_count)
        return _Bound(size, len(items), largest.size, inner_count, largest.has_regex_syntax)

    def _look_up(self, owner: _Bound, key: str | None) -> _Bound:
        depth = owner.device_depth
        if depth is None:
            return owner.element()
        if key is None:
            self.reads_all = True
        elif depth == _DOMAINS:
            self.domains.add(key)
        elif depth == _NAMES:
            self.names.add(key)
        if depth == _NAMES and (length := self.list_length):
            return _Bound(length * _ATTRIBUTE.size, length, _ATTRIBUTE.size, attribute=key)
        if depth == _NAMES:
            return replace(_ATTRIBUTE, attribute=key)
        if depth == 0 and key in ("driver", "allowMultipleAllocations"):
            return _ATTRIBUTE
        return replace(owner, device_depth=depth + 1)

    def _call(self, call: syntax.Call, scope: Mapping[str, _Bound]) -> _Bound:
        function = call.function.rpartition(".")[2] if call.function[0].isalpha() else call.function
        nodes = [call.receiver, *call.arguments] if call.HasField("receiver") else call.arguments
        if function in _LOOK_UPS:
            self.cost += self._value(nodes[1], scope).size
            return self._look_up(self._visit(nodes[0], scope), _text(nodes[1]))
        if function in _COMPARISONS and _is_constant(nodes[1]):
            compared = self._visit(nodes[0], scope)
            self.reads_all |= compared.device_depth is not None
            self.cost += compared.size + self._value(nodes[1], scope).size
            return _Bound()
        if function == "@in":
            key, owner = self._value(nodes[0], scope), self._visit(nodes[1], scope)
            self._look_up(owner, _text(nodes[0]))
            self.cost += key.size + (owner.size if owner.device_depth is None else 0)
            return _Bound()
        given = [self._value(node, scope) for node in nodes]
        result, total = _result(function, nodes, given), _together(given)
        self.cost += total.size + result.size
        if function in self.python_functions:
            self.cost += _PYTHON_CALL_COST + 30 * total.size
            return _Bound(max(_ATTRIBUTE.size, _either(given).size))
        if function in _SEARCHES or function in ("replace", "split"):
            self.cost += math.prod(bound.size for bound in given[:2])
        elif function in _PAIRWISE:
            self.cost += total.count * total.size
        elif function == "matches":
            self.cost += (
                _regex_cost(_text(nodes[-1]), given[-1]) + 10 * given[0].size * given[-1].size
            )
        return result

    def _loop(self, loop: syntax.Loop, scope: Mapping[str, _Bound]) -> _Bound:
        over, start = self._value(loop.over, scope), self._visit(loop.start, scope)
        if loop.over.HasField("list") and not loop.over.list.items:  # cel.bind
            inside = {**scope, loop.item: _Bound(), loop.total: start}
            self._visit(loop.step, inside)  # never run, but the type check reads it
            return self._visit(loop.result, inside)
        turns, before = max(1, over.count), self.cost
        inside = {**scope, loop.item: over.element(), loop.total: start}
        self._value(loop.condition, inside)
        step = self._value(loop.step, inside)
        self.cost = before + turns * (self.cost - before)
        # A macro's step adds to the total, and what one turn adds, each turn may.
        total = replace(step, size=turns * step.size, count=turns * step.count)
        self.cost += 3 * turns * total.count  # a list is copied each time that it grows
        return self._value(loop.result, {**scope, loop.total: total})
