"""The value of the annotation in which a pod asks for a GPU."""

import difflib
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from controller.admission.translation.context import Ask, Context
from gpu_core import names
from gpu_core.api import precedence
from gpu_core.api.config import read_spec
from gpu_core.api.parameters import MAX_DEVICES, check_profile
from gpu_core.api.policy import SHARE_STRATEGIES
from gpu_core.api.settings import Settings
from gpu_core.k8s.model import OBJECT_NAME, InputError, parses, quoted
from gpu_core.k8s.quantity import memory_bytes

PARAMETERS, CLASS = "GpuClaimParameters", "DeviceClass"
_FORMS = (
    'write 8Gi, 25%, "25%,8Gi", a MIG profile such as 1g.10gb, a number of whole GPUs, or a name '
    "from `kubectl gpu sizes`"
)
_NAME = re.compile(OBJECT_NAME)
_NUMBER = r"([0-9]{1,12}(?:\.[0-9]{1,6})?|\.[0-9]{1,6})"
_MAX_LENGTH = 253


class UnknownNameError(InputError):
    """The annotation names nothing that is known or nearly so. Its object may be still to come."""


def _is_count(text: str) -> bool:
    return bool(re.fullmatch(r"[1-9][0-9]?", text)) and int(text) <= MAX_DEVICES


def _share_in(text: str) -> tuple[int | None, str | None] | None:
    """The percentage and the memory, if the text is a share."""
    parts = [part.strip() for part in text.split(",")]
    percents = [int(p[:-1]) for p in parts if re.fullmatch(r"([1-9][0-9]?|100)%", p)]
    amounts = [p for p in parts if re.search(r"[MGT]i?$", p) and parses(memory_bytes, p)]
    if len(percents) > 1 or len(amounts) > 1 or len(percents) + len(amounts) != len(parts):
        return None
    return next(iter(percents), None), next(iter(amounts), None)


def is_literal(text: str) -> bool:
    return _is_count(text) or parses(check_profile, text) or _share_in(text) is not None


def _respelt(part: str) -> str:
    """One part of a value, as it was probably meant."""
    if found := re.fullmatch(r"(?:.*mig[- ]?)?([1-9])g[-._ ]?([0-9]{1,4}) ?g?i?b?", part):
        return f"{found[1]}g.{found[2]}gb"
    if found := re.fullmatch(rf"{_NUMBER} ?(?:%|percent|pct)", part):
        return f"{round(Fraction(found[1]))}%"
    if found := re.fullmatch(r"([0-9]{1,3})0m", part):
        return f"{found[1]}%"  # as for a CPU
    if found := re.fullmatch(rf"{_NUMBER} ?([mgt])(?:i?b?|ig|igs)", part):
        return f"{found[1]}{found[2].upper()}i"
    if found := re.fullmatch(r"1/([1-9][0-9]?)", part):
        return f"{100 // int(found[1])}%"
    if not (found := re.fullmatch(rf"{_NUMBER} ?(?:x|gpus?)?", part)):
        return part
    number = Fraction(found[1])
    if number < 1:
        return f"{round(100 * number)}%"
    if number <= MAX_DEVICES:
        return str(number)
    return f"{number}%" if number <= 100 else f"{number}Mi"


def _nearest_literal(text: str) -> str | None:
    bare = text.strip("\"'\u201c\u201d ").lower()
    parts = re.split(r"\s*[,;+\uff0c]\s*|(?<=[%ib])(?:\s+|\s*/\s*)(?=[0-9])|(?<=%)(?=[0-9])", bare)
    meant = ",".join(_respelt(part) for part in parts if part)
    return meant if is_literal(meant) else None


def _sizes(context: Context) -> list[str]:
    classes = (name for name, c in context.classes.items() if c.names_driver(names.DRIVER))
    return [*context.parameters, *classes]


def _nearest_name(text: str, known: list[str]) -> str | None:
    """The name that was meant, if only a finger slipped: `small-2` may be a name in its own right."""
    text = text.lower().replace("_", "-")
    digits = re.sub(r"\D", "", text)
    alike = [n for n in known if abs(len(n) - len(text)) <= 1 and re.sub(r"\D", "", n) == digits]
    return next(iter(difflib.get_close_matches(text, alike, n=1, cutoff=0.8)), None)


