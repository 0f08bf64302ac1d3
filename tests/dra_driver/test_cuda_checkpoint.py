"""CUDA's checkpoint calls, each in a child process."""

import os

import anyio
import pytest

from dra_driver.gpu import cuda_checkpoint as calls
from dra_driver.gpu.cuda_checkpoint import ProcessState
from dra_driver.gpu.cuda_checkpoint_call import MODULE, Code
from tests.support.checkpoints import R580, children_of, until

SECONDS = 60


async def boot(node, gpus="l4", driver=R580):
    await node.boot(gpus, mps=False, driver=driver)
    node.machine.set_node(copy_time_scale=0)
    return node.host.cuda_checkpoint


async def test_a_process_leaves_the_gpu_and_comes_back(node):
    cuda, pid = await boot(node), node.machine.add_process(0, 500, None)
    seen = []
    for step in (cuda.lock, cuda.checkpoint, cuda.restore, cuda.unlock):
        await step(pid, SECONDS)
        seen.append(((await cuda.state(pid)).name, [p.pid for p in await node.processes(0)]))
    assert seen == [("LOCKED", [pid]), ("CHECKPOINTED", []), ("LOCKED", [pid]), ("RUNNING", [pid])]


async def test_each_kind_of_refusal_has_its_own_error(node):
    cuda, pid = await boot(node), node.machine.add_process(0, 500, None, managed=True)
    assert (await cuda.has_cuda_state(pid), await cuda.has_cuda_state(os.getpid())) == (True, False)
    with pytest.raises(calls.CudaRefusedError, match="CUDA_ERROR_ILLEGAL_STATE") as refusal:
        await cuda.unlock(pid)
    assert refusal.value.code == Code.ILLEGAL_STATE
    await cuda.lock(pid, SECONDS)
    with pytest.raises(calls.CudaNotSupportedError):
        await cuda.checkpoint(pid, SECONDS)
    node.machine.end_process(pid)
    with pytest.raises(calls.NoCudaProcessError):
        await cuda.unlock(pid)
    node.machine.install_driver("550.54.15")
    with pytest.raises(calls.NoCheckpointCallsError, match="upgrade it to R580"):
        await cuda.state(pid)


async def test_a_lock_that_times_out_leaves_the_process_running(node):
    cuda, pid = await boot(node), node.machine.add_process(0, 500, None)
    node.machine.set_fault("endless-kernel")
    with pytest.raises(calls.CudaTimeoutError):
        await cuda.lock(pid, 1)
    assert await cuda.state(pid) is ProcessState.RUNNING


async def test_a_hung_call_holds_up_no_other_and_its_child_is_killed(node):
    cuda = await boot(node, "l4:2")
    hung, other = (node.machine.add_process(index, 500, None) for index in (0, 1))
    node.machine.set(0, hanging_call="cuCheckpointProcessLock")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cuda.lock, hung, 600)
        await until(lambda: children_of(os.getpid(), MODULE))
        await cuda.lock(other, SECONDS)
        with pytest.raises(calls.CudaTimeoutError, match=r"did not answer within 0\.5 s"):
            await cuda.lock(hung, 0.5)
        tasks.cancel_scope.cancel()
    await until(lambda: not children_of(os.getpid(), MODULE))
