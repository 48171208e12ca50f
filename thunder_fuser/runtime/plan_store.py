"""Plans in the disk cache, so that another process need not schedule, lower or try to cure spills again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ..codegen.kernel_plan import KernelPlan, KernelSegment
from ..scheduling.settings import Overrides
from ..scheduling.size_ranges import SizeRange
from . import devices, disk_cache, fingerprint, serialization
from .cuda import nvrtc
from .plan import Draft, PlanRequest
from .plan_cache import MAX_PLANS_IN_A_RANGE
from .serialization import OURS, Unstorable, Vocabulary

# These fields of a segment are functions over the compiler's own state. Only dumps and tools call them.
_ON_DEMAND = ("alternatives", "fusion_ir", "kernel_ir")
_MODULES = ("codegen.kernel_plan", "indexing.sizes", "runtime.plan", "scheduling")
_VOCABULARY = Vocabulary(tuple(f"{OURS}.{module}" for module in _MODULES))


def load(request: PlanRequest, compile_with: Callable[[SizeRange | None, Overrides], KernelPlan]) -> Draft | None:
    """`compile_with` is called only if someone asks a segment for what is not stored."""
    with suppress(Unstorable):
        for _, draft in _slots(request):
            if draft and request.fits(draft):
                compiled = cache(partial(compile_with, draft.size_range, draft.overrides or {}))
                return _with_functions(draft, partial(_on_demand, compiled))
    return None


def save(request: PlanRequest, draft: Draft) -> None:
    with suppress(Unstorable):
        for key, other in _slots(request):
            if other is None:
                bare = _with_functions(draft, lambda *_: None)
                disk_cache.write(key, serialization.dumps(bare, _VOCABULARY, shared=_graphs(draft.size_range)))
            elif request.fits(other):  # Another process was quicker.
                return


def _slots(request: PlanRequest) -> Iterator[tuple[str, Draft | None]]:
    """The keys and plans for the parts of a range, up to the first key that is free or has a bad entry."""
    key, shared = _key(request), _graphs(request.size_range)
    for slot in range(MAX_PLANS_IN_A_RANGE):
        draft = serialization.loads(disk_cache.read(f"{key}-{slot}"), Draft, _VOCABULARY, shared=shared)
        yield f"{key}-{slot}", draft
        if draft is None:
            return


def _key(request: PlanRequest) -> str:
    """The device's index is left out, so that the ranks of a machine share their plans."""
    if request.cannot_tune:
        raise Unstorable("the plan is not tuned")
    device, target = request.device, request.target
    # Which kernels spill depends on NVRTC, on the prelude and on the card that they are compiled for.
    machine = (devices.machine(device, target), nvrtc.version()) if device.type == "cuda" else None
    call = request.structure, request.overrides, target, target.tuning, machine
    return fingerprint.key_of("plan", request.options, repr(call))


def _graphs(size_range: SizeRange | None) -> tuple[Any, ...]:
    """A range needs only the structure of its graphs, which the key has. So the reader's own will do."""
    return (size_range.graph, size_range.template) if size_range else ()


def _with_functions(draft: Draft, function_for: Callable[[int, str], Any]) -> Draft:
    segments = tuple(
        replace(segment, **{field: function_for(position, field) for field in _ON_DEMAND})
        if isinstance(segment, KernelSegment)
        else segment
        for position, segment in enumerate(draft.kernel_plan.segments)
    )
    return replace(draft, kernel_plan=replace(draft.kernel_plan, segments=segments))


def _on_demand(compiled: Callable[[], KernelPlan], position: int, field: str) -> Callable[[], Any]:
    return lambda: getattr(compiled().segments[position], field)()
