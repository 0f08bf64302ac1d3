import pytest

from tests.support import make
from tests.support.cluster import eventually
from tests.support.rest import ApiError

pytestmark = pytest.mark.minutes(2)


def test_three_mps_shares_run_together_and_a_fourth_waits_its_turn(cluster):
    cluster.use_gpus("a100-40gb:1")
    shares = {"a": (50, "10Gi"), "b": (30, "8Gi"), "c": (20, "4Gi")}
    for name, limits in shares.items():
        cluster.start(name, make.mps(*limits))
    views = {name: cluster.seen_by(name) for name in shares}
    assert [env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] for env, _ in views.values()] == [
        "50",
        "30",
        "20",
    ]
    assert [env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] for env, _ in views.values()] == [
        "0=10240M",
        "0=8192M",
        "0=4096M",
    ]
    assert len(cluster.machine().mps_daemon_pids()) == 1
    assert "MPS 50% 10Gi (enforcement: per process, cooperative)" in cluster.event("a", "Granted")

    cluster.start("d", make.mps(25, "4Gi"))
    assert cluster.waiting("d", "NoRoom") == (
        "1 GPU: not enough threads (needs 25%; 0% is free) | "
        "the room nearest to free, on node-1, is taken by b in this namespace | "
        "its start is not known: pod b has no time limit"
    )
    assert cluster.event("d", "NoRoom") == cluster.condition("d")["message"]
    cluster.remove("b")
    assert cluster.seen_by("d")[1] == views["a"][1]
    assert cluster.condition("d")["status"] == "True"


@pytest.mark.slow
def test_a_deployment_spills_to_the_next_gpu_only_when_the_first_is_full(cluster):
    cluster.use_gpus("a100-40gb:2")
    cluster.create(
        make.template("half", make.devices(make.mps(50))),
        make.deployment("web", 2, templates=["half"]),
    )

    def gpus(count):
        return {
            cluster.grants(pod["metadata"]["name"])[0]["gpuUUID"]
            for pod in cluster.all_running(count)
        }

    assert len(gpus(2)) == 1
    cluster.patch("deployments", "web", {"spec": {"replicas": 3}})
    assert len(gpus(3)) == 2


@pytest.mark.slow
def test_several_gpus_under_mps_are_held_whole_by_one_daemon(cluster):
    cluster.use_gpus("a100-40gb:2")
    cluster.start(
        "both",
        make.mps(40, "8Gi", defaultPerDevicePinnedMemoryLimit={"1": "2Gi"}),
        request={"count": 2},
    )
    env, listed = cluster.seen_by("both")
    # The daemon alone has these limits: a worker that hid a GPU named in the variable would lose all.
    assert (len(listed), "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT" in env) == (2, False)
    pipe = (
        cluster.sandbox.node_paths("node-1")["mps-dir"]
        / cluster.grants("both")[0]["device"]
        / "pipe"
    )
    control = cluster.machine().driver_root / "usr/bin/nvidia-cuda-mps-control"
    questions = "".join(f"get_default_device_pinned_mem_limit {n}\n" for n in range(2))
    answers = cluster.run("env", f"CUDA_MPS_PIPE_DIRECTORY={pipe}", control, stdin=questions)
    assert answers.split() == ["8G", "2G"]
    assert len(cluster.machine().mps_daemon_pids()) == 1
    cluster.start("small", make.mps(10, "1Gi"))
    assert "2 GPUs: taken whole" in cluster.waiting("small", "NoRoom")


