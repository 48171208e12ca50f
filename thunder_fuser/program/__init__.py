"""A whole forward and backward, as IR ops and opaque calls. A frontend builds it, and passes form its regions."""

from .builder import ProgramBuilder
from .statements import Call, Op, Program, Region, Scalar, Statement, Value

__all__ = ["Call", "Op", "Program", "ProgramBuilder", "Region", "Scalar", "Statement", "Value"]
