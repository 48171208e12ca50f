"""One row of a table: a workload in one pass under each runner, beside a plain copy of the same bytes."""

import math
from functools import partial

import torch

from . import runners
from .frontier import FRONTIER
from .gpu_lock import GPU
from .held_out import HELD_OUT
from .patterns import PATTERNS
from .pool import describe_failure
from .runners import run_pass
from .sweep import SWEEP
from .timing import synchronize, timer_for, when_memory_allows
from .workloads import YARDSTICK

TABLES = {"yardstick": YARDSTICK, "held_out": HELD_OUT, "sweep": SWEEP, "frontier": FRONTIER, "patterns": PATTERNS}


def nbytes(tensors):
    return sum(tensor.nbytes for tensor in tensors)


def least_bytes(workload, mode, args, outputs):
    """What the pass has to read and write."""
    moved = nbytes(args) + nbytes(outputs)
    if workload.moves:
        return min(workload.moves, moved)  # Tiny arguments hold less.
    if mode == "train":
        moved += nbytes(outputs) + nbytes(args[: workload.rereads]) + nbytes(a for a in args if a.requires_grad)
    return moved


def clones(tensors, dtype=None):
    if tensors is None:
        return None
    fresh = [t.detach().to(dtype if dtype and t.is_floating_point() else t.dtype, copy=True) for t in tensors]
    return [f.requires_grad_(t.requires_grad) for f, t in zip(fresh, tensors, strict=True)]


def worst_error(results, reference):
    """The largest relative error of any result. A NaN or a wrong shape is an infinite one."""

    def error(result, exact):
        if result.shape != exact.shape:
            return math.inf
        result = result.float() if result.itemsize == 1 else result.detach()  # Float8 has no arithmetic.
        return ((result - exact).norm() / exact.norm()).item()

    errors = [error(result, exact) for result, exact in zip(results, reference, strict=True)]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


class Row:
    """A job for the pool."""

    def __init__(self, part, name, mode, wanted, device):
        self.record = {"part": part, "name": name, "mode": mode}
        self._device, self._compiled = device, {}
        peers = runners.PEERS if part == "yardstick" else ("eager", "inductor")
        # Eager always runs, since its error is the measure of the others'.
        self._runners = [r for r in ("fuser", "backend", "ranges", *peers) if r == "eager" or r in wanted]
        if not self._workload.liger and "liger" in self._runners:
            self._runners.remove("liger")

    @property
    def _workload(self):
        return TABLES[self.record["part"]][self.record["name"]]

    def _inputs(self):
        """The same at every call. They are not kept between stages, since the card could not hold all rows'."""
        torch.manual_seed(0)
        workload, mode = self._workload, self.record["mode"]
        args = [arg.make(self._device) for arg in (workload.args if self._device == "cuda" else workload.shrunk_args())]
        if mode == "infer":
            args = [arg.detach() for arg in args]
        outputs = run_pass(workload.fn, args, None)
        cotangents = [torch.randn_like(output) for output in outputs] if mode == "train" else None
        return args, cotangents, least_bytes(workload, mode, args, outputs)

    def compile(self):
        args, cotangents, moved = when_memory_allows(self._inputs)
        cells = {}
        for runner in self._runners:
            try:
                cells[runner] = when_memory_allows(partial(self._first_call, runner, args, cotangents))
            except Exception:
                cells[runner] = {"failed": describe_failure()}
                self._compiled.pop(runner, None)
                synchronize(self._device)  # A fault on the card raises here, and ends the row.
        with GPU.held():
            errors = when_memory_allows(partial(self._errors, args, cotangents))
            torch.cuda.empty_cache()
        for runner, error in errors.items():
            cells[runner]["error"] = error
        if "fuser" in self._compiled:
            cells["fuser"]["segments"] = runners.our_segments(self._compiled["fuser"])
        if "ranges" in self._compiled and not runners.has_only_range_plans(self._compiled["ranges"]):
            if math.prod(args[0].shape[:-1]) > 1:
                cells["ranges"]["failed"] = "Dynamo has made its sizes static"
            else:  # A single row has no outer axis that could change.
                del cells["ranges"], self._compiled["ranges"]
        return {"shapes": [list(arg.shape) for arg in args], "bytes": moved, "runners": cells}

    def _first_call(self, runner, args, cotangents):
        workload = self._workload
        if runner == "eager":
            self._compiled[runner] = workload.fn
            return {}
        runners.warm_up(runner, self._device)
        torch.cuda.empty_cache()
        args, cotangents = clones(args), clones(cotangents)  # Liger overwrites both.

        def first_call():
            self._compiled[runner] = (
                workload.liger if runner == "liger" else runners.build(runner, workload.fn, workload.transposes)
            )
            run_pass(self._compiled[runner], args, cotangents)

        synchronize(self._device)
        seconds = GPU.seconds_of(first_call)
        synchronize(self._device)
        return {"first_call_s": seconds}

    def _errors(self, args, cotangents):
        """Random results have no reference: their error is None, unless they are not finite."""

        def results(runner):
            return run_pass(self._compiled[runner], clones(args), clones(cotangents))

        if self._workload.random:
            return {r: None if all(t.isfinite().all() for t in results(r)) else math.inf for r in self._compiled}
        exact = run_pass(self._workload.fn, clones(args, torch.float64), clones(cotangents, torch.float64))
        exact = [tensor.detach().double() for tensor in exact]
        return {runner: worst_error(results(runner), exact) for runner in self._compiled}

    def start_profiler(self):
        timer_for(self._device)

    def time_device(self):
        args, cotangents, moved = self._inputs()
        source = torch.randint(255, (moved // 2,), dtype=torch.uint8, device=self._device)
        steps = {"copy": partial(torch.empty_like(source).copy_, source)}
        for runner, fn in self._compiled.items():
            steps[runner] = partial(run_pass, fn, clones(args), clones(cotangents))
        # Whatever runs first in a row is sometimes a sixth slower. So all run twice, and each keeps its quicker turn.
        turns = timer_for(self._device)({(name, turn): step for turn in range(2) for name, step in steps.items()})
        cells = {name: min(turns[name, 0], turns[name, 1], key=lambda cell: cell["us"]) for name in steps}
        if "fuser" in cells and self._device == "cuda":
            names = [name for name, _ in cells["fuser"]["kernels"]]
            cells["fuser"]["foreign"] = runners.foreign_kernels(names, runners.our_segments(self._compiled["fuser"]))
        for cell in cells.values():
            cell["kernels"] = [[name[:100], us] for name, us in cell["kernels"]]
        return {"copy_us": cells.pop("copy")["us"], "runners": cells}
