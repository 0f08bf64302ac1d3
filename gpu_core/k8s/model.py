"""Base models, and the step from pydantic's errors to messages that name a field and a remedy."""

import difflib
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    model_validator,
)
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

_MAX_ECHO = 80

OBJECT_NAME = r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?"
LABEL_VALUE = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
"""A pattern for a label's key too, without its prefix."""


class InputError(ValueError):
    """What a user wrote cannot be used. The message is meant for that user."""


class FieldError(ValueError):
    """Raised by a model's validator to blame one of its fields rather than the whole model."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class Record(BaseModel):
    """Data that programs wrote. Unknown fields are skipped, so newer writers do no harm."""

    model_config = ConfigDict(frozen=True, alias_generator=to_camel, populate_by_name=True)

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


R = TypeVar("R", bound=Record)
_in_use: weakref.WeakValueDictionary[tuple[type, str], Any] = weakref.WeakValueDictionary()


def _one_copy(record: R) -> R:
    found: R = _in_use.setdefault((type(record), record.model_dump_json()), record)
    return found


Shared = Annotated[R, AfterValidator(_one_copy)]
"""A part that replicas, or GPUs of one model, have in common. Equal ones are kept only once."""


class Input(Record):
    """Data that people wrote. An unknown field may be a misspelt limit, so it is an error."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, data: Any) -> Any:
        if isinstance(data, dict):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key, value in data.items():
                if key not in known:
                    hint = suggest(str(key), known, "fields")
                    raise FieldError(printable(str(key))[:_MAX_ECHO], f"unknown field; {hint}")
                if value is None:
                    # `memory:` with the value left out must not come to mean "no limit".
                    raise FieldError(key, "has no value; give one or remove the field")
        return data


def printable(text: str) -> str:
    """Escapes control characters, so that users' text cannot drive a terminal or forge a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _MAX_ECHO else f"{text[:_MAX_ECHO]}..."


def some(names: Sequence[str], most: int) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def suggest(given: str, valid: Iterable[str], noun: str = "values") -> str:
    by_lower = {name.lower(): name for name in valid}
    listed = f"valid {noun}: {', '.join(by_lower.values())}"
    given = given[:_MAX_ECHO].lower()
    close = difflib.get_close_matches(given, by_lower, n=1) or [
        name for name in by_lower if len(given) > 3 and given in name
    ]
    return f"did you mean {by_lower[close[0]]}? ({listed})" if close else listed


def parses(read: Callable[..., object], *arguments: object) -> bool:
    """Whether a function that raises ValueError for bad text takes these arguments."""
    try:
        read(*arguments)
    except ValueError:
        return False
    return True


def whole_number(value: object) -> int:
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str) and (found := re.fullmatch(r"(-?[0-9]{1,18})( ?%)?", value)):
        if found[2]:
            raise ValueError(f"{quoted(value)} is not a number; write {found[1]}, without the %")
        return int(found[1])
    raise ValueError(f"{quoted(value)} is not a whole number")


WholeNumber = Annotated[int, BeforeValidator(whole_number)]

M = TypeVar("M", bound=BaseModel)


def parse(model: type[M], data: object, where: str, path: str = "") -> M:
    """Validates `data`, found at `path` inside the object that `where` describes."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = "; ".join(_describe(detail, path) for detail in error.errors()[:5])
        raise InputError(f"{where}: {problems}") from error


def _describe(detail: ErrorDetails, path: str) -> str:
    context = detail.get("ctx", {})
    cause = context.get("error")
    steps = [*detail["loc"], *([cause.field] if isinstance(cause, FieldError) else [])]
    for step in (step for step in steps if step != "[key]"):  # pydantic's mark for a bad key
        path += f"[{step}]" if isinstance(step, int) else f".{printable(step)[:_MAX_ECHO]}"
    given = quoted(detail["input"])
    match detail["type"]:
        case "value_error":
            problem = str(cause)
        case "literal_error" | "enum":
            valid = re.findall(r"'([^']*)'", context["expected"])
            problem = f"{given} is not valid; {suggest(str(detail['input']), valid)}"
        case "missing":
            problem = "is required"
        case "model_type" | "dict_type":
            problem = f"must be a map, not {given}"
        case "tuple_type" | "list_type":
            problem = f"must be a list, not {given}"
        case _:
            problem = f"{detail['msg'].replace('Input should', 'must')}, not {given}"
    return f"{path.lstrip('.')}: {problem}" if path else problem
