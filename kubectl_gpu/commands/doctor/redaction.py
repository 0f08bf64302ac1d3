"""Takes out of a bundle whatever is, or may hold, a secret."""

import re
from typing import Any

from gpu_core import names

REMOVED = "(removed)"
_TOKENS = ("token", "usageToken")
_FREE_FORM = ("env", "envFrom", "managedFields")
_CREDENTIALS = re.compile(
    r"""(?ix)
    (?<=bearer\ )[\w.~+/=-]{8,}
    | (?<=token=)[\w.~%+/-]+
    | (?<=password=)[^\s&"\\]+
    | (?<=://)[^\s/@"]{1,300}(?=@)
    | \beyJ[\w-]+\.[\w-]+\.[\w-]+
    """
)


class Redactor:
    """It remembers the tokens that it has seen in objects, and takes those out of logs too."""

    def __init__(self) -> None:
        self._tokens: set[str] = set()

    def _field(self, parent: dict[str, Any], name: str, value: Any) -> Any:
        if name in _TOKENS and isinstance(value, str) and value:
            self._tokens.add(value)
            return REMOVED
        if name == "annotations" and isinstance(value, dict):
            return {key: text for key, text in value.items() if key.startswith(f"{names.GROUP}/")}
        is_foreign = name == "parameters" and parent.get("driver") != names.DRIVER
        return REMOVED if is_foreign or name in _FREE_FORM else self.tree(value)

    def tree(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {name: self._field(data, name, value) for name, value in data.items()}
        return list(map(self.tree, data)) if isinstance(data, list | tuple) else data

    def text(self, text: str) -> str:
        """Call it once every object has been through `tree`."""
        words = re.sub(r"[\w-]{16,}", lambda w: REMOVED if w[0] in self._tokens else w[0], text)
        return _CREDENTIALS.sub(REMOVED, words)
