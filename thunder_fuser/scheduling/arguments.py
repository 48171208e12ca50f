"""What a program is specialised on, beyond the graph."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir.graph import Shape

VECTOR_BYTES = 16


@dataclass(frozen=True)
class ArgumentLayout:
    """How a tensor argument lies in device memory. A scalar that is passed by value has None in its place."""

    strides: Shape
    misalignment: int = 0  # The first element's address modulo VECTOR_BYTES.
    # Its memory may overlap another argument's. This matters only for an argument that the graph updates.
    aliased: bool = False
