"""Serves AdmissionReviews over TLS."""

import base64
import json
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path

from aiohttp import web

from controller.webhook import review, shm
from controller.webhook.review import Json
from dra_driver.api import budget
from dra_driver.api.model import InputError
from dra_driver.api.policy import Policy
from dra_driver.kube import decoding
from dra_driver.kube.client import Client
from dra_driver.kube.resources import BUDGETS, PARAMETERS

_MAX_BODY = 8 * 2**20


def _patched(patch: list[Json]) -> Json:
    encoded = base64.b64encode(json.dumps(patch).encode()).decode()
    return {"patchType": "JSONPatch", "patch": encoded} if patch else {}


def _handler(
    decide: Callable[[Json], Awaitable[Json]],
) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle(request: web.Request) -> web.Response:
        try:
            asked = decoding.loads(await request.read())["request"]
            response, item = {"uid": asked["uid"], "allowed": True}, asked["object"]
        except (ValueError, KeyError, TypeError) as error:
            raise web.HTTPBadRequest(text="expected an AdmissionReview") from error
        old = asked.get("oldObject")
        try:
            # An object that is already stored must stay editable, and deletable, as it is.
            if not (old and old.get("spec") == item.get("spec")):
                response |= await decide(item)
        except InputError as error:
            response |= {"allowed": False, "status": {"code": 400, "message": str(error)}}
        return web.json_response(
            {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
        )

    return handle


def application(policy: Policy, client: Client) -> web.Application:
    async def gate(pod: Json) -> Json:
        return _patched(review.pod_patch(pod, translate=False))

    async def translate(pod: Json) -> Json:
        return _patched(review.pod_patch(pod, translate=True))

    async def validate(item: Json) -> Json:
        review.validate(item, policy)
        if item.get("kind") == budget.KIND:
            review.check_overlap(item, (await client.list(BUDGETS))[0])
        return {}

    async def warn(item: Json) -> Json:
        return {"warnings": await shm.warnings(client, item)}

    async def rewrite(claim: Json) -> Json:
        namespace, specs = claim["metadata"].get("namespace", ""), {}
        for reference in review.references(claim):
            if found := await client.get(
                PARAMETERS[reference.kind], f"{namespace}/{reference.name}"
            ):
                specs[reference] = found.spec
        return _patched(review.claim_patch(claim, specs))

    routes = {
        "/gate-pods": gate,
        "/translate-pods": translate,
        "/validate": validate,
        "/warn-pods": warn,
        "/rewrite-claims": rewrite,
    }
    app = web.Application(client_max_size=_MAX_BODY)
    app.add_routes([web.post(path, _handler(decide)) for path, decide in routes.items()])
    return app


class Certificate:
    """Follows the files, which cert-manager or an upgrade may replace at any time."""

    def __init__(self, folder: Path) -> None:
        self._files = (folder / "tls.crt", folder / "tls.key")
        self._loaded = self._files[0].read_bytes()
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.context.load_cert_chain(*self._files)

    async def reload(self) -> None:
        if (current := self._files[0].read_bytes()) != self._loaded:
            self.context.load_cert_chain(*self._files)
            self._loaded = current
