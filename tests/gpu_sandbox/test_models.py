"""The simulated models against `nvidia-smi -q -x` of real ones."""

from xml.etree import ElementTree

import pytest

from dra_driver.gpu.calls import device
from tests.dra_driver.conftest import node
from tests.support.cluster import shared_data

__all__ = ["node"]


@pytest.mark.parametrize("model", ["a100-40gb", "b200", "h100", "l40s", "t4"])
async def test_a_model_reports_what_the_real_one_does(node, model):
    capture = shared_data(f"nvidia-smi/qx-{model.partition('-')[0]}.xml")
    real = ElementTree.parse(capture).find("gpu")
    await node.boot(model, mps=False)
    facts = await node.host.nvml.read(device.describe, 0)
    assert {
        "product_name": facts.product_name,
        "product_brand": facts.brand.upper(),
        "product_architecture": facts.architecture,
        "fb_memory_usage/total": f"{facts.memory_mib} MiB",
        "fb_memory_usage/reserved": f"{facts.reserved_mib} MiB",
        "mig_mode/current_mig": "Disabled" if facts.mig else "N/A",
    } == {
        path: real.findtext(path)
        for path in (
            *("product_name", "product_brand", "product_architecture"),
            *("fb_memory_usage/total", "fb_memory_usage/reserved", "mig_mode/current_mig"),
        )
    }
