"""The checks and clean-up that run around each test."""

import json
from datetime import UTC, datetime

import pytest

from tests.support import logs, make


def line(second, error, event="watch failed", level="warning"):
    timestamp = f"2026-01-01T00:00:{second}.5Z"
    return json.dumps({"error": error, "event": event, "level": level, "timestamp": timestamp})


def test_a_denial_is_excused_only_while_the_api_server_starts():
    before, during, after = (line(second, 'pods is forbidden: User "x"') for second in (19, 25, 30))
    crash = line(26, "KeyError", "reconcile failed", "error")
    log = "\n".join([before, line(21, "connection refused"), during, crash, after])
    start = [datetime(2026, 1, 1, 0, 0, second, tzinfo=UTC) for second in (20, 30)]
    assert logs.complaints(log, [start]) == [before, crash, after]
    assert logs.complaints(log) == [before, during, crash, after]


@pytest.mark.slow
def test_clean_up_ends_a_terminating_pod_that_has_no_kubelet(api):
    api.create(make.pod("orphan", nodeName="absent"))
    api.delete("pods", "orphan", grace=1)
    assert api.get("pods", "orphan")["metadata"]["deletionGracePeriodSeconds"] == 1
    api.clear()
    assert api.list("pods") == []
