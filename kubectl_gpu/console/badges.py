"""Each team's colour, and the letters that say the same to a reader who cannot tell colours apart."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kubectl_gpu.console.board import NO_BUDGET

_COLOURS = 7


class Badge(NamedTuple):
    letters: str
    colour: str
    """A class of the style sheet."""
    title: str


def _candidates(name: str) -> Iterator[str]:
    words = re.findall(r"[a-z0-9]+", name.lower()) or ["x"]
    first, rest = words[0][0], "".join(words)[1:]
    if len(words) > 1:
        yield first + words[-1][0]
    yield from (first + letter for letter in rest)
    yield from (f"{first}{number}" for number in itertools.count(1))


@functools.lru_cache(maxsize=1)
def badges_of(teams: tuple[str, ...]) -> Mapping[str, Badge]:
    """Colours repeat from the eighth team on. Letters never do."""
    found, taken = {NO_BUDGET: Badge("\u2013", "none", "no budget")}, set[str]()
    for position, name in enumerate(teams):
        letters = next(option for option in _candidates(name) if option not in taken)
        taken.add(letters)
        found[name] = Badge(letters.upper(), f"c{position % _COLOURS}", name)
    return found
