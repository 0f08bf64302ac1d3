"""What one GPU-hour of each model costs."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from gpu_core.k8s.model import InputError, quoted


def _words(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z0-9]+", name.lower())) - {"nvidia", "tesla"}


@dataclass(frozen=True)
class Prices:
    """The prices that --price gives."""

    by_name: Mapping[str, float]
    """A name stands for the models that have all its words, and the empty one for every model."""

    def _names_for(self, model: str) -> list[str]:
        return [name for name in self.by_name if _words(name) <= _words(model)]

    def of(self, model: str) -> float | None:
        """A model's price, from the name with the most words that stands for it."""
        names = self._names_for(model)
        most = max((len(_words(name)) for name in names), default=0)
        best = [name for name in names if len(_words(name)) == most]
        if len({self.by_name[name] for name in best}) > 1:
            raise InputError(
                f"--price: both {quoted(best[0])} and {quoted(best[1])} stand for {model}; "
                "give that model a price under its whole name"
            )
        return self.by_name[best[0]] if best else None

    def warnings(self, models: Collection[str]) -> list[str]:
        if not self.by_name:
            return []
        used = {name for model in models for name in self._names_for(model)}
        unused = (name for name in self.by_name if name and name not in used)
        unpriced = (model for model in sorted(models) if self.of(model) is None)
        return [
            *(f"--price: no GPU of the report is a {quoted(name)}" for name in unused),
            *(f"{model} has no price, so its cost is unknown" for model in unpriced),
        ]


def read(given: Iterable[str]) -> Prices:
    by_name = {}
    for entry in given:
        name, _, amount = (part.strip() for part in entry.rpartition("="))
        is_amount = re.fullmatch(r"[0-9]{1,12}(\.[0-9]{0,12})?|\.[0-9]{1,12}", amount)
        if not is_amount or "=" in name or (name and not _words(name)):
            raise InputError(
                f"--price: {quoted(entry)} is not a price; write h100=3.50, with a point and no "
                "currency, and one --price for each model"
            )
        by_name[name] = float(amount)
    return Prices(by_name)
