"""An API server in memory, behind the client's transport. It serves only to stage races and timers.

It keeps versions, watches and the three kinds of patch that the controller sends. It validates
nothing, and there is no scheduler: a test binds pods itself.
"""

import asyncio
import copy
import itertools
import json
import re
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from gpu_core.client.errors import UnavailableError, error_for

_PATH = re.compile(
    r"/apis?(?:/[^/]+)?/v1\w*(?:/namespaces/([^/]+)(?=/))?/([^/]+)(?:/([^/]+))?(?:/(\w+))?"
)
_MERGE_KEYS = {"conditions": "type", "resourceClaimStatuses": "name", "reservedFor": "uid"}
START = datetime(2026, 1, 1, tzinfo=UTC)


@dataclass
class Write:
    method: str
    plural: str
    key: str
    subresource: str
    body: object
    is_dry_run: bool = False

    def has(self, text):
        return text in json.dumps(self.body)


def _merged(target, patch, strategic, field=None):
    if strategic and field in _MERGE_KEYS and patch:
        key = _MERGE_KEYS[field]
        entries = {entry[key]: entry for entry in target or ()}
        return list((entries | {e[key]: entries.get(e[key], {}) | e for e in patch}).values())
    if strategic and field == "finalizers":
        return list(dict.fromkeys([*(target or ()), *patch]))
    if not isinstance(patch, dict):
        return patch
    result = dict(target or {})
    for name, value in patch.items():
        if name.startswith("$deleteFromPrimitiveList/"):
            listed = name.partition("/")[2]
            result[listed] = [entry for entry in result.get(listed, ()) if entry not in value]
        elif value is None:
            result.pop(name, None)
        else:
            result[name] = _merged(result.get(name), value, strategic, name)
    return result


def _json_patched(item, steps):
    item = copy.deepcopy(item)
    for step in steps:
        *path, last = (int(p) if p.isdigit() else p for p in step["path"].split("/")[1:])
        try:
            parent = item
            for part in path:
                parent = parent[part]
            if step["op"] == "test" and parent[last] != step["value"]:
                raise LookupError(last)
            if step["op"] == "remove":
                del parent[last]
        except LookupError as error:
            raise error_for(422, "the patch does not apply") from error
        if step["op"] == "add" and last == "-":
            parent.append(step["value"])
        elif step["op"] == "add":
            parent[last] = step["value"]
    return item


def encode(item):
    """A string "RAW:..." stands for JSON that Python cannot write itself."""
    text = json.dumps(item, separators=(",", ":"))
    return re.sub(r'"RAW:((?:[^"\\]|\\.)*)"', lambda m: json.loads(f'"{m[1]}"'), text).encode()


class MemoryApi:
    def __init__(self):
        self.objects = defaultdict(dict)
        self.version = 1
        self.writes = []
        self.before_write = None
        """An async function of a Write. It may wait, or raise to refuse the write."""
        self.end_pod = lambda key, grace_seconds: self.delete("pods", key)
        """For a pod that is evicted or deleted. The grace period is None unless one is given."""
        self.check_eviction = lambda key: None
        """It may raise to refuse an eviction, or its dry run."""
        self._history = []
        self._watches = []
        self._serials = itertools.count()

    def put(self, plural, item):
        item = copy.deepcopy(item)
        meta = item["metadata"]
        key = "/".join(filter(None, (meta.get("namespace"), meta["name"])))
        serial = next(self._serials)
        meta.setdefault("uid", f"uid-{serial}")
        meta.setdefault("creationTimestamp", (START + timedelta(seconds=serial)).isoformat())
        kind = "MODIFIED" if key in self.objects[plural] else "ADDED"
        self.objects[plural][key] = item
        self._announce(plural, kind, item)
        return item

    def patch(self, plural, key, body):
        return self.put(plural, _merged(self.objects[plural][key], body, strategic=True))

    def delete(self, plural, key):
        self._announce(plural, "DELETED", self.objects[plural].pop(key))

    def restore(self, objects, version):
        """Goes back to a backup, which breaks every watch."""
        self.objects, self.version, self._history = objects, version, []
        self.break_watches(UnavailableError("the connection broke"))

    def break_watches(self, error):
        for _, events in self._watches:
            events.put_nowait(error)

    def _announce(self, plural, kind, item):
        self.version += 1
        item["metadata"]["resourceVersion"] = str(self.version)
        event = (self.version, encode({"type": kind, "object": item}))
        self._history.append((plural, event))
        for watched, events in self._watches:
            if watched == plural:
                events.put_nowait(event)

    async def lines(self, path, query, silence_seconds, accept):
        plural, since = _PATH.fullmatch(path)[2], int(query["resourceVersion"])
        watch = (plural, asyncio.Queue())
        for changed, event in self._history:
            if changed == plural:
                watch[1].put_nowait(event)
        self._watches.append(watch)
        try:
            while True:
                event = await watch[1].get()
                if isinstance(event, Exception):
                    raise event
                if event[0] > since:
                    yield event[1]
        finally:
            self._watches.remove(watch)

    async def request(self, method, path, *, query=None, body=None, content_type="", **_):
        namespace, plural, name, subresource = _PATH.fullmatch(path).groups("")
        key = f"{namespace}/{name}" if namespace else name
        is_dry_run = (query or {}).get("dryRun") == "All"
        await asyncio.sleep(0.001)
        if method == "GET" and not name:
            items = list(self.objects[plural].values())
            return encode({"metadata": {"resourceVersion": str(self.version)}, "items": items})
        if method != "GET":
            write = Write(method, plural, key, subresource, body, is_dry_run)
            self.writes.append(write)
            if self.before_write:
                await self.before_write(write)
        if method == "POST" and not name:
            if prefix := body["metadata"].get("generateName"):
                now = START + timedelta(seconds=asyncio.get_running_loop().time())
                made = {"name": f"{prefix}{self.version}", "creationTimestamp": now.isoformat()}
                body = body | {"metadata": body["metadata"] | made}
            return encode(self.put(plural, body))
        if (item := self.objects[plural].get(key)) is None:
            raise error_for(404, f"{key} not found")
        return encode(self._changed(item, write, content_type) if method != "GET" else item)

    def _changed(self, item, write, content_type):
        method, plural, key, body = write.method, write.plural, write.key, write.body
        if write.subresource == "eviction":
            self.check_eviction(key)
            if not body["deleteOptions"]["dryRun"]:
                self.end_pod(key, body["deleteOptions"].get("gracePeriodSeconds"))
        elif method == "DELETE" and plural == "pods":
            self.end_pod(key, body.get("gracePeriodSeconds"))
        elif method == "DELETE":
            self.delete(plural, key)
        elif method == "PATCH":
            item = self._patched(item, body, content_type)
            if not write.is_dry_run:
                item = self.put(plural, item)
        return item

    def _patched(self, item, body, content_type):
        if "json-patch" in content_type:
            return _json_patched(item, body)
        for field in ("resourceVersion", "uid"):
            if body.get("metadata", {}).get(field) not in (None, item["metadata"][field]):
                raise error_for(409, "the object has been modified")
        patched = _merged(item, body, strategic="strategic" in content_type)
        before, after = (set(found["metadata"].get("finalizers", ())) for found in (item, patched))
        if after - before and "deletionTimestamp" in item["metadata"]:
            raise error_for(422, "no new finalizers can be added if the object is being deleted")
        return patched
