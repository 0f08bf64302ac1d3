"""The autoscalers' and Kueue's real programs. Run as a program, this installs them."""

import os

from gpu_sandbox import go_modules

# No registry has cluster-autoscaler as a module, so its tests run only where this names it.
CLUSTER_AUTOSCALER = os.environ.get("TEST_CLUSTER_AUTOSCALER", "")


def karpenter():
    crds = ["pkg/apis/crds", "kwok/apis/crds"]
    return go_modules.install_programs(
        "karpenter", "1.14.1", ["sigs.k8s.io/karpenter/kwok"], manifests=crds
    )


def kueue():
    crds = ["config/components/crd/bases"]
    return go_modules.install_programs(
        "kueue", "0.17.8", ["sigs.k8s.io/kueue/cmd/kueue"], manifests=crds
    )


if __name__ == "__main__":
    karpenter()
    kueue()
