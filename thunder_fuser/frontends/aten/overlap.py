"""Warns of arguments that come to share memory with a written one. Torch looks for that only while it traces."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from ...host import StepKind
from ...program import Program, Value
from ...program.storage import Storage
from ..shared_memory import written_overlaps
from .host_code import Step


def overlap_checks(program: Program, arguments: Sequence[Value]) -> list[Step]:
    """The step for the start of the forward, if it needs one."""
    storage, tensors = Storage(program), [x for x in arguments if x.is_tensor]
    written = {position for position, x in enumerate(tensors) if storage.is_written(x)}
    return [Step(_Check(written), tensors, (), kind=StepKind.CHECK)] if written and len(tensors) > 1 else []


class _Check:
    def __init__(self, written: set[int]) -> None:
        self._written = written
        self._traced: list[list[int]] | None = None  # Torch has accepted these, as for views that interleave.

    def __call__(self, *tensors: Any) -> tuple[()]:
        runs = written_overlaps(tensors, self._written)
        if self._traced is None:
            self._traced = runs
        elif any(run not in self._traced for run in runs):
            warnings.warn(
                "thunder_fuser: a tensor that the compiled function writes shares memory with another of its inputs, "
                "and did not in the first call. Torch does not trace again for that, so the other input may be read "
                "as it was before the write. Pass a clone, or call torch.compiler.reset() first.",
                RuntimeWarning,
                stacklevel=1,
            )
        return ()
