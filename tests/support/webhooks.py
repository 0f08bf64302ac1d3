"""Has the API server call another project's webhooks, which run as a process on loopback."""

import base64
import json

from gpu_sandbox import control_plane
from tests.support.cluster import eventually


def server_settings(cluster, program):
    """The part of a controller-runtime program's configuration that keeps it on loopback."""
    sandbox = cluster.sandbox
    port = control_plane.port(sandbox, f"{program}-webhook")
    return {
        "internalCertManagement": {"enable": False},
        "leaderElection": {"leaderElect": False},
        "webhook": {"host": "127.0.0.1", "port": port, "certDir": str(sandbox.folder / "tls")},
        "metrics": {"bindAddress": "0"},
        "health": {"healthProbeBindAddress": "0"},
    }


def register(cluster, program, kind, hooks):
    """`hooks` name a Service, as in the program's manifests."""
    sandbox = cluster.sandbox
    eventually(lambda: "Serving webhook server" in cluster.log(program))
    address = f"https://127.0.0.1:{control_plane.port(sandbox, f'{program}-webhook')}"
    authority = base64.b64encode((sandbox.folder / "tls/tls.crt").read_bytes()).decode()

    def on_loopback(hook):
        url = address + hook["clientConfig"]["service"]["path"]
        return hook | {"clientConfig": {"url": url, "caBundle": authority}}

    configuration = {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": kind,
        "metadata": {"name": program},
        "webhooks": [on_loopback(hook) for hook in hooks],
    }
    cluster.run("kubectl", "apply", "-f-", stdin=json.dumps(configuration))
