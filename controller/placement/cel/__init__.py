"""CEL device selectors, with kube-scheduler's meaning. The CEL runtime enters only here."""

import functools
import re
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_lists, ext_optional, ext_strings

from controller.placement.cel import library
from dra_driver.api import names
from dra_driver.api.devices import IDENTITY_ATTRIBUTES, Device, Version
from dra_driver.api.model import InputError, quoted

MAX_LENGTH = 10 * 1024
_PLAIN_READ = re.compile(
    r"""\bdevice\.(?:driver\b|(?:attributes|capacity)\[(?:'[^'\\]*'|"[^"\\]*")\]\.(\w+)\b(?!\s*\())"""
)
_DOMAIN = re.compile(r"""['"]([a-z0-9][a-z0-9.-]*)['"]""")


@functools.cache
def _environment() -> cel.Env:
    extensions = [ext_bindings.ExtBindings(), ext_strings.ExtStrings()]
    return cel.NewEnv(
        variables={"device": cel.Type.Map(cel.Type.STRING, cel.Type.DYN)},
        extensions=[*extensions, ext_optional.ExtOptional(), ext_lists.ExtLists()],
        functions=library.functions(),
    )


class CelSelector:
    def __init__(self, expression: str) -> None:
        self.expression = expression
        if len(expression) > MAX_LENGTH:
            raise self._error(f"is longer than {MAX_LENGTH} characters")
        try:
            self._program = _environment().compile(expression)
        except RuntimeError as error:
            if unknown := re.search(r"undeclared reference to '([^']+)'", str(error)):
                raise self._error(
                    f"uses {unknown[1]}, which this driver does not support"
                ) from error
            raise self._error(f"is not supported: {str(error).splitlines()[0][:200]}") from error
        # Kubernetes gives an empty map for any domain; a dict can only do so for those named.
        self._domains = {names.DRIVER, *_DOMAIN.findall(expression)}
        indirect = re.search(r"\bdevice\b", _PLAIN_READ.sub("", expression))
        read = set(_PLAIN_READ.findall(expression))
        self.reads_identity = bool(indirect or read & IDENTITY_ATTRIBUTES)
        """False only if every GPU of one model is sure to get the same verdict."""

    def _error(self, problem: str) -> InputError:
        return InputError(f"the selector {quoted(' '.join(self.expression.split()))} {problem}")

    def _by_domain(self, values: dict[str, Any]) -> dict[str, dict[str, Any]]:
        grouped: dict[str, dict[str, Any]] = {domain: {} for domain in self._domains}
        for qualified, value in values.items():
            domain, _, name = qualified.rpartition("/")
            grouped.setdefault(domain or names.DRIVER, {})[name] = value
        return grouped

    def matches(self, device: Device) -> bool:
        """Raises InputError where kube-scheduler would give up on the pod."""
        attributes = {
            name: library.semver(value.text) if isinstance(value, Version) else value
            for name, value in device.attributes.items()
        }
        data = {
            "driver": names.DRIVER,
            "allowMultipleAllocations": False,
            "attributes": self._by_domain(attributes),
            "capacity": self._by_domain(
                {k: library.quantity(v) for k, v in device.capacity.items()}
            ),
        }
        try:
            result = self._program.eval(data={"device": data})
        except RuntimeError as error:
            raise self._error(f"is too costly: {str(error)[:200]}; simplify it") from error
        # Errors are returned as values, and truthy ones at that.
        if result.type() != cel.Type.BOOL:
            failed = result.type() == cel.Type.ERROR
            problem = f"fails: {str(result.value())[:200]}" if failed else "is not true or false"
            raise self._error(f"{problem}; guard attributes that some devices lack with has()")
        return bool(result.value())


@functools.lru_cache(maxsize=1024)
def compile_selector(expression: str) -> CelSelector:
    return CelSelector(expression)
