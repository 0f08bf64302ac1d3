import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_core import names
from gpu_core.api import budget, time_limits
from gpu_core.k8s import duration
from gpu_core.k8s.model import InputError
from kubectl_gpu import flags
from kubectl_gpu.commands.hours import periods


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("1h30m", 5400), ("1.5d", 129600), ("1w2d", 777600)]
)
def test_every_reader_takes_the_same_durations(text, seconds):
    parser, _ = flags.commands()
    spec = budget.read_spec({"namespaces": ["a"], "minRuntime": text, "maxRuntime": text}, "")
    simulate = ["simulate", "--nodes=a", "--pods=b", f"--hold-after={text}"]
    assert {
        spec.min_runtime,
        spec.max_runtime,
        time_limits.asked({names.MAX_RUNTIME: text}),
        flags.parse(parser, ["drain", "n", f"--timeout={text}"]).timeout,
        flags.parse(parser, ["selftest", "n", f"--timeout={text}"]).timeout,
        flags.parse(parser, simulate).hold_after,
        periods.read(text, "now", 2e9).seconds,
    } == {seconds}


def test_a_flag_takes_bare_seconds_and_no_other_number(capsys):
    parser, _ = flags.commands()
    assert flags.parse(parser, ["drain", "n", "--timeout=2.5"]).timeout == 2.5
    for text in ("nan", "-5", "5 minutes"):
        with pytest.raises(SystemExit):
            flags.parse(parser, ["drain", "n", f"--timeout={text}"])
        assert f"--timeout: '{text}' is not a duration" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("4", "give it a unit, as in 4s, 4m, 4h or 4d"),
        ("4H", "did you mean 4h?"),
        ("4 hours", "did you mean 4h?"),
        ("1h 30min", "did you mean 1h30m?"),
        ("1M", "write it as 90s"),
        ("500ms", "write it as 90s"),
        ("04:00:00", "did you mean 4h?"),
        ("2-12:30:00", "did you mean 2d12h30m?"),
        ("04:00", "write it as 90s"),
        ("-1h", "write it as 90s"),
        ("", "write it as 90s"),
        ("0", "leaves no time to run"),
        ("0.1s", "leaves no time to run"),
        ("9999999d", "is more than 3650d"),
    ],
)
def test_a_bad_limit_is_named_with_its_remedy(text, said):
    with pytest.raises(InputError) as on_pod:
        time_limits.asked({names.MAX_RUNTIME: text})
    with pytest.raises(InputError) as in_budget:
        budget.read_spec({"namespaces": ["a"], "maxRuntime": text}, "GpuBudget a")
    for error, field in ((on_pod, names.MAX_RUNTIME), (in_budget, "spec.maxRuntime")):
        assert f"{field}: '{text}'" in str(error.value)
        assert said in str(error.value)


@given(st.integers(0, time_limits.MAX_SECONDS))
def test_what_is_printed_is_read_back(seconds):
    assert duration.parse(duration.exact(seconds)) == seconds
    assert seconds / 2 <= duration.parse(duration.rough(seconds)) <= seconds
