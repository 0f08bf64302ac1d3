import contextlib
import re
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_core.api import devices, resource_names
from gpu_core.api.config import read_spec
from gpu_core.api.parameters import check_profile
from gpu_core.cel import compile_selector
from gpu_core.k8s.model import InputError
from gpu_core.k8s.quantity import memory_bytes, parse_quantity, stored_quantity
from tests.support import hardware
from tests.support.make import cgpu, mig, mps, seats


def read(spec):
    return read_spec("GpuClaimParameters", spec, "GpuClaimParameters team/half")


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("10Gi", 10 * 2**30),
        ("10G", 10**10),
        ("1.5Ki", 1536),
        ("1e3", 1000),
        ("1E", 10**18),
        ("100m", Fraction(1, 10)),
    ],
)
def test_quantities(text, amount):
    assert parse_quantity(text) == amount


@pytest.mark.parametrize(
    "text", ["", "NaN", "inf", "1_0", "1K", "1e999999", "Gi", "1Gi\n", "\u0661Gi", "0x10"]
)
def test_what_is_not_a_quantity(text):
    with pytest.raises(ValueError, match="is not a quantity"):
        parse_quantity(text)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (
            {"sharing": {"strategy": "mps"}},
            "spec.sharing.strategy: 'mps' is not valid; did you mean MPS?",
        ),
        (
            mps(memory="10GB"),
            "defaultPinnedDeviceMemoryLimit: '10GB' is not a quantity; did you mean 10Gi?",
        ),
        (
            mps("50%"),
            "defaultActiveThreadPercentage: '50%' is not a number; write 50, without the %",
        ),
        (mps(memory=10), "10 is less than 1Mi; did you mean 10Mi or 10Gi?"),
        (mps(memory="512m"), "'512m' is less than 1Mi; did you mean 512Mi"),
        (mps(0), "defaultActiveThreadPercentage: must be greater than or equal to 1"),
        (mps(True), "True is not a whole number"),
        (mps(defaultPinnedDeviceMemoryLimit=None), "defaultPinnedDeviceMemoryLimit: has no value"),
        (mps(defaultPerDevicePinnedMemoryLimit=["1Gi"]), "must be a map"),
        (mps(defaultPerDevicePinnedMemoryLimit={"first": "1Gi"}), "'first' is neither a position"),
        (
            {"sharing": {"mpsConfig": {}}},
            "mpsConfig: is set, but the strategy is TimeSlicing; set strategy: MPS",
        ),
        ({"shareing": {}}, "spec.shareing: unknown field; did you mean sharing?"),
        ({"gpu_type": "x"}, "did you mean gpuType?"),
        (mig("1G.10GB"), "did you mean 1g.10gb?"),
        (mig("1g.5gb") | seats(2, "Long"), "timeSlice: cannot be set on a MIG instance"),
        (mig("1g.5gb") | cgpu("1Gi"), "cGPU cannot share a MIG instance"),
        (cgpu("1500Mi"), "cGPU splits memory in whole Gi; write 1Gi or 2Gi"),
        ({"selector": {}}, "spec.selector: is empty"),
        ({"selector": {"index": 0, "brand": "x"}}, "holds several keys"),
        ({"\x1b[2J": 1}, r"spec.\x1b[2J: unknown field"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(spec, message):
    with pytest.raises(InputError, match=rf"^GpuClaimParameters team/half: .*{re.escape(message)}"):
        read(spec)


def test_quoted_numbers_and_integer_keys_mean_the_same_as_clean_ones():
    assert read(mps("50", defaultPerDevicePinnedMemoryLimit={0: "5Gi"})) == read(
        mps(50, defaultPerDevicePinnedMemoryLimit={"0": "5Gi"})
    )


NEARLY = st.text("0123456789.+-eEKMGTPimgb %_\n", max_size=12)
SCALARS = st.one_of(NEARLY, st.text(), st.integers(), st.floats(), st.booleans(), st.none())
ANYTHING = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NEARLY, inner, max_size=2),
    max_leaves=4,
)


@given(st.integers(1, 2**20), st.sampled_from([("Mi", 2**20), ("Gi", 2**30), ("G", 10**9)]))
def test_every_plain_amount_of_memory_is_read_exactly(number, unit):
    assert memory_bytes(f"{number}{unit[0]}") == number * unit[1]