def name_in(text: str) -> str | None:
    """The name that the value gives, if it is none of the other forms."""
    text = text.strip()
    return text if not is_literal(text) and _NAME.fullmatch(text) else None


def named_settings(kind: str, name: str, context: Context) -> Settings:
    if kind == PARAMETERS:
        return read_spec(kind, context.parameters[name], f"{kind} {name}")
    return precedence.winners(precedence.of_class(context.classes[name]), "gpu").on_gpu


def _of_name(name: str, context: Context, where: str) -> Ask:
    kind = PARAMETERS if name in context.parameters else CLASS
    if kind == CLASS and not context.classes[name].names_driver(names.DRIVER):
        raise InputError(f"{where}: the DeviceClass {name} is another driver's; {_FORMS}")
    count = named_settings(kind, name, context).count or 1
    return {names.GPU: name, "kind": kind, "count": str(count)}


def ask_of(value: object, context: Context, where: str) -> Ask:
    """Reads the annotation. Raises InputError, with the right spelling of a value that is nearly right."""
    if not isinstance(value, str):
        raise InputError(f'{where}: {quoted(value)} is not text; put it in quotes, as "2"')
    text = value.strip()[: _MAX_LENGTH + 1]
    if _share_in(text):
        return {names.GPU: text, "strategy": context.policy.default_strategy}
    if is_literal(text):
        return {names.GPU: text}
    if text in context.parameters or text in context.classes:
        return _of_name(text, context, where)
    if meant := _nearest_literal(text) or _nearest_name(text, _sizes(context)):
        raise InputError(f'{where}: {quoted(value)} is not valid; did you mean "{meant}"?')
    if text in ("", "0"):
        raise InputError(f"{where}: {quoted(value)} asks for nothing; remove it, or {_FORMS}")
    if name_in(text) and not text[0].isdigit():
        raise UnknownNameError(
            f"{where}: there is no {PARAMETERS} {text} in the namespace, and no size or {CLASS} of "
            f"that name; create it before the pod, or {_FORMS}"
        )
    raise InputError(f"{where}: {quoted(value)} is not valid; {_FORMS}")


def _sharing(percent: int | None, memory: str | None, strategy: str) -> dict[str, Any]:
    block: dict[str, object]
    if strategy == "MPS":
        key = "mpsConfig"
        block = {"defaultActiveThreadPercentage": percent, "defaultPinnedDeviceMemoryLimit": memory}
    elif strategy == "CGPU":
        key, block = "cgpuConfig", {"computePercentage": percent, "memory": memory}
    elif memory is None:
        raise ValueError(
            "shares are time-sliced here, which cannot hold a pod to a percentage of the memory; "
            f'add an amount, as "{percent}%,8Gi", or name a size'
        )
    else:
        key = "timeSlicingConfig"
        block = {"maxClients": 100 // percent if percent else None, "memory": memory}
    return {"strategy": strategy, key: {name: v for name, v in block.items() if v is not None}}


def request_for(ask: Mapping[str, object]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The claim's exact request, and the parameters of its config. Raises ValueError."""
    text, kind, strategy = str(ask[names.GPU]), ask.get("kind"), ask.get("strategy")
    exactly = {"deviceClassName": names.GPU_CLASS, "count": 1}
    parameters = {"apiVersion": names.API_VERSION, "kind": PARAMETERS}
    if kind in (PARAMETERS, CLASS) and name_in(text) and _is_count(str(ask.get("count"))):
        exactly["count"] = int(str(ask["count"]))
        if kind == CLASS:
            return exactly | {"deviceClassName": text}, None
        return exactly, parameters | {"name": text}
    if _is_count(text):
        return exactly | {"count": int(text)}, None
    if (share := _share_in(text)) and strategy in SHARE_STRATEGIES:
        return exactly, {**parameters, "spec": {"sharing": _sharing(*share, str(strategy))}}
    return exactly, {**parameters, "spec": {"mig": {"profile": check_profile(text)}}}
