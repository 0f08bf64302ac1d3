"""The real programs of JobSet and LeaderWorkerSet. Run as a program, this installs them."""

from gpu_sandbox import go_modules


def jobset():
    manifests = ["config/components/crd/bases", "config/components/webhook"]
    return go_modules.install_programs(
        "jobset", "0.12.0", ["sigs.k8s.io/jobset"], manifests=manifests
    )


def leader_worker_set():
    manifests = ["config/crd/bases", "config/webhook"]
    return go_modules.install_programs(
        "lws", "0.10.0", ["sigs.k8s.io/lws/cmd"], manifests=manifests
    )


if __name__ == "__main__":
    jobset()
    leader_worker_set()
