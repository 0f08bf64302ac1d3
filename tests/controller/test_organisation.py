"""Reading budgets into a tree of teams, and what the webhook says of one."""

import itertools
import random

import pytest

from controller.admission import budgets
from controller.scheduler.quota import faults
from controller.scheduler.quota.costs import Cost
from controller.scheduler.quota.organisation import (
    Organisation,
    limits_on,
    organisation_of,
    teams_of,
)
from gpu_core.api.budget import read_spec
from gpu_core.k8s import node_selection
from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Requirement, Unparsed
from tests.support.organisation import H100, budget, h100s, memory, selecting

GIB = 2**30


def stored(*items):
    return [Unparsed.model_validate(item) for item in items]


def reasons(teams):
    return {team.name: fault.reason for team in teams if (fault := faults.of(team))}


def halted(teams):
    return {team.name for team in teams if team.problem}


def expression(operator, *values, key="team"):
    rule = {"key": key, "operator": operator} | ({"values": list(values)} if values else {})
    return {"matchExpressions": [rule]}


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        ({"namespaceSelector": {}}, "spec.namespaceSelector: is empty; write it as"),
        ({"namespaceSelector": {"matchLabels": {}}}, "spec.namespaceSelector: is empty"),
        ({"namespaceSelector": {"team": "a"}}, "spec.namespaceSelector.team: unknown field"),
        ({"namespaceSelector": "team=a"}, "spec.namespaceSelector: must be a map"),
        ({"namespaceSelector": {"matchLabels": {"team": "a-*"}}}, "'a-*' is not a label's value"),
        ({"namespaceSelector": {"matchLabels": {"team": None}}}, "matchLabels.team: must be a"),
        ({"namespaceSelector": {"matchLabels": {"a b": "c"}}}, "'a b' is not a label's key"),
        ({"namespaceSelector": expression("in", "a")}, "did you mean In?"),
        ({"namespaceSelector": expression("In")}, "matchExpressions[0].values: list from 1"),
        ({"namespaceSelector": expression("Exists", "a")}, "Exists takes none"),
        (
            {"namespaceSelector": {"matchLabels": {f"k{n}": "v" for n in range(17)}}},
            "has more than 16 tests",
        ),
        ({"limit": {"gpus": {"nvidia.com/gpu": 1}}}, "spec.limit.gpus.nvidia.com/gpu: 'nvidia"),
        ({"namespaces": []}, "spec.namespaces: list from 1 to 1000 namespaces, or leave"),
        ({"parent": "Research"}, "spec.parent: 'Research' is not a GpuBudget's name"),
        ({"parent": ""}, "spec.parent: '' is not a GpuBudget's name"),
        ({"guaranteed": {"gpus": {"a": 1, "A": 1}}}, "spec.guaranteed.gpus: names a type twice"),
        (
            {"guaranteed": {"gpus": {H100.upper(): 3}}, "limit": h100s(2)},
            f"spec.limit.gpus.{H100}: is below guaranteed.gpus.{H100}",
        ),
    ],
)
def test_a_bad_field_is_named_with_its_remedy(spec, text):
    with pytest.raises(InputError) as refusal:
        read_spec(spec, "GpuBudget b")
    assert text in str(refusal.value)


def chain(length):
    return [budget("l1"), *(budget(f"l{n + 1}", parent=f"l{n}") for n in range(1, length))]


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        (chain(5), {}),
        (chain(7), {"l6": "TooDeep", "l7": "TooDeep"}),
        ([budget("a", parent="a")], {"a": "Loop"}),
        (
            [budget("a", parent="b"), budget("b", parent="c"), budget("c", parent="b")],
            {"a": "InvalidParent", "b": "Loop", "c": "Loop"},
        ),
        (
            [budget("a", parent="gone"), budget("b", parent="a")],
            {"a": "MissingParent", "b": "InvalidParent"},
        ),
        (
            [budget("a", limit=memory("a lot")), budget("b", parent="a")],
            {"a": "Invalid", "b": "InvalidParent"},
        ),
    ],
)
def test_a_broken_branch_is_halted_and_the_rest_is_not(items, expected):
    teams = teams_of(stored(*items, budget("sound", guaranteed=memory(80))))
    assert (reasons(teams), halted(teams)) == (expected, set(expected))
    assert all(
        team.problem.startswith(f"GpuBudget {team.name}: spec.") for team in teams if team.problem
    )


