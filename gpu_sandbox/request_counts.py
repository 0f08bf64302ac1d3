"""What an API server has been asked, by its own metrics."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

from prometheus_client.parser import text_string_to_metric_families

_REQUESTS = "apiserver_request_total"
_WEBHOOK_CALLS = "apiserver_admission_webhook_request_total"
_READS = ("GET", "LIST")
_WRITES = ("POST", "PUT", "PATCH", "APPLY", "DELETE")
# Leases are renewed in an idle cluster too. A path such as /metrics has no resource.
_BACKGROUND = ("", "leases")


@dataclass(frozen=True)
class RequestCounts:
    """Reads and writes by verb and resource, such as `PATCH pods/status`, and calls by webhook."""

    writes: Counter[str]
    reads: Counter[str]
    webhook_calls: Counter[str]

    @classmethod
    def of(cls, metrics: str) -> Self:
        counts = cls(Counter(), Counter(), Counter())
        wanted = (
            line for line in metrics.splitlines() if line.startswith((_REQUESTS, _WEBHOOK_CALLS))
        )
        for family in text_string_to_metric_families("\n".join(wanted)):
            for name, labels, value, *_ in family.samples:
                if name == _WEBHOOK_CALLS:
                    counts.webhook_calls[labels["name"].partition(".")[0]] += int(value)
                elif labels["resource"] not in _BACKGROUND:
                    counts._add(labels, int(value))
        return counts

    def _add(self, labels: dict[str, str], count: int) -> None:
        request = f"{labels['verb']} {labels['resource']}/{labels['subresource']}".rstrip("/")
        if labels["verb"] in _WRITES:
            self.writes[request] += count
        elif labels["verb"] in _READS:
            self.reads[request] += count

    def since(self, before: Self) -> Self:
        return type(self)(
            self.writes - before.writes,
            self.reads - before.reads,
            self.webhook_calls - before.webhook_calls,
        )
