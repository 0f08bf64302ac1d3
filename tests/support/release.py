"""The release of Kubernetes under test. Run as a program, this installs it."""

import functools
import os
import sys

import pytest

from gpu_sandbox import programs, releases
from gpu_sandbox.errors import SandboxError

CHOICE = os.environ.get("TEST_KUBERNETES", programs.PACKAGED_VERSION)
# The minor releases that have each gate and leave it off.
_OFF_IN = {
    "DRAConsumableCapacity": (34, 35),
    "DRADeviceBindingConditions": (34, 35),
    "DRADeviceTaints": (34, 35),
    "DRADeviceTaintRules": (35, 36),
    "DRAExtendedResource": (34, 35),
    "DRAPartitionableDevices": (34, 35),
}


@functools.cache
def minor():
    return releases.find(CHOICE).minor


def later_gates():
    """The DRA gates that later releases have on by default."""
    return [f"{gate}=true" for gate, minors in _OFF_IN.items() if minor() in minors]


def need(first):
    if minor() < first:
        pytest.skip(f"Kubernetes has this from 1.{first}")


def taint_rule_api():
    version = {34: "v1alpha3", 35: "v1alpha3", 36: "v1beta2"}.get(minor(), "v1")
    return f"resource.k8s.io/{version}"


if __name__ == "__main__":
    try:
        print(f"Testing on Kubernetes {releases.find(CHOICE).version}")
    except SandboxError as error:
        sys.exit(str(error))
