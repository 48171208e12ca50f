"""Our own forward and gradient for the composites that eager runs as one kernel.

Thunder's decompositions round 16-bit values after every step. These compute in float32 and round once.
"""

from . import activations, arrangements, distances, distributions, indexing, losses, normalization  # noqa: F401 (they fill the table)
from .table import RULES, Rule

__all__ = ["RULES", "Rule"]
