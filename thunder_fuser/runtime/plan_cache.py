"""The process-wide cache of plans. Its key is a graph's structure, so the equal layers of a model are planned once."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from ..ir import OPS, Graph, Node
from ..ir.printer import format_graph
from ..scheduling import schedulers
from ..scheduling.size_ranges import SizeRange
from . import kernels, torch_calls
from .plan import Plan, PlanRequest, RangePlan, records_nvtx

P = TypeVar("P", Plan, RangePlan)

MAX_PLANS = 512  # A model has a few dozen distinct fusions. A fusion keeps the plans that it uses even if these go.
_MAX_PLANS_IN_A_RANGE = 16  # Guards that the compiler adds may divide a range, but seldom more than once.


class _Entry:
    def __init__(self) -> None:
        self.plans: deque[Any] = deque(maxlen=_MAX_PLANS_IN_A_RANGE)
        self.lock = threading.RLock()  # It is held while planning, so that other threads wait for the result.


_entries: OrderedDict[Hashable, _Entry] = OrderedDict()  # The least recently used comes first.
_entries_lock = threading.Lock()


def get(request: PlanRequest, make: Callable[[], Plan]) -> tuple[Plan, bool]:
    """The plan for `request`, and whether this call had to `make` it. A failure is not cached."""
    return _get(request, (format_graph(request.graph), request.layouts), lambda plan: True, make)


def get_for_range(request: PlanRequest, size_range: SizeRange, make: Callable[[], RangePlan]) -> tuple[Plan, bool]:
    """As `get`, for a graph whose sizes change. Only the plan for the range is kept."""
    assert request.graph.template is not None
    values, key = size_range.values, (format_graph(request.graph.template), len(request.graph.sizes), size_range.key)
    plan, is_new = _get(request, key, lambda plan: plan.size_range.guards.hold(values), make)
    return plan.at(values), is_new


def _get(request: PlanRequest, call: Hashable, fits: Callable[[P], bool], make: Callable[[], P]) -> tuple[P, bool]:
    if "kernel_reuse" in request.options.disable:
        return make(), True
    key = call, _key(request)
    with _entries_lock:
        entry = _entries.setdefault(key, _Entry())
        _entries.move_to_end(key)
        if len(_entries) > MAX_PLANS:
            _entries.popitem(last=False)
    with entry.lock:
        if (plan := next(filter(fits, entry.plans), None)) is not None:
            return plan, False
        entry.plans.append(plan := make())
        return plan, True


def clear() -> None:
    """Forgets every plan. Code that patches the compiler in a running process needs this."""
    with _entries_lock:
        _entries.clear()


def _key(request: PlanRequest) -> Hashable:
    """All else that decides a plan. The emulator's card is in `target`, and its thread order is read at launch."""
    return (
        _shared_constants(request.graph),
        request.device,
        request.target,
        request.options,
        repr(request.overrides),  # Unlike a comparison, this tells True from 1.
        # Nothing can be timed during graph capture, and a plan that was not tuned must not pass for one that was.
        request.autotunes and torch_calls.is_capturing(request.device),
        records_nvtx(request.options),
        kernels.line_info_folder(request.options),
        # Extensions add to these two tables.
        tuple(OPS.items()),
        tuple(schedulers.SCHEDULERS.items()),
    )


def _shared_constants(graph: Graph) -> tuple[int, ...]:
    """Numbers each use of a constant by its node, which the printed graph does not show.

    `build(c, c)` returns one tensor twice, while `build(c, d)` returns two, even if `c` and `d` print the same.
    """
    numbers: dict[Node, int] = {}
    uses = [*(arg for node in graph.nodes for arg in node.args), *graph.outputs]
    return tuple(numbers.setdefault(node, len(numbers)) for node in uses if node.op == "constant")


def _replace_locks() -> None:
    """The threads that held these locks do not exist in a forked child, so they would never release them."""
    global _entries_lock
    _entries_lock = threading.Lock()
    for entry in _entries.values():
        entry.lock = threading.RLock()


os.register_at_fork(after_in_child=_replace_locks)
