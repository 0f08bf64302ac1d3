"""A grace period that is cut short ends the pod, though the kubelet goes on waiting."""

import pytest

from tests.support import grace_periods

pytestmark = [pytest.mark.slow, pytest.mark.each_release]


@pytest.mark.parametrize("grace", [1, 0], ids=["shortened", "forced"])
def test_a_pod_that_ignores_sigterm_ends_when_its_grace_period_is_cut(cluster, grace):
    cluster.use_gpus("t4:1")
    grace_periods.check_that_cutting_it_ends_the_pod(cluster, grace)
