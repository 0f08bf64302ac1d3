"""Plays Kubernetes' Job controller on the stage."""

import math

TRACKING = "batch.kubernetes.io/job-tracking"
_FIRST_RETRY_SECONDS = 10


class StagedJob:
    """It counts only pods that have its finalizer, and waits twice as long after each failure."""

    def __init__(
        self, life, app, namespace, *, seconds=math.inf, fails=False, parallelism=1, **recipe
    ):
        """Each pod runs for `seconds`. The rest is as for `Life.add`."""
        self._life, self._app, self._namespace = life, app, namespace
        self._seconds, self._fails, self._parallelism = seconds, fails, parallelism
        self._completions = recipe.pop("completions", math.inf)
        self._backoff_limit = recipe.pop("backoff_limit", 6)
        self._recipe = recipe | {"kind": "Job", "finalizers": [TRACKING]}
        self._started_at, self._retry_at = {}, 0
        self.succeeded = self.failed = 0
        self.deleted_and_counted = []
        """The pods that were deleted, and so counted as failed or even as done."""
        life.jobs[app] = self
        self.tick()

    def note_deletion(self, pod):
        if TRACKING in pod["metadata"]["finalizers"]:
            self.deleted_and_counted.append(pod)

    def tick(self):
        life = self._life
        now, pods = life.stage.loop.time(), life.pods(self._app)
        if self.failed <= self._backoff_limit and now >= self._retry_at:
            wanted = min(self._parallelism, self._completions - self.succeeded)
            life.add(self._app, self._namespace, wanted - len(pods), **self._recipe)
        for key, pod in life.pods(self._app, running=True).items():
            if now >= self._started_at.setdefault(key, now) + self._seconds:
                life.finish(key, "Failed" if self._fails else "Succeeded")
                if TRACKING in pod["metadata"]["finalizers"]:
                    self._count(now)
                if not self._fails:
                    life.api.delete("pods", key)  # or a long Job would slow every tick

    def _count(self, now):
        if self._fails:
            self._retry_at = now + _FIRST_RETRY_SECONDS * 2**self.failed
            self.failed += 1
        else:
            self.succeeded += 1
