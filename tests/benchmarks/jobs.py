"""Jobs for the pool. They are apart from the tests, so that a worker imports little."""

import os
import time

from benchmarks.gpu_lock import GPU


def interval(seconds):
    started = time.time()
    time.sleep(seconds)
    return [started, time.time()]


class Job:
    def __init__(self, fault=None):
        self.record, self._fault = {}, fault

    def compile(self):
        if self._fault == "raises":
            raise ValueError("planted")
        self._compiled_by = os.getpid()
        with GPU.held(), GPU.held():
            locked = interval(0.1)
        return {"compile": interval(0.1), "locked": locked}

    def time_device(self):
        if self._fault == "dies":
            os._exit(7)
        return {"timed": interval(0.1), "same_process": self._compiled_by == os.getpid()}


class Hangs:
    def __init__(self):
        self.record = {}

    def compile(self):
        time.sleep(600)
