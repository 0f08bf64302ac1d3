"""Mutating webhooks of other products, on loopback, beside the driver's in a real API server."""

import base64
import contextlib
import http.server
import json
import ssl
import threading

from tests.support import make
from tests.support.cluster import eventually

LABEL = "example.test/mutated"
# By the names of their configurations, which give the order of the calls.
BEFORE_ALL, EARLY, LATE, AFTER_ALL = "0-0", "a-mesh", "z-policy", "zzzzzzzzzz"
PLACES = (BEFORE_ALL, EARLY, LATE, AFTER_ALL)


class OtherWebhooks:
    """One at each place, each of which may be called again. `edits` has what each does to a pod."""

    def __init__(self):
        self.edits = {}

    def answer(self, place, request):
        pod = request["object"]
        for edit in self.edits.get(place, ()):
            edit(pod)
        patch = [
            {"op": "add", "path": f"/{key}", "value": pod[key]} for key in ("metadata", "spec")
        ]
        encoded = base64.b64encode(json.dumps(patch).encode()).decode()
        return {"uid": request["uid"], "allowed": True, "patchType": "JSONPatch", "patch": encoded}


def _server(webhooks, tls_folder):
    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            place = self.path.partition("?")[0].strip("/")
            review["response"] = webhooks.answer(place, review.pop("request"))
            body = json.dumps(review).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tls_folder / "tls.crt", tls_folder / "tls.key")
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    return server


def _configuration(place, port, authority):
    hook = {
        "name": "pods.example.test",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "reinvocationPolicy": "IfNeeded",
        "objectSelector": {"matchLabels": {LABEL: "true"}},
        "rules": [
            {
                "apiGroups": [""],
                "apiVersions": ["v1"],
                "operations": ["CREATE"],
                "resources": ["pods"],
            }
        ],
        "clientConfig": {"url": f"https://127.0.0.1:{port}/{place}", "caBundle": authority},
    }
    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": place},
        "webhooks": [hook],
    }


@contextlib.contextmanager
def running(api):
    """They act on the pods that have `LABEL`."""
    webhooks, folder = OtherWebhooks(), api.sandbox.folder / "tls"
    authority = base64.b64encode((folder / "tls.crt").read_bytes()).decode()
    with _server(webhooks, folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            api.add_for_test(*(_configuration(p, server.server_port, authority) for p in PLACES))
            webhooks.edits = {place: [annotating({place: ""})] for place in PLACES}
            path, probe = f"{api.path('pods')}?dryRun=All", make.pod("p", labels={LABEL: "true"})
            eventually(
                lambda: len(api.call("POST", path, probe)["metadata"].get("annotations", ())) == 4
            )
            webhooks.edits = {}
            yield webhooks
        finally:
            server.shutdown()


def annotating(annotations):
    return lambda pod: pod["metadata"].setdefault("annotations", {}).update(annotations)


def replacing_annotations(annotations):
    return lambda pod: pod["metadata"].update(annotations=dict(annotations))


def replacing(**fields):
    """Fields of the spec."""
    return lambda pod: pod["spec"].update(json.loads(json.dumps(fields)))


def _main(pod):
    return next(container for container in pod["spec"]["containers"] if container["name"] == "main")


def replacing_resources(limits):
    return lambda pod: _main(pod).update(resources={"limits": dict(limits)})


def limiting(limits):
    def edit(pod):
        for section in ("limits", "requests"):
            _main(pod)["resources"].setdefault(section, {}).update(limits)

    return edit


def putting_a_proxy_first(pod):
    if not any(container["name"] == "proxy" for container in pod["spec"]["containers"]):
        pod["spec"]["containers"].insert(0, {"name": "proxy", "image": "busybox:1.37"})
