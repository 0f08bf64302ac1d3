import json

import pytest

from gpu_sandbox import releases
from tests.support import make, release
from tests.support.cluster import Cluster, need_real_kubelet


@pytest.mark.upstream
def test_a_folder_of_a_releases_four_programs_is_enough(tmp_path):
    need_real_kubelet()
    source, folder = releases.find(release.CHOICE), tmp_path / "my programs"
    folder.mkdir()
    for name in ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet"):
        (folder / name).symlink_to(source.program(name))
    with Cluster.up(
        tmp_path / "sandbox", stock=True, kubernetes=str(folder), gpus="t4:1"
    ) as cluster:
        server = json.loads(cluster.run("kubectl", "get", "--raw=/version"))["gitVersion"]
        kubelet = cluster.get("nodes", "node-1")["status"]["nodeInfo"]["kubeletVersion"]
        assert server == kubelet == f"v{source.version}"
        with cluster.test():
            cluster.start("share", make.mps(50))
            cluster.running("share")
