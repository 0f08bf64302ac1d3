"""A thread that runs for the length of a `with` block."""

import threading


class Background(threading.Thread):
    """Its `run` ends when `stopping` is set. If it ends sooner, the test fails."""

    def __init__(self, join_seconds):
        super().__init__(daemon=True)
        self.stopping = threading.Event()
        self._join_seconds = join_seconds

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        assert self.is_alive()
        self.stopping.set()
        self.join(self._join_seconds)
