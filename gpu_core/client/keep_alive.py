"""Has the kernel notice an API server or load balancer that vanished without a word.

A quiet watch looks the same as a dead one. Kubernetes' own client asks after 30 seconds of
silence and gives up 15 seconds later, and so do these sockets.
"""

import contextlib
import socket

import aiohttp

_IDLE_SECONDS = 30
_OPTIONS = {
    "TCP_KEEPIDLE": _IDLE_SECONDS,
    "TCP_KEEPALIVE": _IDLE_SECONDS,  # This is what macOS calls the same option.
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 3,
}


def new_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Where a system lacks one of the options, its own default stands."""
    family, kind, protocol, _, _ = address
    link = socket.socket(family, kind, protocol)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _OPTIONS.items():
        if hasattr(socket, name):
            with contextlib.suppress(OSError):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return link
