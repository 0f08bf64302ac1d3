"""CEL device selectors, with kube-scheduler's meaning. The CEL runtime enters only here."""

import functools
import re
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, NamedTuple

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_lists, ext_optional, ext_strings
from google.protobuf import any_pb2
from google.protobuf.message import DecodeError

from gpu_core import names
from gpu_core.api.devices import IDENTITY_ATTRIBUTES, STANDARD, Attribute, Device, Version
from gpu_core.api.reasons import Reason, ReasonError
from gpu_core.cel import library, syntax_pb2
from gpu_core.cel.analysis import Analysis
from gpu_core.k8s.model import InputError, quoted

MAX_LENGTH = 10 * 1024
MAX_COST = 500_000
"""For all the selectors of one request together. It is about 5 ms for each device."""

Reading = tuple[tuple[tuple[str, Attribute], ...], tuple[tuple[str, int], ...]]
"""The attributes, and the capacities, that a selector reads of one device."""


class OtherDescription(NamedTuple):
    """Another driver's device, as selectors see it. Each name has its domain."""

    driver: str
    attributes: tuple[tuple[str, Attribute | tuple[Attribute, ...]], ...] = ()
    capacity: tuple[tuple[str, Fraction], ...] = ()
    is_shared: bool = False


def _given(value: Attribute | tuple[Attribute, ...]) -> Any:
    if isinstance(value, tuple):
        return list(map(_given, value))
    return library.semver(value.text) if isinstance(value, Version) else value


@functools.cache
def _environment() -> cel.Env:
    extensions = [ext_bindings.ExtBindings(), ext_strings.ExtStrings()]
    return cel.NewEnv(
        variables={"device": cel.Type.Map(cel.Type.STRING, cel.Type.DYN)},
        extensions=[*extensions, ext_optional.ExtOptional(), ext_lists.ExtLists()],
        functions=library.functions(),
    )


