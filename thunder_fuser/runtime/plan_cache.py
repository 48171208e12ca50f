"""The process-wide cache of plans. Its key is a graph's structure, so the equal layers of a model are planned once."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable

from .. import source
from ..ir import OPS
from ..scheduling import schedulers
from . import kernels
from .plan import Draft, Plan, PlanRequest, RangePlan, records_nvtx

MAX_PLANS = 512  # A model has a few dozen distinct fusions. A fusion keeps the plans that it uses even if these go.
MAX_PLANS_IN_A_RANGE = 16  # Guards that the compiler adds may divide a range, but seldom more than once.


class _Entry:
    def __init__(self) -> None:
        self.plans: deque[Plan | RangePlan] = deque(maxlen=MAX_PLANS_IN_A_RANGE)
        self.draft: Draft | None = None  # It was made for a call that is only foreseen.
        self.lock = threading.RLock()  # It is held while planning, so that other threads wait for the result.


_entries: OrderedDict[Hashable, _Entry] = OrderedDict()  # The least recently used comes first.
_entries_lock = threading.Lock()


def get(request: PlanRequest, make: Callable[[Draft | None], Plan | RangePlan]) -> tuple[Plan, bool]:
    """The plan for `request`, and whether this call had to `make` it, from any draft. A failure is not cached.

    If the graph's sizes change, only the plan for the range is kept.
    """
    entry = _Entry() if "kernel_reuse" in request.options.disable else _entry(request)
    with entry.lock:
        plan = next(filter(request.fits, entry.plans), None)
        is_new = plan is None
        if plan is None:
            try:
                entry.plans.append(plan := make(entry.draft if entry.draft and request.fits(entry.draft) else None))
            finally:
                entry.draft = None
    return plan.at(request.values) if isinstance(plan, RangePlan) else plan, is_new


def peek(request: PlanRequest) -> Plan | RangePlan | Draft | None:
    """It waits for no other thread, so one that is planning may call it."""
    entry = _entries.get(_key(request))
    known = (*entry.plans.copy(), entry.draft) if entry else ()
    return next((each for each in known if each and request.fits(each)), None)


def keep(request: PlanRequest, draft: Draft) -> None:
    _entry(request).draft = draft


def clear() -> None:
    """Forgets every plan, and stops using the plans and graphs on disk. Code that patches the compiler needs this."""
    source.note_patch()
    with _entries_lock:
        _entries.clear()


def _entry(request: PlanRequest) -> _Entry:
    key = _key(request)
    with _entries_lock:
        entry = _entries.setdefault(key, _Entry())
        _entries.move_to_end(key)
        if len(_entries) > MAX_PLANS:
            _entries.popitem(last=False)
    return entry


def _key(request: PlanRequest) -> Hashable:
    """All that decides a plan. The emulator's card is in `target`, and its thread order is read at launch."""
    return (
        request.structure,
        request.device,
        request.target,
        request.options,
        repr(request.overrides),  # Unlike a comparison, this tells True from 1.
        request.cannot_tune,
        records_nvtx(request.options),
        kernels.line_info_folder(request.options),
        # Extensions add to these two tables.
        tuple(OPS.items()),
        tuple(schedulers.SCHEDULERS.items()),
    )


def _replace_locks() -> None:
    """The threads that held these locks do not exist in a forked child, so they would never release them."""
    global _entries_lock
    _entries_lock = threading.Lock()
    for entry in _entries.values():
        entry.lock = threading.RLock()


os.register_at_fork(after_in_child=_replace_locks)
