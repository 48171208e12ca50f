"""The exceptions that a fusion raises when it cannot be compiled or run."""

from __future__ import annotations


class FusionError(RuntimeError):
    """A fusion could not be compiled or launched. `repro`, once known, is a script that builds and runs it again."""

    def __init__(self, cause: str, repro: str | None = None) -> None:
        super().__init__(cause)
        self.repro = repro

    def __str__(self) -> str:
        cause = super().__str__()
        return cause if self.repro is None else f"{cause}\n\nThis script reproduces it:\n{self.repro}"


class SetupError(FusionError):
    """This machine lacks something that fusions need, so the failure is not the fault of this fusion."""


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
