"""`kubectl gpu report` on a real Prometheus that is filled with three days of known history."""

import contextlib
import csv
import http.server
import json
import socket
import subprocess
import sys
import threading
import urllib.request
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest

from gpu_core.k8s.model import InputError
from gpu_core.k8s.objects import Unparsed
from kubectl_gpu.commands.hours import service
from tests.support import prometheus
from tests.support.cluster import eventually

pytestmark = pytest.mark.slow

START = datetime(2026, 3, 1, tzinfo=UTC).timestamp()
HOUR, STEP = 3600, 300
LATER = 240 * HOUR
H100, T4, ODD = "NVIDIA H100 80GB HBM3", "Tesla T4", "=cmd|' /C calc'!A0\x1b[2J"
# Five minutes with no leader, and then six hours.
TERMS = [(0, 30 * HOUR), (30 * HOUR + STEP, 60 * HOUR), (66 * HOUR, 72 * HOUR)]
# The team, namespace and model, the GPUs, and from when until when they are held.
HELD = [
    ("vision", "vision-dev", H100, 1.0, 0, 72 * HOUR),
    ("vision", "vision-prod", T4, 0.25, 10 * HOUR, 14 * HOUR),
    ("", "sandbox", ODD, 2.0, 0, HOUR),
]


def samples(name, labels, times, value_at):
    text = ",".join(f'{key}="{value}"' for key, value in labels.items())
    return [f"gpu_dra_{name}{{{text}}} {value_at(at)} {START + at}" for at in times]


def counter(name, labels, gpus, since, until, scraped_until):
    labels = labels | {"since": f"{START + since:.3f}"}
    times = range(since + STEP, scraped_until + 1, STEP)
    return samples(name, labels, times, lambda at: gpus * (min(at, until) - since))


def of_leader(began, ended, scraper):
    lines = counter("counted_seconds_total", scraper, 1, began, ended, ended)
    for team, namespace, model, gpus, since, until in HELD:
        labels = {"team": team, "namespace": namespace, "model": model, **scraper}
        if since < ended and until > began:
            lines += counter(
                "held_gpu_seconds_total", labels, gpus, max(since, began), until, ended
            )
        if since <= began < until:
            labels["since"] = f"{START + began:.3f}"
            lines += samples("inherited_gpus", labels, [began + STEP], lambda _, n=gpus: n)
    # A notebook is suspended throughout, and others have booked half of its GPU.
    labels = {"team": "vision", "namespace": "vision-lab", "model": H100, **scraper}
    for name, gpus in {"suspended": 1, "won_back": 0.5}.items():
        lines += counter(f"{name}_gpu_seconds_total", labels, gpus, began, ended, ended)
        at_first = labels | {"since": f"{START + began:.3f}"}
        lines += samples(f"inherited_{name}_gpus", at_first, [began + STEP], lambda _, n=gpus: n)
    return lines


def of_a_rebasing_collector(restarts):
    """Another cluster, in which two users hold three GPUs. It counts from 0 at each restart."""
    lines, times, first = [], range(STEP, 72 * HOUR + 1, STEP), {"since": f"{START:.3f}"}
    whose = first | {"team": "lab", "namespace": "lab", "model": H100}
    series = [("counted_seconds_total", first, 1)]
    series += [("held_gpu_seconds_total", whose | {"user": "ann", "terms": "guaranteed"}, 2)]
    series += [("held_gpu_seconds_total", whose | {"user": "bo", "terms": "borrowed"}, 1)]
    series += [("used_gpu_seconds_total", first | {"namespace": "lab", "model": H100}, 1.5)]
    for name, labels, gpus in series:
        lines += samples(
            name,
            labels | {"cluster": "rebased"},
            [at + LATER for at in times],
            lambda at, n=gpus: n * (at - LATER - max(r for r in (0, *restarts) if r < at - LATER)),
        )
    return [line.replace(first["since"], f"{START + LATER:.3f}") for line in lines]


