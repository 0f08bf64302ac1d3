import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from gpu_core.k8s.model import InputError
from kubectl_gpu.commands.simulate import budgets, trace
from tests.support import make, transcripts
from tests.support.cluster import shared_data

NODES = (
    "sn,cpu_milli,memory_mib,gpu,model\n" + "n,32000,99999,2,T4\n" * 6 + "v,32000,99999,2,V100\n"
)
PODS = "cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n"
PODS += "1000,1,1,600,\n1000,1,1,400,\n1000,1,0,0,\n1000,1,2,1000,V100|P100\n"


def simulate(nodes, pods, *words):
    command = [
        Path(sys.executable).with_name("kubectl-gpu"),
        "simulate",
        "--nodes",
        nodes,
        "--pods",
        pods,
        "-o",
        "json",
        *words,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    return json.loads(done.stdout) if done.returncode == 0 else done.stderr


@pytest.fixture
def files(tmp_path):
    (tmp_path / "nodes.csv").write_text(NODES)
    (tmp_path / "pods.csv").write_bytes(PODS.replace("\n", "\r\n").encode("utf-8-sig"))
    return tmp_path / "nodes.csv", tmp_path / "pods.csv"


def test_as_listed_says_how_many_gpus_a_workload_needs(files):
    outcome = simulate(*files, "--as-listed")
    assert (outcome["pods_placed"], outcome["gpus_used"], outcome["allocated_percent"]) == (
        4,
        3,
        21.43,
    )


def test_a_seed_gives_one_result_and_the_curves_are_drawn(files, tmp_path):
    assert (
        simulate(*files, "--seed=1", f"--plot={tmp_path}/curves.svg")
        == simulate(*files, "--seed=1")
        != simulate(*files, "--seed=2")
    )
    assert len(ElementTree.parse(tmp_path / "curves.svg").findall("{*}polyline")) == 3


def test_namespaces_keep_shares_apart(files):
    assert simulate(*files, "--as-listed", "--namespaces=1000")["gpus_used"] == 4
    assert "from 1 to 10000" in simulate(*files, "--namespaces=0")


def test_kube_scheduler_spreads_the_pods_with_no_gpu_and_so_strands_gpus(files):
    files[0].write_text("cpu_milli,memory_mib,gpu\n" + "8000,9999,1\n" * 2)
    files[1].write_text(PODS.partition("\n")[0] + "\n" + "4000,1,0,0,\n" * 2 + "8000,1,1,1000,\n")
    placed = [
        simulate(*files, "--as-listed", "--policy=best-fit", f"--cpu-pods={who}")["pods_placed"]
        for who in ("policy", "scheduler")
    ]
    assert placed == [3, 2]


def test_steered_cpu_only_pods_go_where_the_gpu_is_taken(files):
    files[0].write_text("cpu_milli,memory_mib,gpu\n" + "8000,1000,1\n" * 2)
    rows = ["1000,1,1,1000,", "4000,1,0,0,", "8000,1,1,1000,"]
    files[1].write_text("\n".join([PODS.partition("\n")[0], *rows]))
    placed = [
        simulate(*files, "--as-listed", f"--cpu-pods={who}")["pods_placed"]
        for who in ("scheduler", "steered")
    ]
    assert placed == [2, 3]


def test_a_bad_cell_is_named(files):
    files[1].write_text(PODS.replace("600", "60%"))
    assert "pods.csv:2: gpu_milli: '60%' is not a whole number" in simulate(*files)


@pytest.mark.slow
def test_on_the_public_trace_best_fit_is_near_its_published_figure_and_pack_beats_the_record():
    trace = (
        shared_data("trace/openb_node_list_gpu_node.csv"),
        shared_data("trace/openb_pod_list_default.csv"),
    )
    assert simulate(*trace, "--policy=best-fit")["allocated_percent"] == pytest.approx(
        93.08, abs=0.5
    )
    assert simulate(*trace)["allocated_percent"] > 95.39


@pytest.mark.parametrize(
    "text",
    [
        PODS.replace(",", ";"),
        PODS.replace(",", "\t"),
        PODS.replace("cpu_milli", "CPU_Milli"),
        PODS + "  \n,,,,\n",
        PODS.replace("600", "6.00E+02"),
    ],
)
def test_lists_as_spreadsheets_save_them_give_the_same_result(files, text):
    expected = simulate(*files)
    assert expected["gpus"] == 14
    files[1].write_text(text)
    assert simulate(*files) == expected


TIMED = "cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,deletion_time,namespace,priority\n"


def timed(tmp_path, rows, *words):
    """On one node with two GPUs. Times are in hours."""
    (tmp_path / "nodes.csv").write_text("cpu_milli,memory_mib,gpu\n32000,99999,2\n")
    lines = (
        f"1,1,{max(1, int(gpus))},{int(min(1, gpus) * 1000)},{int(start * 3600)},{int(end * 3600)},{rest}\n"
        for gpus, start, end, rest in rows
    )
    (tmp_path / "pods.csv").write_text(TIMED + "".join(lines))
    return simulate(tmp_path / "nodes.csv", tmp_path / "pods.csv", "--timed", *words)


def test_a_timed_replay_gives_waits_by_size_with_and_without_holds(tmp_path):
    rows = [(1, 0, 0.49, ""), (2, 0.25, 1.25, ""), (1, 0.47, 3.47, ""), (3, 0, 1, "")]
    for words, waits in {(): (0.51, 0.24), ("--hold-after=never",): (0, 3.22)}.items():
        by_size = timed(tmp_path, rows, *words)["waits_by_size"]
        assert (by_size["1"]["mean_hours"], by_size["2"]["mean_hours"]) == waits
        assert (by_size["3"]["unfinished"], by_size["2"]["unfinished"]) == (1, 0)


def test_a_timed_replay_counts_evictions_and_the_work_that_they_lose(tmp_path):
    rows = [(2, 0, 4, "a,0"), (2, 1, 2, "b,0")]
    (tmp_path / "budgets.yaml").write_text(json.dumps(make.budget("b", ["b"], "64Gi")))
    budgets = f"--budgets={tmp_path}/budgets.yaml"
    resumed, restarted = timed(tmp_path, rows, budgets), timed(tmp_path, rows, budgets, "--restart")
    assert (resumed["evictions"]["reclaim"], resumed["gpu_hours_lost"]) == (1, 2)
    assert (resumed["hours"], restarted["hours"], resumed["utilization_percent"]) == (5, 6, 99.8)
    assert (
        timed(tmp_path, rows, budgets, "--no-preemption")["waits_by_namespace"]["b"]["mean_hours"]
        == 3
    )
    assert timed(tmp_path, [(2, 0, 4, "a,0"), (2, 1, 2, "a,1")])["evictions"]["preempt"] == 1


def test_a_timed_replay_names_what_is_wrong_with_its_input(tmp_path, files):
    assert "has no column creation_time" in simulate(*files, "--timed")
    assert "--movable needs --timed" in simulate(*files, "--movable")
    assert "pods.csv:2: deletion_time is before" in timed(tmp_path, [(1, 2, 1, "")])
    assert "pods.csv:2: namespace: 'Speech' is not" in timed(tmp_path, [(1, 0, 1, "Speech,0")])


def replayed(tmp_path, rows, *objects, words=()):
    """On four T4s. Each row has GPUs, the hours of its start and end, and the other columns."""
    (tmp_path / "nodes.csv").write_text("cpu_milli,memory_mib,gpu,model\n32000,99999,4,T4\n")
    header = TIMED.replace("priority", "max_runtime,user,gang_size")
    lines = (f"1,1,{gpus},1000,{a * 3600},{b * 3600},{rest}\n" for gpus, a, b, rest in rows)
    (tmp_path / "pods.csv").write_text(header + "".join(lines))
    (tmp_path / "budgets.yaml").write_text("\n---\n".join(map(json.dumps, objects)))
    budgets = [f"--budgets={tmp_path}/budgets.yaml"] if objects else []
    return simulate(tmp_path / "nodes.csv", tmp_path / "pods.csv", "--timed", *budgets, *words)


def budget(name, **spec):
    return make.budget(name, [name]) | {"spec": spec}


def test_a_timed_replay_ends_pods_at_their_limits_and_refuses_those_that_ask_too_much(tmp_path):
    rows = [(1, 0, 9, "a,2h"), (1, 0, 9, "a,"), (1, 0, 1, "a,5h"), (1, 0, 3, "a,10800")]
    outcome = replayed(tmp_path, rows, budget("a", namespaces=["a"], maxRuntime="4h"))
    assert (outcome["ended_at_time_limit"], outcome["refused"]) == (2, 1)
    assert outcome["gpu_hours_served"] == 2 + 4 + 3


def test_a_timed_replay_counts_the_start_times_that_it_gave_and_those_that_held(tmp_path):
    def told(rows, *objects):
        return list(replayed(tmp_path, rows, *objects)["start_times"].values())

    # The first ends an hour before its limit, to which the planner adds two minutes for ending.
    rows = [(4, 0, 2, "a,3h"), (4, 1, 2, "a,1h")]
    assert told(rows) == [1, 1, 62]
    assert told([(4, 0, 2, "a"), rows[1]]) == [0, 0, None]
    # A guarantee is a higher claim, and takes the room that the second was to have.
    owner = budget("b", namespaces=["b"], guaranteed={"gpus": {"nvidia-tesla-t4": 4}})
    given, held, _ = told([(4, 0, 4, "a,4h"), rows[1], (4, 2, 12, "b")], owner)
    assert held < given


def test_a_gang_in_a_timed_replay_starts_whole_and_is_evicted_whole(tmp_path):
    rows = [(1, 0, 2, "a,,,2"), (1, 1, 4, "a,,,3"), (2, 3, 4, "b")]
    outcome = replayed(tmp_path, rows, budget("b", namespaces=["b"], guaranteed={"memory": "64Gi"}))
    assert outcome["waits_by_size"]["3"]["mean_hours"] == pytest.approx(2, abs=0.02)
    assert (outcome["evictions"]["reclaim"], outcome["gpu_hours_lost"]) == (1, 3)
    assert outcome["gpu_hours_served"] == 4 + 9 + 2


def namespace(name, **labels):
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def test_a_timed_replay_takes_a_tree_of_budgets_and_gives_figures_by_team_and_user(tmp_path):
    by_label = {"namespaceSelector": {"matchLabels": {"team": "a"}}, "parent": "lab"}
    objects = (
        budget("lab", limit={"gpus": {"nvidia-tesla-t4": 3}}, userLabel="user"),
        budget("a", **by_label, guaranteed={"gpus": {"nvidia-tesla-t4": 2}}),
        namespace("a1", team="a"),
    )
    rows = [*[(1, 0, 2, "a1,,ana")] * 6, (1, 1, 3, "a1,,bo"), (1, 0, 6, "other")]
    outcome = replayed(tmp_path, rows, *objects)
    shares = {
        name: (w["gpu_hours"], w["share_percent"]) for name, w in outcome["waits_by_team"].items()
    }
    assert shares == {"lab": (14, 70), "lab/a": (14, 70), "(none)": (6, 30)}
    # Bo came last, and goes before Ana's second three.
    longest = {name: w["longest_hours"] for name, w in outcome["waits_by_user"].items()}
    assert longest == {"ana": 4, "bo": 1, "(none)": 0}


def test_a_timed_replay_lets_past_borrowing_fade_as_the_half_life_says(tmp_path):
    rows = [(4, 0, 10, "a"), (4, 10, 12, "b"), (4, 11, 12, "a"), (4, 11, 12, "b")]
    teams = [budget(name, namespaces=[name]) for name in "ab"]
    for half_life, waits in {"24h": 2, "1h": 1}.items():
        words = f"--half-life={half_life}", "--hold-after=never"
        outcome = replayed(tmp_path, rows, *teams, words=words)
        assert outcome["waits_by_team"]["a"]["longest_hours"] == waits


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        ({"limit": {"gpus": {"t4": 1}}}, "the type t4; the types here are nvidia-tesla-t4"),
        ({"parent": "lab"}, "there is no GpuBudget lab"),
        ({"namespaceSelector": {"matchLabels": {"a": "b"}}}, "gives no namespace's labels"),
    ],
)
def test_budgets_that_would_not_bind_the_trace_are_refused(tmp_path, spec, text):
    (tmp_path / "nodes.csv").write_text(NODES.replace("V100", "T4"))
    (tmp_path / "budgets.yaml").write_text(json.dumps(budget("a", **spec)))
    with pytest.raises(InputError, match=text):
        budgets.read(
            tmp_path / "budgets.yaml", trace.read_nodes(tmp_path / "nodes.csv"), ["a"], print
        )


def test_a_list_of_nodes_may_give_the_size_that_budgets_charge(tmp_path):
    (tmp_path / "budgets.yaml").write_text(json.dumps(make.budget("a", ["a"], None, "80Gi")))
    (tmp_path / "nodes.csv").write_text("cpu_milli,memory_mib,gpu,gpu_memory_mib\n9,9,4,81559\n")
    (tmp_path / "pods.csv").write_text(TIMED + "1,1,1,250,0,3600,a\n" * 8)
    words = "--timed", f"--budgets={tmp_path}/budgets.yaml"
    assert simulate(tmp_path / "nodes.csv", tmp_path / "pods.csv", *words)["hours"] == 2


def test_the_manuals_policy_gives_the_figures_that_it_shows():
    (figures,) = transcripts.replay("simulate.md", "Try a policy")
    assert "research/vision" in figures
