"""What the driver's own logs may never say."""

import json
from datetime import datetime

_OUR_FAULTS = (
    "reconcile failed",
    "handler failed",
    "watch failed",
    "placement failed",
    "cycle failed",
    "consolidation failed",
    "could not be worked out",
)


def complaints(log, api_starts=()):
    """`api_starts` has the times from each start of the API server until it was ready.

    It answers before it has read the RBAC rules, so a denial then says nothing about ours.
    """

    def excused(line):
        return any(
            began <= datetime.fromisoformat(json.loads(line)["timestamp"]) <= ready
            for began, ready in api_starts
        )

    return [
        line
        for line in log.splitlines()
        if (
            not excused(line)
            if "is forbidden: User" in line
            else '"level": "error"' in line and any(event in line for event in _OUR_FAULTS)
        )
    ]
