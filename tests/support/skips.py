"""Where `CI` is set, as `.ci/run` sets it, a skip that is not listed here counts as a failure.

Otherwise a machine that cannot run a kubelet would pass with no test of a node at all.
"""

import os
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[3] / "shared"

NO_CLUSTER_AUTOSCALER = (
    "no registry has cluster-autoscaler; name its program in TEST_CLUSTER_AUTOSCALER"
)
NO_PUBLIC_DATA = "the public data is not in ../shared/data"


def expected(shared=SHARED):
    """The reasons for which a test may skip."""
    reasons = [NO_CLUSTER_AUTOSCALER]
    # The data is not in the repository. Where its folder is there, a missing file is a mistake.
    if not (shared / "data").exists():
        reasons.append(NO_PUBLIC_DATA)
    return reasons


def _judged(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        _file, _line, message = report.longrepr
        reason = message.removeprefix("Skipped: ")
        if not reason.startswith(tuple(expected())):
            report.outcome = "failed"
            report.longrepr = f"CI does not expect this skip (see {__name__}): {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _judged((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    """A whole file can skip while it is imported."""
    return _judged((yield))
