"""One backward serves every loss, so a result that the loss does not use gets a cotangent of zeros.

Eager would not run that result's part of the backward at all. These modules make up for the difference.
"""

from .gates import Flags, gate_unused_results

__all__ = ["Flags", "gate_unused_results"]
