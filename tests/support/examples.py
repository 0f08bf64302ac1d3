"""What each file in examples/ must lead to."""

from tests.support.cluster import ROOT, shared_data

GPUS = "a100-40gb:2,h100:1,l4:1"
NAMES = sorted(path.stem for path in (ROOT / "examples").glob("*.yaml"))


def _views(cluster, namespace, count):
    return [
        cluster.seen_by(p["metadata"]["name"], namespace)
        for p in cluster.all_running(count, namespace)
    ]


def _limits(env):
    return env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"], env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"]


def whole_gpu(cluster):
    [(env, listed)] = _views(cluster, "whole-gpu", 1)
    assert len(listed) == 1
    assert "CUDA_MPS_PIPE_DIRECTORY" not in env


def mps_two_teams(cluster):
    [(env_a, gpus_a)], [(env_b, gpus_b)] = (
        _views(cluster, "team-a", 1),
        _views(cluster, "team-b", 1),
    )
    assert (_limits(env_a), _limits(env_b)) == (("50", "0=10240M"), ("20", "0=4096M"))
    assert gpus_a == gpus_b


def time_slicing(cluster):
    (listed,) = {tuple(listed) for _, listed in _views(cluster, "time-slicing", 3)}
    assert [gpu["time_slice"] for gpu in cluster.machine().gpus() if gpu["uuid"] in listed[0]] == [
        3
    ]


def mig(cluster):
    first, second = (listed for _, listed in _views(cluster, "mig", 2))
    assert first[0] == second[0]
    assert first[1].split()[:2] == second[1].split()[:2] == ["MIG", "1g.10gb"]
    assert first[1:] != second[1:]


def cgpu(cluster):
    [(env, listed)] = _views(cluster, "cgpu", 1)
    assert (env["ALIYUN_COM_GPU_MEM_CONTAINER"], env["ALIYUN_COM_GPU_SCHD_WEIGHT"]) == ("4", "6")
    assert env["NVIDIA_VISIBLE_DEVICES"] in listed[0]


def gpu_type(cluster):
    [(_, listed)] = _views(cluster, "gpu-type", 1)
    assert "A100" in listed[0]


def translated(cluster):
    [(env, _)] = _views(cluster, "translated", 1)
    assert _limits(env) == ("25", "0=3000M")


def founding_manifest(cluster, *flags):
    """NVIDIA's classic MPS sample, which has to be converted first."""
    file = shared_data("manifests/classic/gpu-test-mps.yaml")
    (namespace,) = cluster.apply(cluster.gpu("convert", *flags, "-f", file))
    [(env, listed)] = _views(cluster, namespace, 1)
    assert (_limits(env), len(listed)) == (("50", "0=10240M"), 1)
    assert len(cluster.machine().mps_daemon_pids()) == 1


def run(cluster, name):
    cluster.apply((ROOT / f"examples/{name}.yaml").read_text())
    globals()[name.replace("-", "_")](cluster)
