"""Decides for each call whether a whole launcher runs it, whether it is recorded, or whether it goes step by step."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch.autograd import profiler as torch_profiler

from ..debug_options import Options, current, debug_entries
from ..program.seeds import are_keys_tensors
from ..runtime import torch_calls
from ..runtime.named_plan import is_watched
from ..runtime.plan import records_nvtx
from .guard import Guard
from .listing import Listing
from .record import Record, run_and_record
from .writer import Launcher, write_launcher

_MAX_LAUNCHERS = 4  # Each is for other layouts of the inputs, or for other options.
_current_device = torch_calls.device_getter()
_dispatch_modes = torch._C._len_torch_dispatch_stack


class _Recorded:
    def __init__(self, record: Record, guard: Guard, options: Options) -> None:
        assert record.device is not None
        self.guard, self.options, self._record = guard, options, record
        self.gpu = record.device.index if record.device.type == "cuda" else None
        # In a CUDA graph, a key for random numbers is a tensor where it was a number.
        self.takes_numbers = any(None in launched.fusion.plan.layouts for launched in record.launches)

    @cached_property
    def launch(self) -> Launcher:
        """It is written only once a second call has passed the guard."""
        return write_launcher(self._record, self.guard)


class Launchers:
    """Those of one forward or backward. `debug` is the compiled function's `DebugOptions`, if it has any."""

    def __init__(self, listing: Callable[[], Listing], debug: Any) -> None:
        self._make_listing, self._debug = listing, debug
        self._recorded: tuple[_Recorded, ...] = ()
        self._misses = 0

    @cached_property
    def _listing(self) -> Listing:
        return self._make_listing()

    def find(self, args: list[Any]) -> Callable[[], list[Any]] | None:
        """A function that empties `args` and returns the outputs, or None if the caller has to run the steps.

        That is so wherever something has to see each step, such as a debug option, a profiler or a dispatch mode.
        """
        if torch_profiler._is_profiler_enabled or _dispatch_modes() or debug_entries(self._debug) is not None:
            return None
        options = current()
        for recorded in self._recorded:
            if recorded.options is options and (addresses := recorded.guard.addresses(args)) is not None:
                if recorded.gpu is not None and (
                    _current_device() != recorded.gpu or (recorded.takes_numbers and are_keys_tensors())
                ):
                    return None
                return partial(recorded.launch, args, addresses)
        if not _may_record(options):
            return None
        self._misses += 1
        # The layouts may never settle, so after the first few misses the gaps between recordings double.
        if self._misses > _MAX_LAUNCHERS and self._misses.bit_count() != 1:
            return None
        return partial(self._record, args, options)

    def _record(self, args: list[Any], options: Options) -> list[Any]:
        guard = Guard(args)
        outputs, record = run_and_record(self._listing, args)
        if record.is_repeatable and record.device and guard.positions and guard.complete(record):
            self._recorded = (_Recorded(record, guard, options), *self._recorded)[:_MAX_LAUNCHERS]
        return outputs


def _may_record(options: Options) -> bool:
    is_observed = options.dump or is_watched(options) or records_nvtx(options) or "kernel_profile" in options.enable
    is_for_graph = torch.cuda.is_initialized() and are_keys_tensors()
    return not (is_observed or is_for_graph or "whole_launcher" in options.disable)
