"""Each test runs against the simulated control daemon, and against NVIDIA's real one with no GPU."""

import pytest

from dra_driver.errors import NodeError
from dra_driver.gpu.driver_root import DriverRoot
from dra_driver.mps_supervisor.daemon import CONTROL, Daemon
from dra_driver.mps_supervisor.folders import Folders
from dra_driver.mps_supervisor.protocol import DaemonSpec, Request
from dra_driver.mps_supervisor.supervisor import Supervisor
from tests.support.nvidia import forbid_device_nodes, real_driver_root


@pytest.fixture(params=["simulated", "real"])
def root(request, node, monkeypatch):
    forbid_device_nodes(monkeypatch)
    path = real_driver_root() if request.param == "real" else node.machine.build("t4").driver_root
    return DriverRoot(path, path)


@pytest.fixture
async def start(root, node):
    daemons = []

    async def start(**limits):
        folders = Folders(node.folder / "gpu-0")
        folders.create(None)
        spec = DaemonSpec(key="gpu-0", devices=("GPU-absent",), **limits)
        daemons.append(Daemon(spec, folders, root.require(CONTROL), root.environment(node.folder)))
        await daemons[-1].start(private_shm=False)
        return daemons[-1]

    yield start
    for daemon in daemons:
        await daemon.stop()


async def test_the_answers_to_commands(start, node):
    daemon = await start()
    conversation = {
        "get_default_active_thread_percentage": ["100.0"],
        "set_default_active_thread_percentage 50": ["50.0"],
        "set_default_active_thread_percentage 0": ["50.0"],
        "set_default_active_thread_percentage 150": ["50.0"],
        "get_default_device_pinned_mem_limit 1": [],
        "set_default_device_pinned_mem_limit 0 1500M": [],
        "get_default_device_pinned_mem_limit 0": ["1G"],
        "get_server_list": [],
        "get_server_status 1": ["Server 1 not found"],
        "nonsense": ['Unknown command "nonsense"'],
    }
    assert {command: await daemon.ask(command) for command in conversation} == conversation
    files = {file.name for file in (node.folder / "gpu-0/pipe").iterdir()}
    assert files == {
        "control",
        "control_lock",
        "control_privileged",
        "log",
        "nvidia-cuda-mps-control.pid",
    }


async def test_limits_are_set_and_read_back(start):
    daemon = await start(thread_percent=30, memory_mib=(512, None, 10300))
    limits = [f"get_default_device_pinned_mem_limit {n}" for n in range(3)]
    assert await daemon.ask("get_default_active_thread_percentage", *limits) == [
        "30.0",
        "512M",
        "10G",
    ]


async def test_a_limit_that_the_daemon_ignores_is_an_error(start):
    with pytest.raises(NodeError, match="did not take 150%"):
        await start(thread_percent=150)


async def test_it_starts_again_in_the_same_folder_after_being_killed(start):
    await (await start()).stop(politely=False)
    daemon = await start(thread_percent=20)
    await daemon.stop()
    assert not daemon.running
    with pytest.raises(NodeError, match="Cannot find MPS control daemon process"):
        await daemon.ask("get_server_list")


async def test_a_server_that_finds_no_gpu_is_reported_in_its_own_words(start):
    with pytest.raises(NodeError, match=r"the MPS server did not start: .*no CUDA-capable device"):
        await (await start()).ensure_server(fresh=True)


async def test_multi_user_mode_is_not_claimed_where_it_is_missing(start, root, node):
    assert not (
        await Supervisor(node.folder, root, None).answer(Request(action="status"))
    ).multi_user
    with pytest.raises(NodeError, match="did not start"):
        await start(multi_user=True)
