"""`kubectl gpu ui`: a live, read-only page on loopback, read with the user's own rights."""

import secrets
import signal
import socket
import threading
import webbrowser

import anyio
from aiohttp import web

from gpu_core.k8s.model import InputError
from kubectl_gpu import text
from kubectl_gpu.console import server, sources
from kubectl_gpu.console.feed import Feed
from kubectl_gpu.console.query import Query
from kubectl_gpu.session import Session


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InputError(
            f"--port: cannot listen on {port} ({error.strerror}); choose another, or leave it out"
        ) from error


async def ui(session: Session) -> int:
    flags, token = session.flags, secrets.token_urlsafe(24)
    # A browser that goes away in the middle of an answer must not end the process.
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    await sources.rights_of(session)  # so that a wrong cluster is an error, and not an empty page
    feed = Feed(session)
    runner = web.AppRunner(server.application(feed, token), access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        listener = _listen(flags.port)
        await web.SockSite(runner, listener).start()
        first = Query(namespace="" if flags.all_namespaces else flags.namespace or "")
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/{first.encoded()}"
        text.say(address)
        text.note("The console is at this address until you press Ctrl-C. Keep it to yourself.")
        if not flags.no_open:
            # Some browsers return only when their window is closed.
            threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
        await feed.run()
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()
    return 0
