"""From a trace, by way of a program and its passes, to symbols with regions in place of those that we claim."""

from __future__ import annotations

from thunder.core.compile_data import get_compile_data
from thunder.core.trace import TraceCtx

from ... import debug_options
from ...diagnostics.program_dump import ProgramDump
from ...program import Program
from ...program.ops import is_op
from ...program.passes import relax_unseen_layouts, run_passes
from .from_program import Part, from_program
from .lost_gradients import warn_of_lost_gradients
from .operators import is_own_symbol
from .sources import GeneratedLines
from .to_program import to_program
from .unused_results import gate_unused_results


def fused_parts(trace: TraceCtx) -> list[Part]:
    """The trace's symbols and regions, in order. It makes new proxies, so call it inside a trace context."""
    translation = to_program(trace)
    has_ops = any(statement.fusible and not is_op(statement, "alias") for statement in translation.program.statements)
    if not has_ops and not any(map(is_own_symbol, trace.bound_symbols)):
        return list(trace.bound_symbols)
    gated = gate_unused_results(translation.program)
    locate = GeneratedLines(getattr(get_compile_data(), "fn", None)).users_source
    dump = ProgramDump(gated) if "program" in debug_options.current().dump else None

    def observe(pass_name: str, program: Program) -> None:
        if dump is not None:
            dump(pass_name, program)
        if pass_name == relax_unseen_layouts.__name__:
            warn_of_lost_gradients(program, translation.detached, locate)

    return from_program(run_passes(gated, observe), translation, locate)
