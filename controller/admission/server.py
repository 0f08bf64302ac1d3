"""Serves AdmissionReviews over TLS."""

import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path

from aiohttp import web

from controller.admission.hooks import Change, Hooks
from controller.admission.mirror import Mirror
from controller.admission.translation.context import Json
from gpu_core.api.policy import Policy
from gpu_core.client import decoding
from gpu_core.client.errors import KubeError
from gpu_core.k8s.model import InputError

_MAX_BODY = 8 * 2**20
_MAX_MESSAGE = 4096


def _refusal(code: int, message: str) -> Json:
    return {"allowed": False, "status": {"code": code, "message": message[:_MAX_MESSAGE]}}


def _handler(
    decide: Callable[[Change], Awaitable[Json]],
) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle(request: web.Request) -> web.Response:
        try:
            given = decoding.loads(await request.read())["request"]
            response = {"uid": given["uid"], "allowed": True}
            item = given["oldObject" if given.get("operation") == "DELETE" else "object"]
            change = Change(item, given.get("oldObject"), bool(given.get("dryRun")))
        except (ValueError, KeyError, TypeError) as error:
            raise web.HTTPBadRequest(text="expected an AdmissionReview") from error
        try:
            response |= await decide(change)
        except InputError as error:
            response |= _refusal(400, str(error))
        except KubeError as error:
            # If it went through as it is, it would stay so. Whoever sent it can try again.
            response |= _refusal(503, f"{change.where}: try again, as a look-up failed: {error}")
        return web.json_response(
            {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
        )

    return handle


def application(policy: Policy, mirror: Mirror) -> web.Application:
    hooks = Hooks(policy, mirror)
    routes = {
        "/gate-pods": hooks.gate,
        "/serve-pods": hooks.serve_annotation,
        "/translate-pods": hooks.translate,
        "/serve-pods-again": hooks.serve_again,
        "/keep-pods": hooks.keep,
        "/limit-pods": hooks.limit,
        "/warn-pods": hooks.warn,
        "/warn-untranslated": hooks.warn_untranslated,
        "/warn-budgets": hooks.warn_of_children,
        "/check-annotation": hooks.check_annotation,
        "/check-translation": hooks.check_translation,
        "/check-capacity": hooks.check_capacity,
        "/check-allocation": hooks.check_allocation,
        "/check-join": hooks.check_join,
        "/check-time": hooks.check_time,
        "/check-queue": hooks.check_queue,
        "/validate": hooks.validate,
        "/rewrite-claims": hooks.rewrite_claim,
    }
    app = web.Application(client_max_size=_MAX_BODY)
    app.add_routes([web.post(path, _handler(decide)) for path, decide in routes.items()])
    return app


class Certificate:
    """The TLS context. It follows the files, which cert-manager or `chart_secrets` may replace."""

    def __init__(self, folder: Path) -> None:
        self._files = (folder / "tls.crt", folder / "tls.key")
        self._loaded = self._files[0].read_bytes()
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.context.load_cert_chain(*self._files)

    async def reload(self) -> None:
        if (current := self._files[0].read_bytes()) != self._loaded:
            self.context.load_cert_chain(*self._files)
            self._loaded = current
