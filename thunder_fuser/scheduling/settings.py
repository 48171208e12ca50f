"""The options that change which kernels are generated."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

# Values that replace fields of a schedule, by the fields' names.
Override = Mapping[str, int | bool | str]
# The override of each segment that has one, by the segment's position in the plan.
Overrides = Mapping[int, Override]
# A key that any override may have beside its schedule's fields: the second argument of `__launch_bounds__`.
BLOCKS_PER_SM = "blocks_per_sm"


@dataclass(frozen=True)
class Settings:
    """Each switch has the name that `THUNDER_FUSER_DISABLE` or `THUNDER_FUSER_ENABLE` takes."""

    vectorize: bool = True
    expr_simplify: bool = True
    approx_math: bool = True
    resize_scheduler: bool = True
    clusters: bool = True
    atomics: bool = True
    overlapping_launches: bool = True
    kernel_profile: bool = False
    overrides: Overrides = field(default_factory=dict)