def test_what_a_halted_team_has_still_counts_for_the_limits_above_it():
    teams = teams_of(stored(*chain(2000), budget("bad", parent="l2", weight="x")))
    paths = {team.name: [above.name for above in team.path] for team in teams}
    assert paths["l2000"] == ["l1", "l2", "l3", "l4", "l5", "l2000"]
    assert paths["bad"] == ["l1", "l2", "bad"]


@pytest.mark.parametrize(
    ("parent", "each", "text"),
    [
        ({"guaranteed": memory(100)}, memory(60), "guaranteed.memory adds up to 120Gi"),
        ({"guaranteed": h100s(3)}, h100s(2), f"whose spec.guaranteed.gpus.{H100} is 3"),
        ({"guaranteed": memory(999)}, h100s(1), f"whose spec.guaranteed.gpus.{H100} is 0"),
        ({"guaranteed": h100s(8)}, memory(1), "whose spec.guaranteed.memory is 0"),
        ({"limit": h100s(3)}, h100s(2), f"whose spec.limit.gpus.{H100} is 3"),
        ({"limit": memory(100)}, memory(60), "whose spec.limit.memory is 100Gi"),
    ],
)
def test_children_may_not_be_guaranteed_more_than_their_parent(parent, each, text):
    children = (budget(name, parent="p", guaranteed=each) for name in "ab")
    teams = teams_of(stored(budget("p", **parent), *children))
    assert reasons(teams) == dict.fromkeys("pab", "OverGuaranteed")
    assert all(text in team.fault.message for team in teams)


def test_a_parent_that_states_no_guarantee_has_its_childrens():
    teams = teams_of(
        stored(
            budget("top", guaranteed=memory(80) | h100s(2)),
            budget("p", parent="top"),
            budget("a", parent="p", guaranteed=memory(80)),
            budget("b", parent="p", guaranteed=h100s(2)),
        )
    )
    (parent,) = (team for team in teams if team.name == "p")
    assert (reasons(teams), parent.guaranteed, parent.guaranteed_gpus) == (
        {},
        80 * GIB,
        {H100: 2e6},
    )


def test_only_the_budget_that_overdraws_a_parent_is_halted():
    def child(name, count):
        return budget(name, parent="p", guaranteed=h100s(count))

    def after(item):
        organisation.put_budget(*stored(item))
        return halted(organisation.teams())

    family = stored(budget("p", guaranteed=h100s(4)), child("a", 2), child("b", 2))
    organisation = organisation_of(family, {}, {})
    assert halted(organisation.teams()) == set()
    assert after(child("a", 3)) == {"a"}
    assert after(child("b", 1)) == set()
    assert after(child("c", 1)) == {"c"}
    assert after(budget("p", guaranteed=h100s(2))) == {"p", "a", "b", "c"}
    assert after(budget("p", guaranteed=h100s(5))) == set()


def owners(teams):
    return {namespace: team.name for team in teams for namespace in team.namespaces}


def test_a_namespace_that_budgets_contend_for_stays_where_it_was():
    def after(**labels):
        organisation.put_namespace("n", labels)
        teams = organisation.teams()
        return owners(teams).get("n"), set(reasons(teams))

    items = stored(selecting("a", "project"), selecting("b"), selecting("c"))
    organisation = organisation_of(items, {}, {})
    assert after(team="b") == ("b", set())
    assert after(team="b", project="a") == ("b", {"a"})
    assert after(team="c", project="a") == ("b", {"a", "c"})
    assert after(team="c") == ("c", set())
    assert after() == (None, set())
    assert after(team="c", project="a") == ("a", {"c"})
    assert owners(teams_of(items, {"n": {"team": "c", "project": "a"}}, {"n": "c"})) == {"n": "c"}


def test_a_selector_that_cannot_be_read_keeps_the_namespaces_that_it_had():
    organisation = organisation_of(stored(selecting("a")), {"n": {"team": "a"}, "m": {}}, {})
    organisation.teams()
    organisation.put_budget(*stored(budget("a", namespaceSelecter={"matchLabels": {"team": "a"}})))
    assert (owners(organisation.teams()), halted(organisation.teams())) == ({"n": "a"}, {"a"})