@given(st.integers(1, 7), st.integers(1, 999), st.sampled_from(["", "+me", "-me", "+me.all"]))
def test_every_well_formed_profile_is_accepted(slices, gigabytes, suffix):
    assert check_profile(f"{slices}g.{gigabytes}gb{suffix}") == f"{slices}g.{gigabytes}gb{suffix}"


@given(st.integers(1, 100), st.integers(1, 200_000))
def test_every_plain_limit_is_applied_as_given(percent, mib):
    found = read(mps(percent, f"{mib}Mi"))
    assert (found.compute_percent, found.memory_mib) == (percent, mib)


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("1500m", 1.5),
        ("1e3", 1000),
        ("1e102", 2**63 - 1),
        ("1e-102", Fraction(1, 10**9)),
        ("0e999", 0),
    ],
)
def test_a_stored_quantity_is_read_as_kubernetes_caps_it(text, amount):
    assert stored_quantity(text) == amount


def test_a_selector_tree_of_any_size_is_refused_quickly_past_the_limit():
    assert read({"selector": {"orExpression": [{"index": n} for n in range(2000)]}}).selector
    with pytest.raises(InputError, match="more than 4096 values"):
        read({"selector": {"orExpression": [{"index": n} for n in range(3000)]}})


@settings(max_examples=500)
@given(SCALARS)
def test_no_amount_of_memory_is_read_as_zero(value):
    with contextlib.suppress(ValueError):
        assert memory_bytes(value) >= 2**20


@settings(max_examples=500)
@given(NEARLY | st.from_regex(r"\dg\.\d+gb.{0,4}"))
def test_an_accepted_profile_is_harmless_text(text):
    with contextlib.suppress(ValueError):
        assert re.fullmatch(r"[a-z0-9.+-]+", check_profile(text))


@settings(max_examples=500)
@given(ANYTHING, st.booleans())
def test_a_limit_is_either_applied_or_refused(value, threads):
    field = "defaultActiveThreadPercentage" if threads else "defaultPinnedDeviceMemoryLimit"
    with contextlib.suppress(InputError):
        found = read(mps(**{field: value}))
        assert (found.compute_percent if threads else found.memory_mib) >= 1


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ({"nvidia.com/gpu": 2}, {"count": 2, "strategy": "Exclusive"}),
        ({"nvidia.com/gpu-10gb": 1}, {"strategy": "MPS", "memory_mib": 10240}),
        ({"nvidia.com/mig-1g.10gb.me": "2"}, {"count": 2, "mig_profile": "1g.10gb+me"}),
        (
            {"aliyun.com/gpu-mem": 8, "aliyun.com/gpu-count": 2},
            {"count": 2, "strategy": "CGPU", "memory_mib": 4096},
        ),
        (
            {"nvidia.com/gpu": 1, "nvidia.com/gpumem": "3k", "nvidia.com/gpucores": 0},
            {"memory_mib": 3000, "compute_percent": None},
        ),
        ({"nvidia.com/gpumem-percentage": 50}, {"count": 1, "memory_percent": 50}),
    ],
)
def test_other_systems_resources(resources, expected):
    found = resource_names.settings_for(resource_names.read_amounts(resources, "pod"), "pod")
    assert {name: getattr(found, name) for name in expected} == expected


@pytest.mark.parametrize(
    "resources",
    [
        {"nvidia.com/gpu": 1, "aliyun.com/gpu-mem": 1},
        {"nvidia.com/gpu": "0.5"},
        {"nvidia.com/gpu": 33},
        {"nvidia.com/gpucores": 101},
        {"aliyun.com/gpu-mem": 5, "aliyun.com/gpu-count": 2},
    ],
)
def test_resources_with_no_meaning_are_refused(resources):
    with pytest.raises(InputError, match=r"^pod: "):
        resource_names.settings_for(resource_names.read_amounts(resources, "pod"), "pod")


def test_a_costly_selector_is_refused():
    found, digits = hardware.inventory("t4"), list(range(30))
    expression = "".join(f"{digits}.all(v{n}, " for n in range(8)) + "true" + ")" * 8
    with pytest.raises(InputError, match="would cost"):
        compile_selector(expression).matches(
            devices.device_for(found, found.gpus[0], None, "scheduler")
        )
