"""Writes that a killed process or a full disk cannot leave half done."""

from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    # The suffix keeps a container runtime from reading a CDI file too early.
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.write_text(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_or_none(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return None
