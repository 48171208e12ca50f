"""What a plan assumes about its arguments, beyond the shapes and dtypes in the graph."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir.graph import Shape

VECTOR_BYTES = 16  # The widest load or store of one thread.


@dataclass(frozen=True)
class ArgumentLayout:
    """How a tensor argument lies in device memory. A scalar that is passed by value has None in its place."""

    strides: Shape
    misalignment: int = 0  # The first element's address modulo VECTOR_BYTES.
    # Whether its memory may overlap another argument's, or itself. This matters only if the graph updates it.
    aliased: bool = False
