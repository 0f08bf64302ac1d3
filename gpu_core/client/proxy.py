"""Chooses the proxy for an API server by Go's rules, as kubectl and every other pod do.

Python's rules differ: they know no address ranges in NO_PROXY, and do not exempt loopback.
"""

import ipaddress
import urllib.parse
from collections.abc import Mapping

from gpu_core.k8s.model import InputError

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address
_DEFAULT_PORTS = {"http": 80, "https": 443}


def choose(server: str, proxy_url: str, environment: Mapping[str, str]) -> str | None:
    """The proxy's URL, or None. A kubeconfig's `proxy_url` counts whatever the variables say."""
    if proxy_url:
        return _checked(proxy_url, "the kubeconfig's proxy-url")
    url = urllib.parse.urlsplit(server)
    name = f"{url.scheme.upper()}_PROXY"
    proxy = _variable(environment, name)
    host, port = url.hostname or "", url.port or _DEFAULT_PORTS[url.scheme]
    if not proxy or _is_loopback(host):
        return None
    entries = _variable(environment, "NO_PROXY").lower().split(",")
    if any(_exempts(entry.strip(), host, port) for entry in entries):
        return None
    return _checked(proxy if "://" in proxy else f"http://{proxy}", name)


def _variable(environment: Mapping[str, str], name: str) -> str:
    return environment.get(name) or environment.get(name.lower(), "")


def _checked(proxy: str, source: str) -> str:
    """The messages leave out the URL, which may hold a password."""
    try:
        url = urllib.parse.urlsplit(proxy)
        is_whole = bool(url.hostname) and url.port != 0
    except ValueError:
        is_whole = False
    if not is_whole:
        raise InputError(f"{source} is not a URL; write it as http://HOST:PORT")
    if url.scheme not in _DEFAULT_PORTS:
        raise InputError(
            f"{source} names a {url.scheme} proxy, which is not supported; use an http:// or "
            "https:// proxy, or run `kubectl proxy` and give its address as the server"
        )
    return proxy


def _address(host: str) -> _Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def _exempts(entry: str, host: str, port: int) -> bool:
    """Whether one entry of NO_PROXY covers the server. An entry that makes no sense does not."""
    if entry == "*":
        return True
    address = _address(host)
    if "/" in entry:
        try:
            return address is not None and address in ipaddress.ip_network(entry, strict=False)
        except ValueError:
            return False
    name = entry
    # An IPv6 address has colons of its own, and needs brackets to take a port.
    if entry.count(":") == 1 or "]:" in entry:
        name, _, only_port = entry.rpartition(":")
        if only_port and only_port != str(port):
            return False
        name = name.strip("[]")
    if address:
        return address == _address(name)
    if name.startswith((".", "*.")):
        return host.endswith(name.removeprefix("*"))
    return bool(name) and (host == name or host.endswith(f".{name}"))