def random_budget(chance, name):
    spec = {"parent": chance.choice("abcdefgh")} if chance.random() < 0.6 else {}
    spec |= {"namespaces": [f"n{chance.randrange(8)}"]} if chance.random() < 0.3 else {}
    if chance.random() < 0.6:
        operator = chance.choice(["In", "In", "In", "NotIn", "Exists", "DoesNotExist"])
        values = chance.sample("xyz", chance.randint(1, 2)) if "In" in operator else ()
        spec["namespaceSelector"] = expression(operator, *values, key=chance.choice("kl"))
    if chance.random() < 0.6:
        spec["guaranteed"] = chance.choice([memory, h100s])(chance.randrange(4))
    return budget(name, **spec)


def wants(spec, namespace, labels):
    rules = spec.get("namespaceSelector", {}).get("matchExpressions", ())
    selects = any(node_selection.matches(Requirement(**rule), labels) for rule in rules)
    return selects or namespace in spec.get("namespaces", ())


@pytest.mark.parametrize("seed", range(10))
def test_any_changes_leave_a_sound_tree_and_each_namespace_with_a_budget_that_wants_it(seed):
    chance, organisation, specs, labels = random.Random(seed), Organisation(), {}, {}
    for _ in range(150):
        name, namespace = chance.choice("abcdefgh"), f"n{chance.randrange(8)}"
        match chance.choice(["budget", "budget", "label", "label", "no budget", "no namespace"]):
            case "budget":
                (item,) = stored(random_budget(chance, name))
                specs[name] = item.spec
                organisation.put_budget(item)
            case "label":
                keys = chance.sample("kl", chance.randrange(3))
                labels[namespace] = {key: chance.choice("xyz") for key in keys}
                organisation.put_namespace(namespace, labels[namespace])
            case "no budget":
                specs.pop(name, None)
                organisation.remove_budget(name)
            case _:
                labels.pop(namespace, None)
                organisation.put_namespace(namespace, None)
        teams = organisation.teams()
        found = owners(teams)
        assert len(found) == sum(len(team.namespaces) for team in teams)
        for key, own in labels.items():
            wanting = {name for name, spec in specs.items() if wants(spec, key, own)}
            assert {team.name for team in teams if key in team.lost} == wanting - {found.get(key)}
            assert (key in found) == bool(wanting)
            assert len(wanting) != 1 or {found[key]} == wanting
        for team in teams:
            is_sound = [above.name for above in team.path[-2:-1]] == [
                specs[team.name][key] for key in ("parent",) if key in specs[team.name]
            ] and not any(above.problem for above in team.path[:-1])
            assert is_sound or team.problem
            written = read_spec(specs[team.name], "")
            if written.guaranteed and not team.problem:
                assert team.guaranteed == written.guaranteed_bytes
                assert team.guaranteed_gpus.get(H100, 0) == (written.guaranteed.gpus or {}).get(
                    H100, 0
                )


@pytest.mark.parametrize("seed", range(20))
def test_one_namespaces_limits_are_the_same_without_reading_every_budget(seed):
    chance = random.Random(seed)
    items = stored(*(random_budget(chance, name) for name in chance.sample("abcdefgh", 7)))
    for namespace in (f"n{number}" for number in range(8)):
        labels = {namespace: {key: chance.choice("xyz") for key in "kl"}}
        had = {namespace: chance.choice("abcdefgh")} if chance.random() < 0.5 else {}
        teams = [team for team in teams_of(items, labels, had) if namespace in team.namespaces]
        expected = [above.name for team in teams for above in team.path] or [""]
        assert [team.name for team in limits_on(namespace, items, labels, had).path] == expected


def test_budgets_that_are_applied_in_any_order_end_as_the_same_sound_tree():
    def family(top, a, b):
        return stored(
            budget("top", guaranteed=h100s(top)),
            budget("middle", parent="top"),
            selecting("a", parent="middle", guaranteed=h100s(a)),
            selecting("b", parent="middle", guaranteed=h100s(b)),
        )

    for before in ([], family(4, 3, 1), family(9, 1, 8)):
        for order in itertools.permutations(family(6, 2, 4)):
            organisation = organisation_of(before, {"n": {"team": "a"}}, {})
            for item in order:
                organisation.teams()
                organisation.put_budget(item)
            teams = organisation.teams()
            assert (reasons(teams), owners(teams)) == ({}, {"n": "a"})
            found = {team.name: team.guaranteed_gpus[H100] / 1e6 for team in teams}
            assert found == {"top": 6, "middle": 6, "a": 2, "b": 4}