def history():
    """Two jobs scrape the leader, and the plugin is scraped without honor_labels."""
    jobs = [{"job": job, "cluster": "prod"} for job in "ab"]
    lines = [line for term in TERMS for job in jobs for line in of_leader(*term, job)]
    labels = {"node": "n", "namespace": "driver", "exported_namespace": "vision-dev", "model": H100}
    for name, gpus in {"used": 0.6, "idle": 0.4}.items():
        for since, until in ((0, 12 * HOUR), (12 * HOUR, 48 * HOUR)):
            lines += counter(
                f"{name}_gpu_seconds_total", labels | jobs[0], gpus, since, until, until
            )
    # The T4 then lies dead for twelve hours, with that share still on it.
    labels = {"team": "vision", "namespace": "vision-prod", "model": T4, **jobs[0]}
    lines += counter("lost_gpu_seconds_total", labels, 0.25, 14 * HOUR, 26 * HOUR, 30 * HOUR)
    lines += of_a_rebasing_collector([HOUR, 7 * HOUR, 24 * HOUR, 45 * HOUR])
    return "\n".join([*lines, "# EOF", ""])


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    (folder / "history").write_text(history())
    fill = [
        "tsdb",
        "create-blocks-from",
        "openmetrics",
        "--max-block-duration=200h",
        "history",
        "data",
    ]
    subprocess.run([prometheus.program("promtool"), *fill], cwd=folder, check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with subprocess.Popen(
        prometheus.command(folder, address), stderr=subprocess.DEVNULL
    ) as process:
        try:
            eventually(lambda: urllib.request.urlopen(f"http://{address}/-/ready").read())
            yield f"http://{address}"
        finally:
            process.terminate()


@pytest.fixture
def report(address):
    def run(*flags, since="2026-03-01", until="2026-03-03"):
        words = [
            "report",
            f"--prometheus={address}",
            f"--since={since}",
            f"--until={until}",
            *flags,
        ]
        program = Path(sys.executable).with_name("kubectl-gpu")
        return subprocess.run([program, *words], capture_output=True, text=True)

    return run


def held(done):
    return json.loads(done.stdout)["total"]["heldHours"]


def test_the_table_adds_up_across_a_failover_and_leaves_unknown_use_unknown(report):
    done = report("--by=team, Model", "--price=h100=3.50", "--price=0.5")
    assert [" ".join(line.split()) for line in done.stdout.splitlines()] == [
        "GPU-hours from 2026-03-01T00:00:00Z to 2026-03-03T00:00:00Z",
        "TEAM MODEL HELD GUARANTEED BORROWED USED IDLE UNMEASURED COST IDLE COST FAULTY SUSPENDED WON BACK",
        "(no budget) =cmd|' /C calc'!A0\\x1b[2J 2.00 ? ? ? ? 2.00 1.00 ? 0.00 0.00 0.00",
        "vision H100 80GB 48.00 ? ? 28.80 19.20 0.00 168.00 67.20 0.00 48.00 24.00",
        "vision T4 1.00 ? ? ? ? 1.00 0.50 ? 3.00 0.00 0.00",
        "Total 51.00 ? ? 28.80 19.20 3.00 169.50 67.20 3.00 48.00 24.00",
    ]
    assert done.stderr == ""
    assert "SUSPENDED" not in report("-n", "vision-prod").stdout


def test_periods_that_meet_add_up_even_in_the_gap_of_a_failover(report):
    for cut in ("2026-03-01T12:00", "2026-03-02T06:02", "2026-03-02T08:07+02:00"):
        assert held(report("-ojson", until=cut)) + held(
            report("-ojson", since=cut)
        ) == pytest.approx(51)
    assert held(report("-ojson", "-n", "vision-prod", since="2026-03-01T11:00")) == 0.75


def test_time_that_no_counter_covers_is_named_and_not_made_up(report):
    done = report("-ojson", "--match=cluster=prod", since="2026-03-03", until="2026-03-04")
    assert (held(done), json.loads(done.stdout)["coveredSeconds"]) == (18, 18 * HOUR)
    assert "counters for only 18.0 of the period's 24.0 hours" in done.stderr


def test_a_collector_that_restarts_is_added_up_by_user_and_by_terms(report):
    period = {"since": "2026-03-11", "until": "2026-03-13"}
    done = report("-ojson", "--by=user", **period)
    names = ("user", "heldHours", "guaranteedHours", "borrowedHours", "usedHours")
    assert [[item[name] for name in names] for item in json.loads(done.stdout)["items"]] == [
        ["ann", 96, 96, 0, None],
        ["bo", 48, 0, 48, None],
    ]
    assert "counters began again from 0, first by 2026-03-11T01:0" in done.stderr
    assert json.loads(report("-ojson", **period).stdout)["total"]["usedHours"] == 72
    assert held(report("-ojson", since="2026-03-11T05:00", until="2026-03-12T01:00")) == 60


@contextlib.contextmanager
def gateway(address, change):
    """Stands before Prometheus as Thanos does. `change` gets each query and its answer."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            query = dict(parse_qsl(urlsplit(self.path).query))
            requests.append((query, self.headers))
            answer = json.load(urllib.request.urlopen(address + self.path))
            change(query, answer)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


@pytest.mark.parametrize("mark", [{"warnings": ["store 2 did not answer"]}, {"isPartial": True}])
def test_a_partial_answer_is_refused(address, report, mark):
    def lose_a_day(query, answer):
        if "held" in query["query"] and float(query["time"]) == START + 48 * HOUR:
            answer |= mark | {"data": {"result": []}}

    with gateway(address, lose_a_day) as (url, requests):
        done = report(f"--prometheus={url}/?max_source_resolution=1h", "--header=X-Scope-OrgID: a")
    assert (done.returncode, done.stdout, "gave only part of an answer" in done.stderr) == (
        1,
        "",
        True,
    )
    sent = {
        (q["partial_response"], q["max_source_resolution"], h["X-Scope-OrgID"]) for q, h in requests
    }
    assert sent == {("false", "1h", "a")}


def test_a_small_dip_between_two_replicas_is_no_restart(address, report):
    def dip(query, answer):
        for sample in answer["data"]["result"] if "min_over_time" in query["query"] else ():
            sample["value"][1] = str(float(sample["value"][1]) * 0.9)

    with gateway(address, dip) as (url, _):
        done = report(f"--prometheus={url}", "-ojson")
    assert (held(done), done.stderr) == (pytest.approx(51), "")


def test_of_several_replicas_one_is_kept_to_and_shards_are_refused():
    def pod(name, day, shard="0", ready="True"):
        meta = {"name": name, "creationTimestamp": f"2026-01-0{day}T00:00:00Z"}
        return Unparsed(
            metadata=meta | {"labels": {"operator.prometheus.io/shard": shard}},
            spec={"containers": [{"ports": [{"name": "web", "containerPort": 9091}]}]},
            status={"conditions": [{"type": "Ready", "status": ready}]},
        )

    found = Unparsed(spec={"ports": [{"port": 9090, "targetPort": "web"}]})
    pods = [pod("down", 1, ready="False"), pod("young", 3), pod("old", 2)]
    assert (service.one_pod(found, "9090", pods), service.one_pod(found, "9090", pods[:2])) == (
        "old:9091",
        None,
    )
    with pytest.raises(InputError, match="several shards"):
        service.one_pod(found, "9090", [*pods, pod("other", 1, "1")])


def test_csv_has_no_formula_no_total_and_empty_cells_for_the_unknown(report):
    done = report("-o", "csv", "--by=model", "--price=nvidia-tesla-t4=2", "--price=b200=9")
    assert list(csv.reader(done.stdout.splitlines())) == [
        [
            "model",
            "heldHours",
            "usedHours",
            "idleHours",
            "unmeasuredHours",
            "cost",
            "idleCost",
            "lostHours",
            "suspendedHours",
            "wonBackHours",
            "guaranteedHours",
            "borrowedHours",
        ],
        [
            "'=cmd|' /C calc'!A0\\x1b[2J",
            "2.000000",
            "",
            "",
            "2.000000",
            "",
            "",
            *["0.000000"] * 3,
            "",
            "",
        ],
        [
            H100,
            "48.000000",
            "28.800000",
            "19.200000",
            "0.000000",
            "",
            "",
            "0.000000",
            "48.000000",
            "24.000000",
            "",
            "",
        ],
        [T4, "1.000000", "", "", "1.000000", "2.000000", "", "3.000000", *["0.000000"] * 2, "", ""],
    ]
    assert "no GPU of the report is a 'b200'" in done.stderr
    assert f"{H100} has no price" in done.stderr


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--since=7", "--since: '7' is not a time"),
        ("--since=2026-03-05", "has to be earlier than --until"),
        ("--since=0001-01-01", "at most 3660 days"),
        ("--by=teams", "did you mean team?"),
        ("--price=3,50", "with a point and no currency"),
        ("--price=h100=nan", "is not a price"),
        ("--price=h100=1,t4=2", "one --price for each model"),
        ('--match=cluster="} or up{a="', "has no GPU counters for this period"),
        ("--header=X-Org secret", "write it as X-Scope-OrgID=team-a"),
        ("--prometheus-ca=/absent", "cannot be read as a PEM file"),
        ("--prometheus=localhost:9090", "write a URL"),
        ("--prometheus=http://user:secret@127.0.0.1:1", "at http://127.0.0.1:1 cannot be read"),
    ],
)
def test_mistakes_are_explained(report, flag, words):
    done = report(flag)
    assert (done.returncode, done.stdout) == (1, "")
    assert words in done.stderr
    assert "secret" not in done.stderr