class CelSelector:
    """A compiled selector whose cost is within the limit. Equal expressions are equal selectors."""

    def __init__(self, expression: str) -> None:
        self.expression = expression
        if len(expression) > MAX_LENGTH:
            raise InputError(self._problem(f"is longer than {MAX_LENGTH} characters"))
        # Before the type check, whose time also grows with the size of the values.
        analysis = Analysis(library.NAMES)
        analysis.run(self._parse())
        if analysis.cost > MAX_COST:
            raise ReasonError(Reason.TOO_COSTLY, self._problem(describe_excess(analysis.cost)))
        self._program = self._compile(checked=True)
        self._domains = analysis.domains | (analysis.texts if analysis.reads_all else set())
        keys = [key for name in sorted(analysis.names) for key in (name, f"{STANDARD}/{name}")]
        self._names = analysis.names
        self._keys = None if analysis.reads_all else keys
        # A selector that only compares `uuid` with constants cannot tell any other two apart.
        self._only_compared = analysis.names - analysis.inspected
        self._texts, self._other_text = (
            analysis.texts,
            max(analysis.texts, key=len, default="") + "?",
        )
        self.cost = analysis.cost
        self.reads_identity = analysis.reads_all or bool(analysis.names & IDENTITY_ATTRIBUTES)
        """False only if every GPU of one model is sure to get the same verdict."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CelSelector) and other.expression == self.expression

    def __hash__(self) -> int:
        return hash(self.expression)

    def _problem(self, text: str) -> str:
        return f"the selector {quoted(' '.join(self.expression.split()))} {text}"

    def _compile(self, *, checked: bool) -> Any:
        try:
            return _environment().compile(self.expression, disable_check=not checked)
        except RuntimeError as error:
            problem = f"is not supported: {str(error).splitlines()[0][:200]}"
            if unknown := re.search(r"undeclared reference to '([^']+)'", str(error)):
                problem = f"uses {unknown[1]}, which this driver does not support"
            raise InputError(self._problem(problem)) from error

    def _parse(self) -> syntax_pb2.Node:
        wrapped = any_pb2.Any.FromString(self._compile(checked=False).serialize())
        try:
            return syntax_pb2.Parsed.FromString(wrapped.value).root
        except DecodeError as error:
            raise InputError(self._problem("is nested too deeply; flatten it")) from error

    def _seen(self, key: str, value: Attribute) -> Attribute:
        is_other = isinstance(value, str) and value not in self._texts
        return (
            self._other_text
            if is_other and key.rpartition("/")[2] in self._only_compared
            else value
        )

    def reading(self, device: Device) -> Reading:
        """Equal for devices that are sure to get the same verdict."""
        if self._keys is None:
            return tuple(device.attributes.items()), tuple(device.capacity.items())
        attributes, capacity = device.attributes, device.capacity
        return (
            tuple(
                [(key, self._seen(key, attributes[key])) for key in self._keys if key in attributes]
            ),
            tuple([(key, capacity[key]) for key in self._keys if key in capacity]),
        )

    def evaluate(self, reading: Reading) -> bool | str:
        """The verdict, or what went wrong."""
        return self._run(names.DRIVER, *reading, is_shared=False)

    def evaluate_other(self, device: OtherDescription) -> bool | str:
        lengths = [len(value) for _, value in device.attributes if isinstance(value, tuple)]
        if lengths:
            analysis = Analysis(library.NAMES, max(lengths))
            analysis.run(self._parse())
            if analysis.cost > MAX_COST:
                return self._problem(describe_excess(analysis.cost))
        try:
            return self._run(device.driver, device.attributes, device.capacity, device.is_shared)
        except ValueError as error:
            return self._problem(f"fails: {error}")

    def verdict_on_other(self, device: OtherDescription) -> bool | str:
        """As `verdict`, for another driver's device."""
        if self._keys is not None:
            read = self._names
            device = OtherDescription(
                device.driver,
                tuple([a for a in device.attributes if a[0].rpartition("/")[2] in read]),
                tuple([c for c in device.capacity if c[0].rpartition("/")[2] in read]),
                device.is_shared,
            )
        # 1 and true are equal keys of a cache, and different values to a selector.
        return _evaluate_other_once(self, device, repr(device.attributes))

    def _run(
        self,
        driver: str,
        values: Iterable[tuple[str, Attribute | tuple[Attribute, ...]]],
        amounts: Iterable[tuple[str, Fraction | int]],
        is_shared: bool,
    ) -> bool | str:
        # Kubernetes gives an empty map for any domain; a dict can only do so for those named.
        attributes: dict[str, dict[str, Any]] = {domain: {} for domain in self._domains}
        capacity: dict[str, dict[str, Any]] = {domain: {} for domain in self._domains}
        for key, value in values:
            domain, _, name = key.rpartition("/")
            attributes.setdefault(domain or driver, {})[name] = _given(value)
        for key, amount in amounts:
            domain, _, name = key.rpartition("/")
            capacity.setdefault(domain or driver, {})[name] = library.quantity(amount)
        data = {
            "driver": driver,
            "allowMultipleAllocations": is_shared,
            "attributes": attributes,
            "capacity": capacity,
        }
        try:
            result = self._program.eval(data={"device": data})
        except RuntimeError as error:
            return self._problem(f"is too costly: {str(error)[:200]}; simplify it")
        # Errors are returned as values, and truthy ones at that.
        if (kind := result.type()) == cel.Type.BOOL:
            return bool(result.value())
        failed = kind == cel.Type.ERROR
        problem = f"fails: {str(result.value())[:200]}" if failed else "is not true or false"
        return self._problem(f"{problem}; guard attributes that some devices lack with has()")

    def verdict(self, device: Device) -> bool | str:
        """As `evaluate`, and once for all the devices that look the same to this selector."""
        return _evaluate_once(self, self.reading(device))

    def matches(self, device: Device) -> bool:
        """Raises InputError where kube-scheduler would give up on the pod."""
        if isinstance(verdict := self.verdict(device), str):
            raise InputError(verdict)
        return verdict


_evaluate_once = functools.lru_cache(maxsize=32768)(CelSelector.evaluate)


@functools.lru_cache(maxsize=32768)
def _evaluate_other_once(selector: CelSelector, device: OtherDescription, _: str) -> bool | str:
    return selector.evaluate_other(device)


def describe_excess(cost: int) -> str:
    amount = f"{cost:,}" if cost < 10**12 else "over a trillion"
    return (
        f"would cost {amount} units of time and memory for each device, and the limit is "
        f"{MAX_COST:,}; use fewer loops and shorter values"
    )


@functools.lru_cache(maxsize=1024)
def compile_selector(expression: str) -> CelSelector:
    return CelSelector(expression)
