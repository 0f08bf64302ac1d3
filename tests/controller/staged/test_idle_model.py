"""The model behind the benchmarks of idle GPUs. Its pods' spells are seeded, and nothing is timed."""

import pytest

from benchmarks.idling import spells
from benchmarks.idling.notebooks import WEEK_SECONDS, SetUp, Week
from benchmarks.idling.plugin import COPY_SECONDS
from kubectl_gpu.commands.simulate.timed import GRACE_SECONDS

SECONDS = 3 * 3600


def test_the_spells_fit_the_trace():
    found = spells.figures(1, 16, WEEK_SECONDS)
    for model, traced in zip(found, spells.TRACED, strict=True):
        assert model == pytest.approx(traced, rel=0.06)


def test_others_use_idle_time_and_no_notebook_loses_its_state():
    week = Week(SetUp(10, suspends_notebooks=True), SECONDS).run()
    assert 0.9 < week.used_seconds / week.beyond_seconds < 1
    evicted = (job for job in week.outcome.jobs if week.tally.evictions[job.name])
    assert {job.row.namespace for job in evicted} == {"batch"}
    assert max(week.wakings) == pytest.approx(GRACE_SECONDS + COPY_SECONDS)


def test_suspended_batch_pods_lose_nothing_and_run_for_their_own_time():
    week = Week(SetUp(10, suspends_notebooks=True, suspends_batch=True), SECONDS).run()
    assert week.tally.suspensions.keys() == {"Idle", "Preempted"}
    assert not week.outcome.evictions
    done = [job for job in week.outcome.jobs if job.is_done]
    assert [job.ran_seconds for job in done] == pytest.approx([job.row.seconds for job in done])
