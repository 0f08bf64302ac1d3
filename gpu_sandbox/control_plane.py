"""Starts etcd, kube-apiserver, kube-scheduler and kube-controller-manager."""

import secrets
import socket
from collections.abc import Sequence
from pathlib import Path

from gpu_sandbox import credentials, programs, tunnel
from gpu_sandbox.sandbox import Sandbox

_REQUESTS_PER_SECOND = 500
# By minor release, the API that a gate needs and that is off by default. Without it the
# scheduler waits for ever for its caches to fill.
_APIS_OF_GATES = {
    "DRADeviceTaints": {34: "resource.k8s.io/v1alpha3"},
    "DRADeviceTaintRules": {35: "resource.k8s.io/v1alpha3", 36: "resource.k8s.io/v1beta2"},
    "GenericWorkload": {
        35: "scheduling.k8s.io/v1alpha1",
        36: "scheduling.k8s.io/v1alpha2",
        37: "scheduling.k8s.io/v1beta1",
        38: "scheduling.k8s.io/v1beta1",
    },
}


def port(sandbox: Sandbox, name: str) -> int:
    """The port of this name, chosen on first use."""
    while name not in sandbox.ports:
        with socket.socket() as probe:
            # Below the range from which the kernel gives ports to outgoing connections.
            number = 10_000 + secrets.randbelow(20_000)
            if number not in sandbox.ports.values() and probe.connect_ex(("127.0.0.1", number)):
                sandbox.ports[name] = number
                sandbox.save()
    return sandbox.ports[name]


def kubeconfig_for(sandbox: Sandbox, name: str, token: str) -> Path:
    path = sandbox.kubeconfig if name == "admin" else sandbox.folder / f"tls/{name}.kubeconfig"
    return credentials.write_kubeconfig(
        path, port(sandbox, "api"), sandbox.folder / "tls/tls.crt", token
    )


def _write_identities(sandbox: Sandbox) -> Path:
    users = {
        "admin": "admin,admin,system:masters",
        "scheduler": "system:kube-scheduler,scheduler",
        "controller-manager": "system:kube-controller-manager,manager,system:masters",
        "kubelet": f"system:node:{sandbox.nodes[0] if sandbox.nodes else 'none'},kubelet,system:nodes",
    }
    tokens = {name: secrets.token_hex(16) for name in users}
    for name, token in tokens.items():
        kubeconfig_for(sandbox, name, token)
    file = sandbox.folder / "tls/tokens.csv"
    file.write_text("".join(f"{tokens[name]},{user}\n" for name, user in users.items()))
    return file


def _runtime_config(sandbox: Sandbox) -> str:
    minor = sandbox.kubernetes.minor
    return ",".join(
        f"{apis[minor]}=true"
        for gate, apis in _APIS_OF_GATES.items()
        if minor in apis and f"{gate}=true" in sandbox.gates
    )


def _feature_gates(sandbox: Sandbox) -> str:
    gates = sandbox.gates
    if sandbox.kubernetes.program("etcd").parent == programs.packaged():
        gates = ["WatchList=false", *gates]  # that etcd is too old for it
    return f"--feature-gates={','.join(gates)}"


def _client_flags(sandbox: Sandbox, requests_per_second: int) -> list[str]:
    return [
        "--leader-elect=false",
        "--secure-port=0",
        f"--kube-api-qps={requests_per_second}",
        f"--kube-api-burst={requests_per_second}",
        _feature_gates(sandbox),
    ]


def launch_scheduler(sandbox: Sandbox, requests_per_second: int = _REQUESTS_PER_SECOND) -> None:
    program = sandbox.kubernetes.program("kube-scheduler")
    kubeconfig = f"--kubeconfig={sandbox.folder}/tls/scheduler.kubeconfig"
    sandbox.launch("scheduler", [program, kubeconfig, *_client_flags(sandbox, requests_per_second)])


def start(sandbox: Sandbox, api_server_flags: Sequence[str] = ()) -> None:
    program, tls = sandbox.kubernetes.program, sandbox.folder / "tls"
    credentials.write_certificate(tls)
    tokens, certificate, key = _write_identities(sandbox), tls / "tls.crt", tls / "tls.key"
    etcd, peer = (f"http://127.0.0.1:{port(sandbox, name)}" for name in ("etcd", "etcd-peer"))
    sandbox.launch(
        "etcd",
        [
            program("etcd"),
            f"--data-dir={sandbox.runtime}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            "--unsafe-no-fsync",
            # It elects itself before the API server has started, and more beats would cost CPU.
            "--heartbeat-interval=100",
            "--election-timeout=500",
        ],
    )
    sandbox.launch(
        "apiserver",
        [
            program("kube-apiserver"),
            f"--etcd-servers={etcd}",
            f"--secure-port={port(sandbox, 'api')}",
            f"--bind-address={'0.0.0.0' if sandbox.isolated else '127.0.0.1'}",
            f"--advertise-address={sandbox.address}",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={tokens}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--endpoint-reconciler-type=none",
            "--kubelet-preferred-address-types=InternalIP",
            "--enable-aggregator-routing",
            "--allow-privileged",
            f"--runtime-config={_runtime_config(sandbox)}",
            _feature_gates(sandbox),
            *([] if sandbox.isolated else [tunnel.launch(sandbox)]),
            *api_server_flags,
        ],
    )
    sandbox.wait_for(
        "the API server", lambda: sandbox.run("kubectl", "get", "--raw=/readyz"), log="apiserver"
    )
    launch_scheduler(sandbox)
    sandbox.launch(
        "controller-manager",
        [
            program("kube-controller-manager"),
            f"--kubeconfig={tls}/controller-manager.kubeconfig",
            f"--root-ca-file={certificate}",
            f"--service-account-private-key-file={key}",
            f"--flex-volume-plugin-dir={sandbox.runtime}/flex",
            # With no nodes of our own, the caller's Node objects have no kubelet to keep them ready.
            "--controllers=*" if sandbox.nodes else "--controllers=*,-nodelifecycle",
            *_client_flags(sandbox, _REQUESTS_PER_SECOND),
        ],
    )


def wait_until_usable(sandbox: Sandbox) -> None:
    """Waits for a namespace's service account, without which its pods are refused."""
    sandbox.wait_for(
        "the controller manager",
        lambda: sandbox.get("serviceaccount", "default"),
        log="controller-manager",
    )
