"""The kernel's files, as each version of cgroups has them."""

import pytest

from dra_driver.plugin.suspending.accounting import Accounting
from dra_driver.plugin.suspending.ram import RamRule

GIB = 2**30
UID = "11111111-2222-3333-4444-555555555555"
POD, PID = f"kubepods/pod{UID}", 4_000_000
V1 = {
    "cgroup": f"5:cpu,cpuacct:/{POD}/main\n4:memory:/{POD}/main\n0::/",
    f"cpuacct/{POD}/main/cpuacct.usage": 2_500_000_000,
    f"memory/{POD}/main/memory.limit_in_bytes": 2**63 - 4096,
    f"memory/{POD}/main/memory.usage_in_bytes": 7 * GIB,
    f"memory/{POD}/memory.limit_in_bytes": 8 * GIB,
    f"memory/{POD}/memory.usage_in_bytes": 7 * GIB,
    f"memory/{POD}/memory.stat": f"inactive_file 0\ntotal_cache {6 * GIB}\n"
    f"total_inactive_file {3 * GIB}\ntotal_active_file {GIB}",
}
V2 = {
    "cgroup": f"0::/{POD}/main",
    f"{POD}/main/cpu.stat": "usage_usec 2500000\nuser_usec 1",
    f"{POD}/main/memory.max": "max",
    f"{POD}/main/memory.current": 7 * GIB,
    f"{POD}/memory.max": 8 * GIB,
    f"{POD}/memory.current": 7 * GIB,
    f"{POD}/memory.stat": f"file {6 * GIB}\ninactive_file {3 * GIB}\nactive_file {GIB}",
}


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
async def test_a_copy_has_the_room_of_the_page_cache_under_the_pods_limit(node, files):
    await node.boot("t4", mps=False)
    accounting = Accounting(node.host, node.node_pods)
    rule, process = RamRule(accounting, node.node_pods), node.machine.proc_root / str(PID)
    process.mkdir()
    (process / "stat").write_text(f"{PID} (a) b) S{' 0' * 18} 77 0")
    (process / "cgroup").write_text(files["cgroup"])
    assert "cannot read its memory cgroup" in rule.problem(UID, {PID: 1})
    for name, text in files.items():
        file = node.machine.sys_root / "fs/cgroup" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(f"{text}\n".encode())

    assert accounting.started(PID) == "77"
    assert accounting.cpu_seconds(accounting.cgroup_of(PID, "cpuacct")) == 2.5
    assert rule.problem(UID, {PID: 4700}) is None
    assert "memory limit of 8Gi" in rule.problem(UID, {PID: 5000})
    assert "how much GPU memory" in rule.problem(UID, {PID: None})
