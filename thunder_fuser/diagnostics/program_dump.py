"""`THUNDER_FUSER_DUMP=program`: the whole forward and backward, as the frontend gave it and after each pass."""

from __future__ import annotations

from ..program import Program
from ..program.printer import format_program
from ..program.verifier import verify
from ..runtime import streams


class ProgramDump:
    """An observer for `run_passes`. It verifies what it prints, so a faulty pass is the last one shown."""

    def __init__(self, program: Program) -> None:
        self._last_text = format_program(program)
        streams.show(f"=== program: as translated ===\n{self._last_text}\n")

    def __call__(self, pass_name: str, program: Program) -> None:
        text, before = format_program(program), self._last_text
        streams.show(f"=== program: after {pass_name} ===\n{'No change.' if text == before else text}\n")
        self._last_text = text
        verify(program)
