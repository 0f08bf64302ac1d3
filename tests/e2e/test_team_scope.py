"""One budget's namespaces share a GPU, from the annotation down to the MPS daemon."""

from tests.support import make
from tests.support.cluster import Cluster, eventually


def test_a_budgets_notebooks_share_one_gpu_and_nobody_else_does(tmp_path):
    with Cluster.up(tmp_path, gpus="h100:2", stand_in=True) as cluster, cluster.test():
        users = [cluster.new_namespace() for _ in range(16)]
        rival, outsider = cluster.new_namespace(), cluster.namespace
        cluster.add_for_test(
            make.budget("users", users, "80Gi", "80Gi", mpsScope="Team"),
            make.budget("rivals", [rival], mpsScope="Team"),
        )
        eventually(lambda: cluster.budget_status("users"))
        notebook = make.asking(make.pod("notebook"), "4Gi")
        for namespace in users:
            cluster.create(notebook, namespace=namespace)
        for namespace in users:
            cluster.running("notebook", namespace)
        grants = [grant for user in users for grant in cluster.grants("notebook", user)]
        assert len({grant["gpuUUID"] for grant in grants}) == 1
        assert {grant["share"]["team"] for grant in grants} == {"users"}
        assert len(cluster.machine().mps_daemon_pids()) == 1

        cluster.create(notebook, namespace=rival)
        cluster.running("notebook", rival)
        assert len(cluster.machine().mps_daemon_pids()) == 2
        cluster.start("outsider", make.mps(memory="4Gi", scope="Team"), outsider)
        assert "Team in one budget" in cluster.waiting("outsider", "ScopeConflict")
        assert "sharing.scope: Team" in cluster.gpu("why", "outsider", "-n", outsider)
