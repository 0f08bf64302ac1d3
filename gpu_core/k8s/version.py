"""Lenient version numbers, as drivers and kubelets print them."""

import re

from gpu_core.k8s.model import quoted


def parse_version(text: str) -> tuple[int, int, int]:
    found = re.fullmatch(r"v?([0-9]{1,9})(?:\.([0-9]{1,9}))?(?:\.([0-9]{1,9}))?(?:[-+.].*)?", text)
    if found is None:
        raise ValueError(f"{quoted(text)} is not a version; write it as 7.5 or 550.54.15")
    return int(found[1]), int(found[2] or 0), int(found[3] or 0)


def strict_semver(text: str) -> str:
    """Drops the leading zeros (535.104.05) that ResourceSlices refuse."""
    return ".".join(map(str, parse_version(text)))
