"""What the analysis of a selector finds: whether it reads identity, and what it would cost."""

import pytest

from gpu_core.api.reasons import ReasonError
from gpu_core.cel import compile_selector
from tests.controller.placement.world import World

GPU = "device.attributes['gpu.nvidia.com']"
MEMORY = "device.capacity['gpu.nvidia.com'].memory"
HUNDRED = str(list(range(100)))


def nested(levels, step, start="'xxxxxxxx'"):
    rule = f"size(v{levels}) < 0"
    for level in range(levels, 0, -1):
        rule = f"cel.bind(v{level}, {step.replace('V', f'v{level - 1}')}, {rule})"
    return f"cel.bind(v0, {start}, {rule})"


@pytest.mark.parametrize(
    ("rule", "reads_identity", "indexes"),
    [
        (f"{GPU}.productName.contains('T4')", False, [0, 2]),
        (f"cel.bind(g, {GPU}, g.productName.contains('L4'))", False, [1]),
        (f"{MEMORY}.compareTo(quantity('20Gi')) > 0", False, [1]),
        (f"['T4', 'A1'].exists(p, {GPU}.productName.matches(p))", False, [0, 2]),
        (f"{GPU}.productName.matches('^NVIDIA L\\\\d{{1,2}}$')", False, [1]),
        (f"'hardLimits' in {GPU} || {GPU}.?brand.orValue('') == 'x'", False, []),
        (f"{GPU}.index == 2", True, [2]),
        (f"{GPU}['index'] in [0, 1]", True, [0, 1]),
        (f"cel.bind(g, {GPU}, g[?'index'].orValue(9) == 2)", True, [2]),
        (f"{GPU}['in' + 'dex'] == 2", True, [2]),
        (f"{GPU}.exists(name, name == 'index' && {GPU}[name] == 0)", True, [0]),
        (f"[{GPU}].all(g, g.index == 2)", True, [2]),
        ("device.attributes['resource.kubernetes.io'].numaNode == 0", True, [0, 1, 2]),
        (f"!has(device.attributes['other.example.com'].index) && {GPU}.index == 1", True, [1]),
    ],
)
def test_a_selector_is_given_all_that_it_reads(rule, reads_identity, indexes):
    world = World("t4,l4,t4")
    outcome = world.ask(request={"cel": rule, "allocationMode": "All"})
    found = sorted(world.indexes(outcome)) if isinstance(outcome, list) else []
    assert (compile_selector(rule).reads_identity, found) == (reads_identity, indexes)


@pytest.mark.parametrize(
    "rule",
    [
        nested(12, "V + V + V + V"),
        nested(5, "V.replace('x', V)"),
        nested(5, "V.replace('', V)"),
        nested(6, "V.split('').join(V)"),
        nested(12, "[V, V, V, V]"),
        nested(12, "{'a': V, 'b': V, 'c': V, 'd': V}"),
        nested(8, "'%s%s%s%s'.format([V, V, V, V])"),
        nested(4, "V.map(x, V).flatten()", start=str(list(range(8)))),
        "size(lists.range(900000)) < 0",
        "size(lists.range(3000).map(a, a)) < 0",
        f"size(lists.range({GPU}.index * 100000)) < 0",
        f"{HUNDRED}.all(a, {HUNDRED}.all(b, quantity('1').isInteger()))",
        f"{GPU}.productName.matches('\\\\pL{{400}}')",
        f"{GPU}.productName.matches('\\\\' + 'pL{{400}}')",
    ],
)
def test_every_way_to_grow_is_refused_before_it_runs(rule):
    with pytest.raises(ReasonError, match="would cost") as refusal:
        compile_selector(rule)
    assert refusal.value.reason == "TooCostly"


def test_the_longest_plain_selectors_are_within_the_limit():
    uuids = [f"GPU-{number:036}" for number in range(220)]
    compile_selector(f"{GPU}.uuid in {uuids}")
    compile_selector(f"{uuids}.exists(u, {GPU}.uuid == u)")
    compile_selector(f"size({uuids}.filter(u, u == {GPU}.uuid)) > 0")
    compile_selector(" || ".join(f"{MEMORY}.compareTo(quantity('{n}Gi')) == 0" for n in range(40)))


@pytest.mark.parametrize(
    ("rule", "indexes"),
    [
        ("G.uuid == 'U'", [1]),
        ("has(G.uuid) && G.uuid != 'U'", [0, 2]),
        ("G.uuid in ['x', 'U']", [1]),
        ("cel.bind(u, G.uuid, u == 'x' || u.startsWith('P'))", [1]),
        ("G.uuid == 'x' || G.uuid == 'P' + 'S'", [1]),
        ("G.uuid != 'x' && size(G.uuid) == 40", [0, 1, 2]),
        ("(true ? G.uuid : '') == 'P' + 'S'", [1]),
    ],
)
def test_a_uuid_is_hidden_only_from_a_selector_that_could_not_tell(rule, indexes):
    world = World("t4:3")
    uuid = list(world.gpus)[1]
    for mark, text in {"'U'": uuid, "'P'": uuid[:20], "'S'": uuid[20:]}.items():
        rule = rule.replace(mark, repr(text))
    grants = world.ask(request={"cel": rule.replace("G.", f"{GPU}."), "allocationMode": "All"})
    assert sorted(world.indexes(grants)) == indexes
