import pytest

from tests.controller.placement.world import World
from tests.support import hardware, make


def world(mib, model="a100-40gb"):
    return World(hardware.inventory([hardware.gpu(model, unowned_mib=mib)]))


def test_shares_fit_only_into_what_is_left():
    node = world(30080)
    assert "beside a process that no claim owns" in node.ask(make.mps(memory="30Gi")).message
    assert node.share(make.mps(memory="8Gi")).memory_mib == 8192
    assert node.ask(make.mps(memory="8Gi")).reason == "NoRoom"


@pytest.mark.parametrize("spec", [None, make.seats(4)])
def test_claims_that_name_no_amount_put_up_with_a_display_server_and_no_more(spec):
    assert world(1024).share(spec).memory_mib is None
    assert "a process that no claim owns" in world(1152).ask(spec).message


def test_any_process_keeps_a_gpu_out_of_mig_mode():
    assert "a process that no claim owns" in world(128, "h100").ask(make.mig("1g.10gb")).message
