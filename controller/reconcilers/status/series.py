"""One metric's series, rendered a batch at a time."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gpu_core.runtime.steps import Steps, batches


class Family:
    """A gauge, or a counter if its name ends in `_total`."""

    def __init__(
        self,
        name: str,
        text: str,
        labels: Sequence[str] = (),
        series: Mapping[tuple[str, ...], float] | None = None,
    ) -> None:
        self._name, self._text, self._labels = name, text, labels
        self.series = defaultdict(float, series or {})

    def add(self, labels: tuple[str, ...], amount: float) -> None:
        self.series[labels] += amount

    def collect(self) -> Iterator[Metric]:
        kind = CounterMetricFamily if self._name.endswith("_total") else GaugeMetricFamily
        family = kind(f"gpu_dra_{self._name}", self._text, labels=self._labels)
        for values, amount in self.series.items():
            family.add_metric(values, amount)
        yield family

    def _rendered(self, series: Mapping[tuple[str, ...], float]) -> bytes:
        part = Family(self._name, self._text, self._labels, series)
        return prometheus_client.generate_latest(part)

    def render(self) -> Steps[bytes]:
        """In batches, as the library takes seconds over a large cluster's series."""
        parts = [header := self._rendered({})]
        for batch in batches(self.series):
            parts.append(self._rendered({key: self.series[key] for key in batch})[len(header) :])
            yield
        return b"".join(parts)
