"""A cluster's upgrade, staged in memory: the server gains a resource, then moves it."""

import asyncio
import json

import pytest

from gpu_core.client import informer, resources
from gpu_core.client.client import Client
from gpu_core.client.errors import NotFoundError
from tests.support import make

pytestmark = pytest.mark.each_release


class Server:
    def __init__(self):
        self.served = {}
        self.restarted = asyncio.Event()

    def restart_with(self, **rule_by_version):
        self.served = rule_by_version
        self.restarted.set()
        self.restarted = asyncio.Event()

    async def request(self, method, path, **options):
        name = self.served.get(path.split("/")[3])
        if name is None:
            raise NotFoundError(404, "the server could not find the requested resource")
        return json.dumps(
            {"metadata": {"resourceVersion": "1"}, "items": [make.taint_rule(name)]}
        ).encode()

    async def lines(self, path, query, silence_seconds, accept):
        await self.request("GET", path)
        await self.restarted.wait()
        for line in ():
            yield line


async def test_taint_rules_are_followed_at_the_newest_version_that_is_served(monkeypatch):
    monkeypatch.setattr(informer, "_LOOK_AGAIN_SECONDS", 0.01)
    server = Server()
    rules = informer.OptionalInformer(Client(server), resources.TAINT_RULES)
    task = asyncio.create_task(rules.run())
    async with asyncio.timeout(30):
        await rules.synced.wait()
        for served, expected in (
            ({"v1alpha3": "alpha"}, ["alpha"]),
            ({"v1beta2": "beta", "v1": "stable"}, ["stable"]),
            ({}, []),
        ):
            server.restart_with(**served)
            while list(rules.items) != expected:
                assert not task.done(), task.exception()
                await asyncio.sleep(0.01)
    task.cancel()
