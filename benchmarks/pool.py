"""Runs jobs in worker processes: they compile side by side, and are then timed one at a time on a quiet machine.

A job is a picklable object with a `record` dict and some of the methods in STAGES. Each method returns more of the
record. All stages of a job run in the same worker, so what it compiled stays in memory.
"""

import gc
import multiprocessing
import os
import tempfile
import time
import traceback
from collections import deque
from multiprocessing.connection import wait
from pathlib import Path

import torch

from .gpu_lock import GPU

# With whether the workers run it side by side. Once started, the profiler slows every launch, so it comes late.
STAGES = {"compile": True, "time_host": False, "start_profiler": True, "time_device": False}
_CACHES = ("THUNDER_FUSER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_TIMING_LIMIT = 60  # Seconds, after which a job counts as hung.


def merge(record, update):
    for key, value in update.items():
        if isinstance(value, dict) and isinstance(record.get(key), dict):
            merge(record[key], value)
        else:
            record[key] = value


def describe_failure():
    return traceback.format_exc(limit=-8)[-4000:]


def _serve(connection, folder, environment):
    home = tempfile.mkdtemp(dir=folder)
    os.environ.update(environment, **{variable: os.path.join(home, variable) for variable in _CACHES})
    GPU.path = Path(folder, "gpu.lock")
    torch.set_num_threads(1)
    jobs = {}
    while True:
        try:
            stage, number, job = connection.recv()
        except EOFError:
            os._exit(0)
        try:
            update = getattr(jobs.setdefault(number, job), stage)()
        except Exception:
            update = {"failed": describe_failure()}
        gc.collect()
        gc.freeze()  # Or each collection would take half a second.
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
        except RuntimeError:  # After a fault on the card, this process can launch nothing more.
            connection.send(({"failed": describe_failure(), **(update or {})}, False))
            os._exit(1)
        connection.send((update or {}, True))


class _Worker:
    def __init__(self, context, folder, environment):
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, folder, environment))
        self.process.start()
        theirs.close()
        self.jobs = []  # The numbers of those it has compiled, and that have not failed.
        self.running = self.deadline = None

    def begin(self, stage, number, job, limit):
        self.running, self.deadline = number, time.monotonic() + limit
        try:
            self.connection.send((stage, number, job))
        except OSError:  # It has died, which `reply` reports.
            self.deadline = 0

    def reply(self):
        """(update, whether the worker is still usable), or None if it is still at work."""
        try:
            if self.connection.poll():
                return self.connection.recv()
        except (EOFError, OSError):
            self.process.join(5)
            return {"failed": f"the worker died with exit code {self.process.exitcode}"}, False
        return ({"failed": "it took too long"}, False) if time.monotonic() > self.deadline else None


class Pool:
    """`on_update(job, stage)` is called after each stage of each job. A job that fails has "failed" in its record.

    Of the `size` workers, at most `most_busy` work at once. The `preloaded` modules are imported once for all.
    """

    def __init__(
        self,
        size,
        environment,
        on_update,
        *,
        round_seconds=60,
        compile_limit=240,
        reuse_workers=True,
        most_busy=None,
        preloaded=(),
    ):
        self._most_busy, self._context = (
            most_busy or size,
            multiprocessing.get_context("forkserver" if preloaded else "spawn"),
        )
        if preloaded:
            os.environ.update(environment)  # Torch reads some of it on import.
            self._context.set_forkserver_preload(list(preloaded))
        self._size, self._environment, self._on_update = size, environment, on_update
        self._round_seconds, self._compile_limit, self._reuses = round_seconds, compile_limit, reuse_workers
        self._workers = []

    def run(self, jobs):
        """Goes through all stages in rounds, so that a run that is cut off has figures to show."""
        self._jobs, self._waiting = jobs, deque(range(len(jobs)))
        with tempfile.TemporaryDirectory(prefix="benchmarks-", ignore_cleanup_errors=True) as folder:
            try:
                while self._waiting:
                    missing = min(self._size, len(self._waiting)) - len(self._workers)
                    self._workers += [_Worker(self._context, folder, self._environment) for _ in range(missing)]
                    self._run_round()
                    if not self._reuses:
                        self._close(self._workers)
            finally:
                self._close(self._workers)

    def _run_round(self):
        closing = time.monotonic() + self._round_seconds

        def next_waiting(worker):
            has_room = not worker.jobs or (self._reuses and time.monotonic() < closing)
            if not self._waiting or not has_room:
                return None
            worker.jobs.append(self._waiting.popleft())
            return worker.jobs[-1]

        for stage, side_by_side in STAGES.items():
            if stage == "compile":
                self._run_stage(stage, next_waiting, self._compile_limit)
                continue
            turns = sorted((n, worker) for worker in self._workers for n in worker.jobs)
            turns = [(n, worker) for n, worker in turns if hasattr(self._jobs[n], stage)]
            for group in [turns] if side_by_side else [[turn] for turn in turns]:
                queues = {worker: iter([n for n, owner in group if owner is worker]) for worker in self._workers}
                self._run_stage(stage, lambda worker, queues=queues: next(queues[worker], None), _TIMING_LIMIT)
        for worker in self._workers:
            worker.jobs.clear()

    def _run_stage(self, stage, next_job, limit):
        while True:
            busy = [worker for worker in self._workers if worker.running is not None]
            for worker in self._workers:
                if len(busy) < self._most_busy and worker.running is None and (number := next_job(worker)) is not None:
                    worker.begin(stage, number, self._jobs[number], limit)
                    busy.append(worker)
            if not busy:
                return
            wait([worker.connection for worker in busy], timeout=1)
            for worker in busy:
                if reply := worker.reply():
                    self._finish(worker, stage, *reply)

    def _finish(self, worker, stage, update, is_usable):
        number, worker.running = worker.running, None
        merge(self._jobs[number].record, update)
        if "failed" in update:
            worker.jobs.remove(number)
        if not is_usable:
            untimed = [n for n in worker.jobs if stage != "time_device" or n > number]
            self._waiting.extendleft(reversed(untimed))
            self._close([worker])
        self._on_update(self._jobs[number], stage)

    def _close(self, workers):
        self._workers = [worker for worker in self._workers if worker not in workers]
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.join(10)
            worker.connection.close()
