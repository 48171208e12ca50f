"""The options that change which kernels are generated."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

Override = Mapping[str, int | bool | str]


@dataclass(frozen=True)
class Settings:
    vectorize: bool = True
    expr_simplify: bool = True
    approx_math: bool = True
    resize_scheduler: bool = True
    # Fields to replace in the schedule of a segment, by the segment's position in the program.
    overrides: Mapping[int, Override] = field(default_factory=dict)