@pytest.mark.slow
def test_bad_parameters_are_named_and_other_claims_go_on(cluster):
    cluster.use_gpus("a100-40gb:2")
    with pytest.raises(ApiError, match=r"defaultActiveThreadPercentage.*less than or equal to 100"):
        cluster.create(make.parameters("range", make.mps(150)))
    with pytest.raises(
        ApiError,
        match=r"mpsConfig.defaultPinedMemoryLimit: unknown field; did you mean defaultPinnedDevice",
    ):
        cluster.create(make.parameters("typo", make.mps(defaultPinedMemoryLimit="1Gi")))
    with pytest.raises(
        ApiError, match=r"spec.sharing.strategy: 'mps' is not valid; did you mean MPS"
    ):
        cluster.create(make.template("lower", make.devices({"sharing": {"strategy": "mps"}})))
    devices = make.devices() | {"config": [make.config(name="late")]}
    cluster.create(make.template("early", devices), make.pod("early", ["early"]))
    assert f"GpuClaimParameters {cluster.namespace}/late does not exist" in cluster.event(
        "early", "MissingParameters"
    )
    cluster.start("other")
    cluster.running("other")

    cluster.create(make.parameters("late", make.mps(10)))
    assert cluster.seen_by("early")[0]["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=4044M"


@pytest.mark.slow
def test_four_pods_take_turns_on_an_l4_and_a_fifth_waits(cluster):
    cluster.use_gpus("l4:1")
    cluster.create(make.template("seat", make.devices(make.seats(4, "Short"))))
    cluster.create(*(make.pod(f"p{n}", ["seat"]) for n in range(4)))
    cluster.all_running(4)
    assert cluster.machine().gpus()[0]["time_slice"] == 1
    cluster.create(make.pod("fifth", ["seat"]))
    assert cluster.waiting("fifth", "NoRoom") in [
        "1 GPU: not enough seats (needs 1; 0 is free)"
        f" | the room nearest to free, on node-1, is taken by p{n} in this namespace"
        f" | its start is not known: pod p{n} has no time limit"
        for n in range(4)
    ]


@pytest.mark.slow
def test_one_h100_follows_demand_through_every_strategy(cluster):
    cluster.use_gpus("h100:1")
    processes = cluster.sandbox.pids()
    phases = [
        ({"mps": make.mps(50)}, {"compute_mode": 3}),
        ({"seat": make.seats(2, "Long")}, {"time_slice": 3, "compute_mode": 0}),
        ({"three": make.mig("3g.40gb"), "four": make.mig("4g.40gb")}, {"mig": True}),
        ({"four-first": make.mig("4g.40gb"), "then-three": make.mig("3g.40gb")}, {"mig": True}),
        ({"whole": None}, {"mig": False, "instances": []}),
    ]
    for pods, expected in phases:
        for name, spec in pods.items():
            cluster.start(name, spec)
            listed = cluster.seen_by(name)[1]
            assert [line.split()[1] for line in listed[1:]] == list(
                (spec or {}).get("mig", {}).values()
            )
        assert expected.items() <= cluster.machine().gpus()[0].items()
        cluster.remove(*pods)
        cluster.assert_clean()
    assert cluster.sandbox.pids() == processes


@pytest.mark.slow
def test_mps_and_time_slicing_work_inside_mig_instances(cluster):
    cluster.use_gpus("h100:1")
    for name in ("a", "b"):
        cluster.start(f"mps-{name}", make.mig("2g.20gb") | make.mps(50, "8Gi"))
        cluster.start(f"seat-{name}", make.mig("1g.10gb") | make.seats(2))
    seen = {name: cluster.seen_by(name) for name in ("mps-a", "mps-b", "seat-a", "seat-b")}
    assert seen["mps-a"][1] == seen["mps-b"][1] != seen["seat-a"][1] == seen["seat-b"][1]
    assert seen["mps-b"][0]["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=8192M"
    (gpu,) = cluster.machine().gpus()
    assert (len(gpu["instances"]), gpu["compute_mode"]) == (2, 0)


@pytest.mark.slow
def test_a_cgpu_claim_gets_the_vendors_variables_and_an_instance_of_its_size(cluster):
    cluster.use_gpus("v100:2", cgpu=True)
    cluster.start("quota", make.cgpu("4Gi"), request={"count": 2})
    env, listed = cluster.seen_by("quota")
    uuids = {gpu["uuid"] for gpu in cluster.machine().gpus()}
    assert (env["ALIYUN_COM_GPU_MEM_CONTAINER"], env["ALIYUN_COM_GPU_MEM_DEV"]) == ("4", "16")
    assert (
        set(env["ALIYUN_COM_GPU_VISIBLE_DEVICES"].split(","))
        == set(env["NVIDIA_VISIBLE_DEVICES"].split(","))
        == uuids
    )
    assert (env["CGPU_DISABLE"], len(listed)) == ("false", 2)
    sizes = [
        int(file.read_text()) for file in cluster.machine().proc_root.glob("cgpu_km/*/*/memsize")
    ]
    assert sizes == [4 * 2**30] * 2
    cluster.start("mps", make.mps(10))
    assert "only with cgpu.mixStrategies" in cluster.waiting("mps", "StrategyUnavailable")


def test_one_node_serves_every_strategy_at_once(cluster):
    cluster.use_gpus("h100:5", cgpu=True, settings=["cgpu.mixStrategies=true"])
    specs = {
        "whole": None,
        "mps": make.mps(50),
        "seat": make.seats(2),
        "mig": make.mig("1g.10gb"),
        "cgpu": make.cgpu("4Gi"),
    }
    for name, spec in specs.items():
        cluster.start(name, spec)
    assert len({cluster.seen_by(name)[1][0] for name in specs}) == 5


@pytest.mark.slow
def test_a_pod_that_joins_a_named_claim_stays_gated_until_it_fits(cluster):
    cluster.use_gpus("a100-40gb:1")
    cluster.create(
        make.claim("shared", make.devices(make.mps(40, "4Gi"))),
        make.pod("first", claims=["shared"]),
    )
    cluster.running("first")
    cluster.create(make.pod("second", claims=["shared"]))
    cluster.running("second")
    cluster.start("other", make.mps(30, "1Gi"))
    assert "needs 30%; 20% is free" in cluster.waiting("other", "NoRoom")
    cluster.remove("other")
    cluster.create(make.pod("third", claims=["shared"]))
    assert "cannot grow to 3 clients" in cluster.waiting("third", "NoRoom")
    assert cluster.get("pods", "third")["spec"]["schedulingGates"]
    cluster.remove("second")
    cluster.running("third")

    cluster.create(make.pod("intruder", claims=["shared"], nodeName="node-1"))
    assert "skipped the scheduling gate" in eventually(
        lambda: cluster.events("intruder").get("Overbooked")
    )


@pytest.mark.slow
@pytest.mark.parametrize("spec", [None, make.mig("3g.40gb")], ids=["whole", "mig"])
def test_a_guarantee_takes_a_gpu_back_from_mps(cluster, spec):
    cluster.use_gpus("h100:1")
    borrower = cluster.new_namespace()
    cluster.add_for_test(make.budget("owner", [cluster.namespace], "80Gi"))
    template = make.template("share", make.devices(make.mps(20)))
    cluster.create(template, make.deployment("lent", 2, templates=["share"]), namespace=borrower)
    cluster.all_running(2, borrower)
    assert len(cluster.machine().mps_daemon_pids()) == 1
    cluster.start("own", spec)
    env, listed = cluster.seen_by("own")
    assert "CUDA_MPS_PIPE_DIRECTORY" not in env
    assert [line.split()[1] for line in listed[1:]] == (["3g.40gb"] if spec else [])
    assert cluster.machine().mps_daemon_pids() == []
    assert "FailedPrepareDynamicResources" not in cluster.events("own")
    for pod in cluster.list("pods", borrower):
        assert "nodeName" not in pod["spec"]
