"""NVIDIA's quickstart manifests: the current ones unchanged, the classic ones through `convert`."""

import pytest

from tests.support.cluster import shared_data

pytestmark = [pytest.mark.parametrize("dialect", ["classic", "current"]), pytest.mark.slow]


def apply(cluster, dialect, name, pods, gpus="a100-40gb:8"):
    """Returns the namespace, and each pod's name with what its containers see."""
    file = shared_data(f"manifests/{dialect}/{name}.yaml")
    cluster.use_gpus(gpus)
    text = cluster.gpu("convert", "-f", file) if dialect == "classic" else file.read_text()
    # Under another name, since the other dialect's namespace may still be going away.
    (namespace,) = cluster.apply(text.replace(f": {name}\n", f": {name}-{dialect}\n"))
    return namespace, {
        (name := pod["metadata"]["name"]): [
            cluster.seen_by(name, namespace, c["name"]) for c in pod["spec"]["containers"]
        ]
        for pod in cluster.all_running(pods, namespace)
    }


def gpus_seen(pods):
    return [listed for views in pods.values() for _, listed in views]


def test_mps_gives_each_container_its_limits_and_a_live_daemon(cluster, dialect):
    namespace, pods = apply(cluster, dialect, "gpu-test-mps", 1)
    ((name, views),) = pods.items()
    assert len(views) == {"classic": 1, "current": 2}[dialect]
    for env, listed in views:
        assert len(listed) == 1
        assert env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == "50"
        assert env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=10240M"
    script = 'cd "$CUDA_MPS_PIPE_DIRECTORY" && test -S control && cat nvidia-cuda-mps-control.pid'
    assert [int(cluster.shell(name, script, namespace))] == cluster.machine().mps_daemon_pids()
    assert [
        gpu["compute_mode"] for gpu in cluster.machine().gpus() if gpu["uuid"] in listed[0]
    ] == [3]


@pytest.mark.nightly
def test_two_pods_get_two_gpus(cluster, dialect):
    (first,), (second,) = gpus_seen(apply(cluster, dialect, "gpu-test1", 2)[1])
    assert first != second


@pytest.mark.nightly
def test_two_containers_share_one_gpu(cluster, dialect):
    (first,), (second,) = gpus_seen(apply(cluster, dialect, "gpu-test2", 1)[1])
    assert first == second


@pytest.mark.nightly
def test_two_pods_share_one_named_claim(cluster, dialect):
    (first,), (second,) = gpus_seen(apply(cluster, dialect, "gpu-test3", 2)[1])
    assert first == second


@pytest.mark.nightly
def test_selected_gpus_get_a_long_time_slice(cluster, dialect):
    seen = "".join(line for (line,) in gpus_seen(apply(cluster, dialect, "gpu-test6", 4)[1]))
    gpus = cluster.machine().gpus()
    assert [index for index, gpu in enumerate(gpus) if gpu["uuid"] in seen] == [0, 2, 4, 6]
    assert [gpu["time_slice"] for gpu in gpus] == [3, 0] * 4


@pytest.mark.nightly
def test_each_replica_fills_one_gpu_with_mig_instances(cluster, dialect):
    _, pods = apply(cluster, dialect, "gpu-test4", 4, "a100-40gb+mig:4")
    for views in pods.values():
        assert len({parent for _, (parent, _) in views}) == 1
        assert sorted(line.split()[1] for _, (_, line) in views) == [
            "1g.5gb",
            "1g.5gb",
            "2g.10gb",
            "3g.20gb",
        ]
    assert len({parent for parent, _ in gpus_seen(pods)}) == 4
    assert len({instance for _, instance in gpus_seen(pods)}) == 16
