"""With no feature gate set. tests/helm runs the same examples on the chart's own pods."""

import pytest

from tests.support import examples, make
from tests.support.cluster import Cluster, need_real_kubelet
from tests.support.rest import ApiError

pytestmark = pytest.mark.nightly


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    need_real_kubelet()
    options = {"gpus": examples.GPUS, "cgpu_policy": 2, "settings": ["cgpu.mixStrategies=true"]}
    with Cluster.up(tmp_path_factory.mktemp("mixed"), stock=True, **options) as cluster:
        yield cluster


@pytest.mark.parametrize("name", examples.NAMES)
def test_example_runs(mixed, name):
    with mixed.test():
        examples.run(mixed, name)


def test_a_capacity_request_is_refused_before_the_server_can_drop_it(mixed):
    devices = make.devices(capacity={"requests": {"memory": "4Gi"}})
    with mixed.test(), pytest.raises(ApiError, match=r"capacity\.requests is not supported"):
        mixed.create(make.template("four", devices))
