"""Which pods are in memory that is booked for others."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dra_driver.plugin.overruns import CONTEXT_MARGIN_MIB, Overruns, Use, offenders
from dra_driver.plugin.usage_meter import UsageMeter
from gpu_core.api.inventory import Inventory
from tests.support import make

GI = 1024


def accused(*uses, unbooked_gi=0):
    return [use.pod_uid for use in offenders(uses, unbooked_gi * GI, CONTEXT_MARGIN_MIB)]


@given(st.integers(1, 80 * GI), st.integers(1, 48), st.integers(0, CONTEXT_MARGIN_MIB))
def test_clients_that_keep_to_their_mps_limits_are_never_accused(limit, clients, context):
    use = Use("honest", clients * (limit + context), clients, clients * limit, clients)
    assert accused(use, Use("greedy", 16 * GI, 2, 8 * GI)) == ["greedy"]


def test_many_small_processes_buy_no_more_margin_than_four():
    assert accused(Use("workers", 12 * GI, 4, 8 * GI), Use("spread", 16 * GI, 16, 8 * GI)) == [
        "spread"
    ]


@pytest.mark.parametrize(
    ("unbooked_gi", "pods"), [(12, []), (11, ["large"]), (3, ["large", "small"])]
)
def test_the_largest_excess_goes_first_and_the_rest_only_if_need_be(unbooked_gi, pods):
    uses = Use("small", 8 * GI, 2, 4 * GI), Use("large", 16 * GI, 2, 8 * GI)
    assert accused(*uses, unbooked_gi=unbooked_gi) == pods


async def test_neither_a_dip_nor_a_restart_sets_a_pods_clock_back(node):
    async def since(now):
        await meter.measure()
        overruns.judge(node.inventory.gpus, meter.processes, now)
        return [fault.since.timestamp() - began for fault in overruns.pod_faults]

    await node.boot("a100-40gb:1")
    meter = UsageMeter(node.host, node.node_pods, lambda: node.inventory, lambda: None)
    overruns, began = Overruns(node.node_pods, CONTEXT_MARGIN_MIB, lambda: None), 1000
    await node.prepare("greedy", node.claim(make.mps(memory="8Gi"), name="greedy"))
    uid = node.add_pod("greedy", "greedy").metadata.uid
    pids = [node.machine.add_process(0, 8 * GI, uid) for _ in range(2)]
    assert await since(began) == []
    await node.prepare("other", node.claim(make.mps(memory="30Gi"), name="other"))
    node.add_pod("other", "other")
    assert await since(began) == [0]
    for dip_at, back_at, expected in ((10, 50, 0), (60, 200, 200)):
        node.machine.end_process(pids.pop())
        assert await since(began + dip_at) == []
        pids.append(node.machine.add_process(0, 8 * GI, uid))
        assert await since(began + back_at) == [expected]
    published = Inventory(pod_faults=tuple(overruns.pod_faults))
    overruns = Overruns(node.node_pods, CONTEXT_MARGIN_MIB, lambda: None)
    overruns.remember(published)
    assert await since(began + 210) == [200]
