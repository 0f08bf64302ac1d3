"""The scheduling cycle: which workload goes next, and whether it starts or waits.

Nothing here holds its caller up for more than a few milliseconds. Work that takes longer is paused
and taken up again in a later cycle, after the quick work that has come meanwhile.
"""

from collections.abc import Callable, Iterator

from controller.placement.neighbours import PlacedPod
from controller.placement.placer import Plan
from controller.placement.snapshot import Snapshot
from controller.scheduling import tries
from controller.scheduling.line import Hit, Line, Miss, Until
from controller.scheduling.queue import PendingQueue
from controller.scheduling.quotas import Quotas
from controller.scheduling.turns import is_slow
from controller.scheduling.workload import Admit, Wait, Workload
from dra_driver.api.reasons import NoFit, Reason
from dra_driver.steps import Job

CpuClock = Callable[[], float]

BUDGET_SECONDS = 0.004
LIMIT_SECONDS = 5.0
"""For one try, or one explanation, in a cluster of up to 1,000 nodes. It grows with larger ones."""


def cycle(
    queue: PendingQueue, snapshot: Snapshot, quotas: Quotas, cpu: CpuClock
) -> Iterator[Admit | Wait]:
    """Decides until nothing is due or the budget is spent. Act on each decision as it comes."""
    for _ in _rounds(cpu):
        # 1. Make those lines due whose inputs have changed, so that all compete for what is new.
        if not _wake(queue, snapshot, quotas, cpu):
            return
        # 2. Take the first of them.
        line = queue.to_try.first()
        if line is None:
            return
        # 3. Place its head in a fork of the snapshot. A long try is paused, and loses its turn.
        outcome, seconds = _try(line, queue, snapshot, quotas, cpu)
        workload = line.head
        match outcome:
            case Hit(plan):
                # 4. Book it before anything else is decided. The caller sees to the writes.
                _book(workload, plan, snapshot, quotas)
                queue.let_head_go(line)
                yield Admit(workload, plan, seconds)
            case Miss():
                # 5. Or park the line. The reason is worked out later, by `explain`.
                queue.park(line, outcome)
                yield Wait(seconds)


def explain(queue: PendingQueue, snapshot: Snapshot, cpu: CpuClock) -> Iterator[str]:
    """Works out for one budget why lines wait. Yields each pod that has something to be told."""
    for _ in _rounds(cpu):
        if (line := queue.to_explain.first()) is None:
            return
        job = line.explaining or Job(tries.explain_miss(line, queue, snapshot), cpu)
        line.explaining = job
        queue.to_explain.charge(line, job.advance(BUDGET_SECONDS))
        no_fit = job.result if job.done else _over_limit(job.seconds, snapshot)
        if job.done or no_fit:
            line.explaining = None
            queue.to_explain.discard(line)
        if no_fit:
            yield from queue.tell(line, no_fit)


def is_busy(queue: PendingQueue, snapshot: Snapshot) -> bool:
    """Whether the next cycle has work to do already."""
    return bool(queue.to_try or queue.waking or snapshot.changes)


def _rounds(cpu: CpuClock) -> Iterator[None]:
    """One round, and more for as long as the budget lasts."""
    deadline = cpu() + BUDGET_SECONDS
    yield
    while cpu() < deadline:
        yield


def _wake(queue: PendingQueue, snapshot: Snapshot, quotas: Quotas, cpu: CpuClock) -> bool:
    """Returns whether it has got through all the changes."""
    while queue.waking or snapshot.changes or quotas.eased:
        job = queue.waking or Job(queue.wake_for_changes(snapshot, quotas), cpu)
        job.advance(BUDGET_SECONDS)
        queue.waking = None if job.done else job
        if not job.done:
            return False
    return True


def _over_limit(seconds: float, snapshot: Snapshot) -> NoFit | None:
    limit = LIMIT_SECONDS * max(1, snapshot.node_count / 1000)
    text = f"placing it takes more than {limit:g} s of work; simplify its selectors and constraints"
    return NoFit(Reason.TOO_COSTLY, (text,)) if seconds > limit else None


def _try(
    line: Line, queue: PendingQueue, snapshot: Snapshot, quotas: Quotas, cpu: CpuClock
) -> tuple[Hit | Miss | None, float]:
    """Gives the line's try one slice. Returns its outcome if it has one yet, and its time so far."""
    if line.trying is None:
        queue.begin_try(line)
        line.trying = Job(tries.try_head(line, snapshot, quotas), cpu)
    job = line.trying
    seconds = job.advance(BUDGET_SECONDS)
    outcome = job.result if job.done else None
    if outcome is None and (no_fit := _over_limit(job.seconds, snapshot)):
        outcome = Miss(Until.NEVER, no_fit)
    # A namespace pays for slow tries and failed ones, and never for quick ones that start a pod.
    if is_slow(job):
        queue.to_try.charge(line, seconds)
    elif isinstance(outcome, Miss):
        queue.to_try.charge(line, job.seconds)
    return outcome, job.seconds


def _book(workload: Workload, plan: Plan | None, snapshot: Snapshot, quotas: Quotas) -> None:
    if workload.ask.charge:
        quotas.put(workload.key, workload.ask.charge)
    if plan:
        snapshot.add(plan)
        if workload.pod:
            snapshot.put_pod(workload.key, PlacedPod.of(workload.pod, plan.node.name))
