"""One launcher for a whole forward or backward, made from a record of a call that ran it step by step."""

from .launchers import Launchers
from .listing import Listing, Step, StepKind

__all__ = ["Launchers", "Listing", "Step", "StepKind"]
