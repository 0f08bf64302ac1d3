"""Checks the tree that budgets make, so that the accounts only ever see a sound one.

A team whose terms cannot be known is *halted:* it has a `problem`, so it starts nothing and loses nothing.
Anything else could pass a limit, or reclaim pods on the strength of a mistake.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from controller.scheduler.quota.teams import Fault, Team, gpus_text
from gpu_core.api.budget import KIND, MAX_LEVELS, Accepted, quantity_of

_MEMORY = "memory"


def _amounts(memory: int, gpus: Mapping[str, int]) -> Counter[str]:
    """By the field's name."""
    return Counter({_MEMORY: memory} | {f"gpus.{name}": parts for name, parts in gpus.items()})


def _guarantee(teams: Iterable[Team]) -> Counter[str]:
    total = Counter[str]()
    for team in teams:
        total.update(_amounts(team.guaranteed, team.guaranteed_gpus))
    return total


def accepted_of(team: Team) -> Accepted:
    return Accepted(
        parent=team.parent, memory_bytes=team.guaranteed, gpu_millionths=dict(team.guaranteed_gpus)
    )


def _halted(team: Team, reason: str, text: str) -> Team:
    """Its own first fault is the one that is told."""
    if team.problem:
        return team
    problem = f"{KIND} {team.name}: {text}"
    fault = Fault(reason, problem)
    return replace(team, guaranteed=0, guaranteed_gpus={}, problem=problem, fault=fault)


def _cut_loose_ends(teams: dict[str, Team]) -> None:
    """Makes roots of the teams whose parent is missing, and of all that are in a loop."""
    seen: set[str] = set()
    for name in list(teams):
        trail = []
        while name and name not in seen:
            seen.add(name)
            trail.append(name)
            if (parent := teams[name].parent) and parent not in teams:
                text = f"spec.parent: there is no {KIND} {parent}; create it, or correct the name"
                teams[name] = replace(_halted(teams[name], "MissingParent", text), parent="")
            name = teams[name].parent
        loop = trail[trail.index(name) :] if name in trail else []
        for at, member in enumerate(loop):
            chain = " > ".join([*loop[at:], *loop[:at], member][: MAX_LEVELS + 1])
            text = f"spec.parent: makes a loop ({chain}); take the parent out of one of these"
            teams[member] = replace(_halted(teams[member], "Loop", text), parent="")


def _by_level(teams: dict[str, Team]) -> tuple[list[str], dict[str, list[str]]]:
    """The names, parents first, and each one's children. What is too deep hangs from the last level."""
    children: dict[str, list[str]] = {}
    for team in teams.values():
        children.setdefault(team.parent, []).append(team.name)
    order = list(children.get("", ()))
    levels = dict.fromkeys(order, 1)
    for name in order:
        for child in children.get(name, ()):
            levels[child] = levels[name] + 1
            order.append(child)
            if levels[child] > MAX_LEVELS:
                text = (
                    f"spec.parent: puts it on level {levels[child]}, and the most is {MAX_LEVELS}; "
                    "give it a parent that is higher up"
                )
                # What it has still counts against the limits above it.
                last = name if levels[name] == MAX_LEVELS else teams[name].parent
                teams[child] = replace(_halted(teams[child], "TooDeep", text), parent=last)
    return order, children


def _excess(parent: Team, children: Iterable[Team], *, adds_up: bool) -> str | None:
    """What is wrong with the children's guarantees together, in words that name none of them."""
    kind, most = "guaranteed", _guarantee([parent])
    if adds_up:
        kind, most = "limit", _amounts(parent.limit or 0, parent.gpu_limits)
        if parent.limit is None:
            del most[_MEMORY]
    for field, total in sorted(_guarantee(children).items()):
        if total > most[field] and (field in most or not adds_up):
            as_text = quantity_of if field == _MEMORY else gpus_text
            return (
                f"spec.guaranteed.{field} adds up to {as_text(total)} over the children of {KIND} "
                f"{parent.name}, whose spec.{kind}.{field} is {as_text(most[field])}; "
                "lower theirs, or raise that"
            )
    return None


def _accepted_guarantee(team: Team, accepted: Mapping[str, Accepted]) -> Counter[str]:
    """What it last had under its present parent."""
    last = accepted.get(team.name)
    if last is None or last.parent != team.parent:
        return Counter()
    return _amounts(last.memory_bytes, last.gpu_millionths)


def _check_family(
    teams: dict[str, Team],
    name: str,
    children: Collection[str],
    accepted: Mapping[str, Accepted],
    *,
    adds_up: bool,
) -> None:
    """Halts the children that have asked for more, or the whole family if it is the parent that has less."""
    parent = teams[name]
    if text := _excess(parent, (teams[child] for child in children), adds_up=adds_up):
        modest = {
            child
            for child in children
            if _guarantee([teams[child]]) <= _accepted_guarantee(teams[child], accepted)
        }
        has_shrunk = _excess(parent, (teams[child] for child in modest), adds_up=adds_up)
        for member in (name, *children) if has_shrunk else set(children) - modest:
            teams[member] = _halted(teams[member], "OverGuaranteed", text)
        if has_shrunk:
            return
        teams[name] = replace(parent, fault=Fault("OverGuaranteed", f"{KIND} {name}: {text}"))
    if adds_up:
        total = _guarantee(teams[child] for child in children)
        # A halted child's pods still count for the parent, and must not crowd out its siblings'.
        for child in (child for child in children if teams[child].problem):
            total.update(_accepted_guarantee(teams[child], accepted))
        memory = total.pop(_MEMORY, 0)
        gpus = {field.partition(".")[2]: parts for field, parts in total.items() if parts}
        teams[name] = replace(teams[name], guaranteed=memory, guaranteed_gpus=gpus)


def checked(
    written: Iterable[Team], without_guarantee: Collection[str], accepted: Mapping[str, Accepted]
) -> dict[str, Team]:
    """The teams by name, as a forest in which no parent is guaranteed less than its children.

    A parent that states no guarantee has the sum of theirs. `accepted` has each budget's terms when
    it was last sound, by which the one whose change has made a fault is told from its siblings.
    """
    teams = {team.name: team for team in written}
    _cut_loose_ends(teams)
    order, children = _by_level(teams)
    for name in reversed(order):
        if name in children and not teams[name].problem:
            _check_family(teams, name, children[name], accepted, adds_up=name in without_guarantee)
    causes: dict[str, str] = {}
    for name in order:
        team = teams[name]
        if cause := causes.get(team.parent):
            text = f"spec.parent: {KIND} {cause} above it is not valid; mend that one"
            teams[name] = _halted(team, "InvalidParent", text)
        if cause or team.problem:
            causes[name] = cause or name
    return teams
