"""Gangs with a topology on random clusters, judged by trying every way to place them."""

import itertools
import random
from collections import Counter
from typing import NamedTuple

import pytest

from tests.support import make
from tests.support.seeds import team_seeds

RACK = "rack"
CPUS = 8


class Size(NamedTuple):
    gpus: int
    cpus: int


class Case:
    """Some nodes lack the label. Of the pods that run, those of `low` priority may be evicted."""

    def __init__(self, stage, life, chance, low=0.0):
        self.life, self.racks, self.free, self.at_best = life, {}, {}, {}
        for rack in ["a", "b", "c", "d", None][chance.randrange(3) :]:
            for number in range(chance.randint(1, 3)):
                name, gpus = f"{rack or 'x'}{number}", chance.randint(1, 7)
                stage.node(name, f"t4:{gpus}", {RACK: rack} if rack else {}, cpu=str(CPUS))
                sizes = [Size(1, chance.randint(0, 1)) for _ in range(chance.randint(0, gpus))]
                kept = []
                for size in sizes[: chance.randint(0, gpus) if not low else gpus]:
                    is_low = chance.random() < low
                    life.add("other", nodeName=name, cpu=str(size.cpus), priority=-int(is_low))
                    kept.append((size, is_low))
                self.racks[name] = rack
                self.free[name] = _left(gpus, [size for size, _ in kept])
                self.at_best[name] = _left(gpus, [size for size, is_low in kept if not is_low])
        stage.lead()
        life.run(2)

    def submit(self, sizes, key):
        notes = {"gang-size": str(len(sizes)), key: RACK}
        for size in sizes:
            self.life.add("job", request={"count": size.gpus}, cpu=str(size.cpus), notes=notes)

    def holds(self, room, racks, sizes):
        return _fits([left for name, left in room.items() if self.racks[name] in racks], sizes)

    def holding(self, room, sizes):
        return [rack for rack in "abcd" if self.holds(room, [rack], sizes)]

    def used(self):
        pods = self.life.pods("job", running=True).values()
        return Counter(self.racks[pod["spec"]["nodeName"]] for pod in pods)


def _left(gpus, sizes):
    return Size(gpus - len(sizes), CPUS - sum(size.cpus for size in sizes))


def _fits(room, sizes):
    if not sizes:
        return True
    for position, left in enumerate(room):
        after = Size(left.gpus - sizes[0].gpus, left.cpus - sizes[0].cpus)
        if min(after) >= 0 and _fits([*room[:position], after, *room[position + 1 :]], sizes[1:]):
            return True
    return False


def _sizes(chance, kinds):
    choices = [Size(chance.randint(1, 3), chance.randint(0, 3)) for _ in range(kinds)]
    return [chance.choice(choices) for _ in range(chance.randint(2, 5))]


@pytest.mark.parametrize("seed", team_seeds(30))
def test_a_gang_starts_in_the_fullest_rack_that_holds_it_whenever_one_does(stage, life, seed):
    chance = random.Random(seed)
    case, sizes = Case(stage, life, chance), _sizes(chance, chance.randint(1, 3))
    case.submit(sizes, "topology")
    life.run(3)
    free_gpus = Counter()
    for name, left in case.free.items():
        free_gpus[case.racks[name]] += left.gpus
    fullest = min(case.holding(case.free, sizes), key=free_gpus.get, default=None)
    assert case.used() == ({fullest: len(sizes)} if fullest else {})


@pytest.mark.parametrize("seed", team_seeds(20))
def test_room_is_made_whenever_one_rack_could_hold_the_gang_and_only_then(stage, life, seed):
    chance = random.Random(seed)
    case, sizes = Case(stage, life, chance, low=0.7), _sizes(chance, chance.randint(1, 3))
    case.submit(sizes, "topology")
    life.run(6)
    possible = case.holding(case.free, sizes) or case.holding(case.at_best, sizes)
    assert case.used() in ([{rack: len(sizes)} for rack in possible] or [{}])
    assert bool(life.evicted) == bool(possible and not case.holding(case.free, sizes))


@pytest.mark.parametrize("seed", team_seeds(20))
def test_like_members_take_the_fewest_preferred_racks(stage, life, seed):
    chance = random.Random(seed)
    case = Case(stage, life, chance)
    sizes = _sizes(chance, 1) * 2
    case.submit(sizes, "preferred-topology")
    life.run(3)
    enough = (
        count
        for count in range(1, 5)
        for racks in itertools.combinations("abcd", count)
        if case.holds(case.free, racks, sizes)
    )
    if fewest := next(enough, None):
        assert (len(case.used()), case.used().total()) == (fewest, len(sizes))
    else:
        fits = case.holds(case.free, [*"abcd", None], sizes)
        assert case.used().total() == (len(sizes) if fits else 0)


@pytest.mark.parametrize("seed", team_seeds(10))
def test_shares_are_counted_by_their_threads_and_their_memory(stage, life, seed):
    chance, room = random.Random(seed), Counter()
    percent, size = chance.choice([20, 30, 45]), chance.randint(3, 9)
    for rack, number in itertools.product("abc", range(2)):
        stage.node(f"{rack}{number}", "h100:1", {RACK: rack})
        taken = chance.choice([10, 40, 70])
        life.add("other", nodeName=f"{rack}{number}", spec=make.mps(taken, "1Gi"))
        room[rack] += min((100 - taken) // percent, 3)
    stage.lead()
    life.run(2)
    notes = {"gang-size": str(size), "topology": RACK}
    life.add("job", replicas=size, spec=make.mps(percent, "24Gi"), notes=notes)
    life.run(3)
    used = Counter(pod["spec"]["nodeName"][0] for pod in life.pods("job", running=True).values())
    assert used in ([{rack: size} for rack in room if room[rack] >= size] or [{}])
