"""While workers compile side by side, this gives the card to one at a time for autotuning and for large references."""

import contextlib
import fcntl
import functools
import time


class GpuLock:
    def __init__(self):
        self.path = None  # Set in each worker.
        self.waited = 0.0  # Seconds, which are no part of anyone's compile time.
        self._held = False

    @contextlib.contextmanager
    def held(self):
        if self._held or self.path is None:
            yield
            return
        with open(self.path, "a") as file:  # The system unlocks it if this process dies.
            started = time.perf_counter()
            fcntl.flock(file, fcntl.LOCK_EX)
            self.waited += time.perf_counter() - started
            self._held = True
            try:
                yield
            finally:
                self._held = False
                fcntl.flock(file, fcntl.LOCK_UN)

    def seconds_of(self, call):
        """The wall time of `call`, less its waits for this lock."""
        started, waited = time.perf_counter(), self.waited
        call()
        return time.perf_counter() - started - (self.waited - waited)


GPU = GpuLock()


@functools.cache
def guard_inductor_autotuning():
    from torch._inductor.runtime.benchmarking import benchmarker

    benchmarker.benchmark_gpu = GPU.held()(benchmarker.benchmark_gpu)
