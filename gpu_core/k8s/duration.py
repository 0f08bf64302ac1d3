"""Durations as people write them, such as 90s, 1h30m or 2d. All that we read or print goes through here."""

import re

from gpu_core.k8s.model import quoted

DAY_SECONDS = 86400
_UNITS = {"w": 7 * DAY_SECONDS, "d": DAY_SECONDS, "h": 3600, "m": 60, "s": 1}
_PART = re.compile(r"([0-9]{1,10}(?:\.[0-9]{1,9})?)([wdhms])")
_MAX_LENGTH = 64
_WORDS = re.compile(r"(week|day|hour|hr|minute|min|second|sec)s?")
_SLURM = re.compile(r"(?:([0-9]{1,4})-)?([0-9]{1,4}):([0-9]{2}):([0-9]{2})")
_EXAMPLES = "write it as 90s, 10m, 1h30m or 2d"


def _is_one(text: str) -> bool:
    return text == "0" or (0 < len(text) <= _MAX_LENGTH and not _PART.sub("", text))


def _remedy(text: str) -> str:
    if re.fullmatch(r"[0-9]{1,10}(\.[0-9]{1,9})?", text):
        return f"give it a unit, as in {text}s, {text}m, {text}h or {text}d"
    if clock := _SLURM.fullmatch(text):
        parts = zip(clock.groups("0"), "dhms", strict=True)
        if seconds := sum(int(count) * _UNITS[unit] for count, unit in parts):
            return f"did you mean {exact(seconds)}?"
    meant = _WORDS.sub(lambda word: word[0][0], text[:_MAX_LENGTH].lower()).replace(" ", "")
    # An M may be meant as months.
    is_clear = _is_one(meant) and len(text) <= _MAX_LENGTH and not text.endswith("M")
    return f"did you mean {meant}?" if is_clear else _EXAMPLES


def parse(value: object) -> float:
    """The seconds. Raises ValueError, with a remedy."""
    text = str(value).strip()
    if not _is_one(text):
        raise ValueError(f"{quoted(value)} is not a duration; {_remedy(text)}")
    return sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))


def exact(seconds: float) -> str:
    """To the second, and as `parse` reads it. It is for a figure that someone has set."""
    left, text = max(0, round(seconds)), ""
    # People say 24h and 36h, but 2d.
    for unit in "dhms" if left >= 2 * DAY_SECONDS else "hms":
        count, left = divmod(left, _UNITS[unit])
        text += f"{count}{unit}" if count else ""
    return text or "0s"


def rough(seconds: float) -> str:
    """Rounded down to one unit, as kubectl gives an age."""
    whole = max(0, int(seconds))
    unit = next((unit for unit in "dhm" if whole >= 2 * _UNITS[unit]), "s")
    return f"{whole // _UNITS[unit]}{unit}"