def warnings(new, *others, **labels):
    around = budgets.Around(stored(*others), labels, {})
    return budgets.review(new["metadata"]["name"], *stored(new), around)[1]


def test_the_webhook_refuses_a_loop_and_warns_of_what_another_change_could_mend():
    with pytest.raises(InputError, match=r"GpuBudget a: spec.parent: makes a loop \(a > b > a\)"):
        warnings(budget("a", parent="b"), budget("a"), budget("b", parent="a"))
    (said,) = warnings(budget("a", parent="reserch"), budget("research"))
    assert "there is no GpuBudget reserch" in said
    assert said.endswith("Did you mean research?")
    (said,) = warnings(budget("l6", parent="l5"), *chain(5))
    assert said.startswith("GpuBudget l6: spec.parent: puts it on level 6")
    family = [budget(name, parent="p", guaranteed=h100s(2)) for name in "ab"]
    (said,) = warnings(budget("p", guaranteed=h100s(3)), *family)
    assert "adds up to 4 over the children of GpuBudget p" in said
    assert warnings(budget("p", guaranteed=h100s(4)), *family) == []


def test_the_webhook_names_each_team_that_a_deletion_halts():
    around = budgets.Around(stored(budget("p"), *(budget(n, parent="p") for n in "abc")), {}, {})
    (said,) = budgets.review("p", None, around)[1]
    assert said.startswith("GpuBudget a: spec.parent: there is no GpuBudget p")
    assert said.endswith("until then. This also concerns b, c.")


def test_the_webhook_warns_of_more_time_than_a_department_allows():
    parent = budget("p", maxRuntime="24h")
    (said,) = warnings(budget("a", parent="p", maxRuntime="2d"), parent)
    assert "spec.maxRuntime: its pods will not get 2d, as GpuBudget p allows at most 24h" in said
    assert warnings(budget("a", parent="p", maxRuntime="1d"), parent) == []


def test_the_webhook_warns_of_selectors_that_overlap_now_or_are_bound_to():
    (said,) = warnings(selecting("a", "project"), selecting("b"), n={"team": "b", "project": "a"})
    assert said.startswith("GpuBudget a: spec.namespaceSelector: namespace n is in GpuBudget b too")
    (said,) = warnings(budget("a", namespaceSelector=expression("In", "a", "b")), selecting("b"))
    assert "a namespace with the labels team=b would be in GpuBudget b too" in said
    assert warnings(budget("a", namespaceSelector=expression("NotIn", "b")), selecting("b")) == []
    assert warnings(selecting("a", "project"), selecting("b")) == []
    assert warnings(selecting("a"), selecting("b")) == []


def test_a_pod_that_skips_the_gate_is_held_to_its_departments_limit():
    parent = budget("p", limit=memory(80)) | {"status": {"used": memory(70)}}
    child = selecting("a", parent="p", limit=memory(80)) | {"status": {"used": memory(10)}}
    around = budgets.Around(stored(parent, child), {"n": {"team": "a"}}, {})
    budgets.check_limit("n", Cost(10 * GIB), around, "Pod n/x")
    budgets.check_limit("other", Cost(99 * GIB), around, "Pod other/x")
    with pytest.raises(InputError, match=r"past GpuBudget p: limit.memory: needs 11Gi"):
        budgets.check_limit("n", Cost(11 * GIB), around, "Pod n/x")


@pytest.mark.parametrize("above", [{"parent": "gone"}, {"parent": "a"}, {"maxRuntime": 24}])
def test_a_pod_that_skips_the_gate_is_refused_while_a_mistake_hides_its_limits(above):
    def around(**spec):
        items = stored(budget("p", **spec), selecting("a", parent="p"))
        return budgets.Around(items, {"n": {"team": "a"}}, {})

    budgets.check_halted("n", around(), "Pod n/x")
    budgets.check_halted("other", around(**above), "Pod other/x")
    with pytest.raises(InputError, match=r"Pod n/x: spec.nodeName: .* not known \(GpuBudget"):
        budgets.check_halted("n", around(**above), "Pod n/x")
