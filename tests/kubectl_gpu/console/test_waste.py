"""Which pods count as waste, and what a GPU's bar is made of."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from controller.admission.translation import one_line
from gpu_core.api.inventory import GpuNode
from gpu_core.api.usage import GpuUsage, History, PodUsage
from kubectl_gpu.commands import top
from kubectl_gpu.console import bars, rendering
from kubectl_gpu.views import totals, waste
from kubectl_gpu.views.gpus import GpuView
from kubectl_gpu.views.holders import Holder
from tests.controller.placement.world import World
from tests.support import hardware, make

NODE = GpuNode(status=hardware.inventory("h100:2", "node-0"))


def holder(spec, pods=("pod",), index=0):
    (grant,) = World(NODE.status).ask((spec or {}) | make.on_index(index))
    return Holder("team/claim", pods, "node-0", grant.device, grant.share)


def judged(holders, peak_mib, percent, seconds=600, idle_seconds=0):
    history = History(
        seconds=seconds,
        idle_seconds=idle_seconds,
        peak_memory_mib=peak_mib,
        usual_compute_percent=percent,
    )
    views, measured = [], {}
    for gpu, held in zip(NODE.status.gpus, holders, strict=False):
        views.append(GpuView(NODE, gpu, [held]))
        for pod in held.pods:
            namespace = held.share.namespace
            usage = PodUsage(
                namespace=namespace, name=pod, compute_percent=percent, history=history
            )
            measured[gpu.uuid, namespace, pod] = usage
    return waste.on_node(views, measured)


@pytest.mark.parametrize(
    ("spec", "peak_mib", "percent", "ask"),
    [
        (None, 6000, 18, "8Gi"),
        (None, 6000, 60, None),
        (None, 40000, 5, None),
        (None, 6000, None, None),
        (make.mps(50, "40Gi"), 4096, 8, "5Gi"),
        (make.mps(50, "40Gi"), 4096, None, None),
        (make.mps(10, "40Gi"), 4096, 90, "10%,5Gi"),
        (make.capped(make.mps(10, "40Gi")), 4096, 8, "10%,5Gi"),
        (make.mps(memory="40Gi"), 4096, 90, "5Gi"),
        (make.seats(2), 1024, 0, "2Gi"),
        (make.mig("3g.40gb"), 7000, None, None),
        (make.mig("1g.20gb"), 7000, None, None),
        (make.mig("1g.10gb"), 100, None, None),
        (None, None, 5, None),
    ],
)
def test_the_size_holds_the_peak_takes_no_thread_away_and_is_at_most_half(
    spec, peak_mib, percent, ask
):
    found = judged([holder(spec)], peak_mib, percent)
    assert [finding.ask for finding in found.oversized] == ([ask] if ask else [])
    assert ask is None or one_line.is_literal(ask)
    assert (found.idle, len(found.unknown)) == ([], percent is None)


def test_a_smaller_instance_is_named_where_it_has_as_many_multiprocessors():
    found = hardware.inventory("a100-80gb+mig", "node-0")
    (grant,) = World(found).ask(make.mig("1g.20gb"))
    history = History(seconds=600, idle_seconds=0, peak_memory_mib=3000)
    assert waste.size_for(found.gpus[0], grant.share, history).text == "1g.10gb"


def test_a_pause_is_no_waste_and_a_pod_that_was_not_measured_is_not_idle():
    assert judged([holder(None)], 100, 0, seconds=5, idle_seconds=5) == waste.Waste()
    found = waste.on_node([GpuView(NODE, NODE.status.gpus[0], [holder(None)])], {})
    assert (found.idle, len(found.unknown)) == ([], 1)


def test_pods_with_several_gpus_or_one_claim_can_be_idle_and_get_no_size():
    for holders in ([holder(None), holder(None, index=1)], [holder(None, ("a", "b"))]):
        assert judged(holders, 1000, 1).oversized == []
        idle = judged(holders, 1000, 0, idle_seconds=60).idle
        assert (len(idle), sum(finding.spare for finding in idle)) == (2, len(holders))


@pytest.mark.parametrize(
    ("scope", "busy_neighbour", "spare"),
    [(None, False, 1), (None, True, 0.05), ("Cluster", False, 0.05)],
)
def test_an_idle_pod_wastes_the_room_that_it_closes_and_is_told_what_to_do(
    scope, busy_neighbour, spare
):
    gpu, spec = NODE.status.gpus[0], make.mps(memory="4Gi", scope=scope)
    holders = [holder(spec), *([holder(spec, ("busy",))] if busy_neighbour else [])]
    history, namespace = (
        History(seconds=600, idle_seconds=600, peak_memory_mib=800),
        holders[0].share.namespace,
    )
    usage = PodUsage(namespace=namespace, name="pod", compute_percent=0, history=history)
    (found,) = waste.on_node(
        [GpuView(NODE, gpu, holders)], {(gpu.uuid, namespace, "pod"): usage}
    ).idle
    assert found.spare == pytest.approx(spare)
    assert found.advice == (
        "If its work is done, delete it or scale its owner down. "
        "If the last 10m had its heaviest load, `1Gi` would do."
    )


def test_shares_that_book_different_things_never_overflow_their_bar():
    holders = [holder(make.mps(80, "1Gi")), holder(make.mps(10, "64Gi"))]
    segments = bars.segments_of(GpuView(NODE, NODE.status.gpus[0], holders), {})
    assert [segment.width for segment in segments] == pytest.approx([0.45, 0.45])
    assert {segment.use.memory_part for segment in segments} == {None}


def test_no_two_teams_have_the_same_letters():
    teams = ["search", "sea", "se", "s", "team-a", "team-b", *(f"t{n}" for n in range(200))]
    letters = [badge.letters for badge in rendering.badges_of(tuple(teams)).values()]
    assert (len(set(letters)), letters[5:7]) == (len(teams) + 1, ["TA", "TB"])


def test_a_published_idle_time_counts_though_the_node_has_not_been_asked():
    since = datetime.now(UTC) - timedelta(hours=2)
    held = replace(holder(None), idle_since={"pod": since})
    found = waste.on_node([GpuView(NODE, NODE.status.gpus[0], [held])], {})
    assert ([finding.seconds // 3600 for finding in found.idle], found.unknown) == ([2], [])


@pytest.mark.parametrize(
    ("measured", "published", "expected"),
    [((60, 600), None, 60), ((600, 0), None, None), ((5, 5), 900, 900), ((5, None), 900, None)],
)
def test_top_calls_a_pod_idle_only_if_all_its_gpus_answer_so(measured, published, expected):
    now, views, by_uuid = datetime.now(UTC), [], {}
    since = {"pod": now - timedelta(seconds=published)} if published else {}
    for gpu, seconds in zip(NODE.status.gpus, measured, strict=True):
        held = replace(holder(None, index=gpu.index), idle_since=since)
        views.append(GpuView(NODE, gpu, [held]))
        if seconds is not None:
            history = History(seconds=600, idle_seconds=seconds)
            usage = PodUsage(namespace=held.share.namespace, name="pod", history=history)
            by_uuid[gpu.uuid] = GpuUsage(uuid=gpu.uuid, pods=(usage,))
    found = [(now - moment).seconds for moment in top.idle_pods(views, by_uuid, now).values()]
    assert found == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("suspended", "booked", "won_back"),
    [
        ([None], [], 0),
        ([None], [make.mps(25)], 0.25),
        ([None, None], [None], 1),
        ([make.seats(4)], [None], 0.25),
    ],
)
def test_no_more_is_won_back_than_was_given_up_and_is_booked_again(suspended, booked, won_back):
    holders = [replace(held, share=held.share.suspended()) for held in map(holder, suspended)]
    view = GpuView(NODE, NODE.status.gpus[0], [*holders, *map(holder, booked)])
    _, overall = totals.add_up([view])
    assert (overall.suspended_pods, overall.won_back_gpus) == (len(suspended), won_back)
    assert overall.booked_gpus <= 1
    assert len(bars.segments_of(view, {})) == len(booked)
