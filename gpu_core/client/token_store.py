"""Writes renewed OIDC tokens back to a kubeconfig.

A provider may take each refresh token only once, so kubectl must find the new one there. The
`kubernetes` package would write out the file as it was when we started, without its comments.
"""

import codecs
import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpu_core.k8s.model import InputError

_UTF_16_MARKS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_BYTE_ORDER_MARK = "\ufeff"


def check_writable(file: Path) -> None:
    """To be called before the refresh token is spent."""
    if not os.access(file, os.W_OK):
        raise InputError(
            f"the OIDC token has expired, and a new one cannot be stored in {file}; make it writable"
        )


def store(file: Path, user: str, spent: str, tokens: Mapping[str, str]) -> None:
    """Writes in place, as kubectl does, which keeps the file's mode, owner and links."""
    with file.open("r+b") as stream:
        content = with_tokens(stream.read(), user, spent, tokens)
        stream.seek(0)
        stream.write(content)
        stream.truncate()


def with_tokens(content: bytes, user: str, spent: str, tokens: Mapping[str, str]) -> bytes:
    """The file in its own format. It is unchanged if the user has signed in anew meanwhile."""
    encoding = _UTF_16_MARKS.get(content[:2], "utf-8")
    saved = content.decode(encoding)
    text = saved.removeprefix(_BYTE_ORDER_MARK).replace("\r\n", "\n")
    try:
        config, is_json = json.loads(text), True
    except ValueError:
        config, is_json = _yaml().load(text), False
    provider = _provider_config(config, user)
    if provider.get("refresh-token") != spent:
        return content
    provider.update(tokens)
    text = json.dumps(config, indent=2, ensure_ascii=False) + "\n" if is_json else _as_yaml(config)
    if "\r\n" in saved:
        text = text.replace("\n", "\r\n")
    if saved.startswith(_BYTE_ORDER_MARK):
        text = _BYTE_ORDER_MARK + text
    return text.encode(encoding)


def _provider_config(config: Any, user: str) -> Any:
    for entry in (config or {}).get("users") or ():
        if str(entry.get("name")) == user:
            provider = (entry.get("user") or {}).get("auth-provider") or {}
            return provider.get("config") or {}
    return {}


def _yaml() -> Any:
    from ruamel.yaml import YAML  # It is slow to import, and few commands renew a token.

    editor = YAML()
    editor.preserve_quotes = True
    editor.allow_duplicate_keys = True
    editor.width = 2**20  # Tokens and certificates stay on the line of their key.
    return editor


def _as_yaml(config: Any) -> str:
    text = io.StringIO()
    _yaml().dump(config, text)
    return text.getvalue()
