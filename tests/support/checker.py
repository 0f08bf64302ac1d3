"""Judges allocations from their raw JSON. It imports nothing of the product, on purpose."""

import contextlib
import itertools
import json
import math
import socket
import threading
import time
from collections import defaultdict
from fractions import Fraction
from http.client import HTTPException


def grants_in(claim):
    allocation = claim.get("status", {}).get("allocation") or {}
    return [
        config["opaque"]["parameters"] for config in allocation.get("devices", {}).get("config", ())
    ]


def _shared_device(shares, memory_mib, gpu):
    def booked(field, default=0):
        return sum(share.get(field, default) * share["clients"] for share in shares)

    if len(shares) > 1 and any(share["whole"] for share in shares):
        yield "a whole device is shared"
    for field in ("strategy", "user", "timeSlice"):
        if len({share.get(field) for share in shares}) > 1:
            yield f"{field} differs"
    if any("neighbours" in s for s in shares) and not all("computePercent" in s for s in shares):
        yield "a neighbour is not capped"
    if any((s["scope"] == "Team") != bool(s.get("team")) for s in shares):
        yield "scope and team disagree"
    for one, other in itertools.combinations(shares, 2):
        circles = {(s["scope"], s.get("team")) for s in (one, other)}
        if one["namespace"] != other["namespace"] and (
            len(circles) > 1 or one["scope"] == "Namespace"
        ):
            yield "namespaces are mixed"
    if not shares[0]["whole"] and (
        booked("memoryMib") > memory_mib or booked("computePercent") > 100
    ):
        yield "memory or compute is overbooked"
    if booked("one", 1) > min(s.get("maxClients", 48) for s in shares):
        yield "too many clients"
    if (
        shares[0]["strategy"] == "CGPU"
        and not shares[0]["whole"]
        and booked("cgpuWeight") > gpu["cgpu"]["maxInstances"]
    ):
        yield "cGPU weights are overbooked"


def faults_on(gpu, shares):
    by_device = defaultdict(list)
    for share in shares:
        if share["role"] == "Use":
            by_device[
                (share["mig"]["profile"], share["mig"]["start"]) if "mig" in share else None
            ].append(share)
    if None in by_device and len(by_device) > 1:
        yield "MIG is mixed with the whole GPU"
    profiles = {profile["name"]: profile for profile in gpu.get("mig", {}).get("profiles", ())}
    instances = [key for key in by_device if key]
    slices = [start + n for name, start in instances for n in range(profiles[name]["size"])]
    if len(slices) != len(set(slices)):
        yield "MIG instances overlap"
    for name, start in instances:
        if (
            start not in profiles[name]["starts"]
            or sum(n == name for n, _ in instances) > profiles[name]["maxInstances"]
        ):
            yield "an impossible MIG instance"
    for key, held in by_device.items():
        memory_mib = profiles[key[0]]["memoryMib"] if key else gpu["memoryMib"] - gpu["reservedMib"]
        yield from _shared_device(held, memory_mib, gpu)


def faults(gpus, grants):
    """`gpus` is by UUID."""
    shares = defaultdict(list)
    for grant in grants:
        shares[grant["gpuUUID"]].append(grant["share"])
    return [
        f"{uuid}: {fault}" for uuid, held in shares.items() for fault in faults_on(gpus[uuid], held)
    ]


def cost_gib(grant, gpu):
    """Exact, as a fraction."""
    share, size = grant["share"], math.ceil(gpu["memoryMib"] / 1024)
    if "mig" in share:
        size *= Fraction(share["mig"]["size"], max(p["size"] for p in gpu["mig"]["profiles"]))
    if share["whole"]:
        return size
    seat = Fraction(1, share["maxClients"]) if "maxClients" in share else 0
    part = max(Fraction(share.get("computePercent", 0), 100), seat)
    return share["clients"] * max(size * part, Fraction(share.get("memoryMib", 0), 1024))


def over_limits(gpus, grants, limits_gib):
    """`limits_gib` is by namespace."""
    used = defaultdict(int)
    for grant in grants:
        used[grant["share"]["namespace"]] += cost_gib(grant, gpus[grant["gpuUUID"]])
    return [
        f"{name} uses {float(used[name])}Gi"
        for name, most in limits_gib.items()
        if used[name] > most
    ]


def split_gangs(pods, holds_gpus):
    """The gangs of which some members have GPUs while too few do, and the rest wait."""
    members = defaultdict(list)
    for pod in pods:
        meta = pod["metadata"]
        size = meta.get("annotations", {}).get("gpu.resource.nvidia.com/gang-size")
        if size and "deletionTimestamp" not in meta:
            members[meta["namespace"], meta["labels"]["app"], int(size)].append(holds_gpus(pod))
    return [gang for gang, held in members.items() if 0 < sum(held) < min(gang[2], len(held))]


class Watcher(threading.Thread):
    """Checks the state after every single change to any claim."""

    def __init__(self, cluster, limits_gib=None):
        super().__init__(daemon=True)
        self._cluster = cluster
        self._limits_gib = limits_gib or {}
        self.gpus = {
            gpu["uuid"]: gpu for node in cluster.list("gpunodes") for gpu in node["status"]["gpus"]
        }
        self._grants = {}
        self._version = None
        self._connection = None
        self._stopping = False
        self.faults = []
        self.allocations = 0

    def __enter__(self):
        self._list()
        self.start()
        return self

    def __exit__(self, *_):
        assert self.is_alive()
        self._stopping = True
        with contextlib.suppress(OSError, AttributeError):
            self._connection.sock.shutdown(socket.SHUT_RDWR)
        self.join(10)

    def _see(self, claim, gone=False):
        uid, grants = claim["metadata"]["uid"], [] if gone else grants_in(claim)
        if self._grants.pop(uid, []) != grants and grants:
            self.allocations += 1
            touched = {grant["gpuUUID"] for grant in grants}
            others = [g for held in self._grants.values() for g in held if g["gpuUUID"] in touched]
            self.faults += faults(self.gpus, others + grants)
            everyones = [grant for held in self._grants.values() for grant in held]
            self.faults += over_limits(self.gpus, everyones + grants, self._limits_gib)
        if grants:
            self._grants[uid] = grants

    def _list(self):
        listed = self._cluster.call("GET", self._cluster.path("resourceclaims", namespace=""))
        self._grants, self._version = {}, listed["metadata"]["resourceVersion"]
        for claim in listed["items"]:
            self._see(claim)

    def _follow(self):
        if self._version is None:
            self._list()
        with contextlib.closing(self._cluster.connect()) as self._connection:
            path = self._cluster.path("resourceclaims", namespace="")
            self._connection.request("GET", f"{path}?watch=true&resourceVersion={self._version}")
            for event in map(json.loads, self._connection.getresponse()):
                if event["type"] == "ERROR":
                    self._version = None
                    return
                self._see(event["object"], gone=event["type"] == "DELETED")
                self._version = event["object"]["metadata"]["resourceVersion"]

    def run(self):
        while not self._stopping:
            with contextlib.suppress(OSError, ValueError, HTTPException, self._cluster.Error):
                self._follow()
            time.sleep(0.1)
