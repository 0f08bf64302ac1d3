"""Which seeds the teams' property tests run."""

import os


def team_seeds(default, times=1):
    """TEAM_SEEDS is their number, or a range such as 200..300."""
    first, _, last = os.environ.get("TEAM_SEEDS", str(default)).rpartition("..")
    return range(times * int(first or 0), times * int(last))
