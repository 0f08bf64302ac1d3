"""`kubectl gpu report` on a real Prometheus that is filled with three days of known history."""

import csv
import json
import socket
import subprocess
import sys
import urllib.request
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.support import prometheus
from tests.support.cluster import eventually

pytestmark = pytest.mark.slow

START = datetime(2026, 3, 1, tzinfo=UTC).timestamp()
HOUR, STEP = 3600, 300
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
        "TEAM MODEL HELD USED IDLE UNMEASURED COST IDLE COST LOST SUSPENDED WON BACK",
        "(no budget) =cmd|' /C calc'!A0\\x1b[2J 2.00 ? ? 2.00 1.00 ? 0.00 0.00 0.00",
        "vision H100 80GB 48.00 28.80 19.20 0.00 168.00 67.20 0.00 48.00 24.00",
        "vision T4 1.00 ? ? 1.00 0.50 ? 3.00 0.00 0.00",
        "Total 51.00 28.80 19.20 3.00 169.50 67.20 3.00 48.00 24.00",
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
        ],
        ["'=cmd|' /C calc'!A0\\x1b[2J", "2.000000", "", "", "2.000000", "", "", *["0.000000"] * 3],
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
        ],
        [T4, "1.000000", "", "", "1.000000", "2.000000", "", "3.000000", *["0.000000"] * 2],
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
        ("--prometheus=localhost:9090", "write a URL"),
        ("--prometheus=http://user:secret@127.0.0.1:1", "at http://127.0.0.1:1 cannot be read"),
    ],
)
def test_mistakes_are_explained(report, flag, words):
    done = report(flag)
    assert (done.returncode, done.stdout) == (1, "")
    assert words in done.stderr
    assert "secret" not in done.stderr
