"""The FusionExecutor: claims symbols, and binds each region to a fusion."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from thunder.core.compile_data import get_compile_data
from thunder.core.prims import OpTags
from thunder.core.symbol import BoundSymbol, BoundSymbolTag, Symbol
from thunder.core.trace import TraceCtx, TraceProvenance, from_trace, tracectx
from thunder.extend import FUEL_LEVEL, FusionExecutor, register_executor

from . import __version__, debug_options
from .frontends.thunder import gradients, refusals
from .frontends.thunder.aliases import written_by
from .frontends.thunder.changing_sizes import with_changing_sizes
from .frontends.thunder.claims import refusal
from .frontends.thunder.execution import attention
from .frontends.thunder.executor_list import NAME, has_later_fuser
from .frontends.thunder.from_program import FusedRegion
from .frontends.thunder.fusion_pass import fused_parts
from .frontends.thunder.internals import lookasides_of
from .frontends.thunder.patches import REGISTRY
from .frontends.thunder.recipe import register_recipe
from .frontends.thunder.tracing.lookasides import lookasides
from .fuel import FUEL
from .runtime import streams


class Fuser(FusionExecutor):
    def __init__(self) -> None:
        super().__init__(NAME, version=__version__)
        lookasides_of(self).update(lookasides())

    def __reduce__(self) -> str:
        """There is one executor in a process. A copy is that same one, and a pickle holds only its name."""
        return "fuser_ex"

    def set_fuel(self, value: int | FUEL_LEVEL) -> None:
        """Allows `value` more fusions; torch runs the regions after them."""
        if value is not FUEL_LEVEL.UNLIMITED and (type(value) is not int or value < 0):
            raise ValueError(f"the fuel must be an integer of at least 0 or FUEL_LEVEL.UNLIMITED, not {value!r}")
        FUEL.set(None if value is FUEL_LEVEL.UNLIMITED else value)

    def get_fuel(self, amount: int = 1, /) -> bool:
        return FUEL.take(amount)

    def can_fuse(self, bsym: BoundSymbol) -> bool:
        reason = refusal(bsym)
        if reason is not None:
            refusals.note_refusal(bsym, reason)
        return reason is None or attention.is_replaceable_sdpa(bsym)

    def get_execution_transform(self, bsym: BoundSymbol) -> Callable[..., Any] | None:
        return attention.execute_sdpa if attention.is_replaceable_sdpa(bsym) else None

    def can_execute_or_fuse(self, bsym: BoundSymbol) -> bool:
        """Autodiff asks this before it takes our gradient for the symbol."""
        return gradients.has_gradient(bsym)

    def get_grad_transform(self, sym: Symbol) -> Callable[..., Any] | None:
        return gradients.grad_transform(sym)

    def fusion_pass(self, trace: TraceCtx) -> TraceCtx:
        REGISTRY.require()
        fused = from_trace(trace)
        bsyms: list[BoundSymbol] = []
        count = 0
        compile_data = get_compile_data()
        if compile_data is not None and any(map(written_by, trace.bound_symbols)):
            # A later executor or transform may group by data flow, which moves writes across reads.
            compile_data.compile_options["fusion_type"] = "consecutive"
        with tracectx(fused):
            for part in fused_parts(trace):
                if not isinstance(part, FusedRegion):
                    bsyms.append(part)
                elif self.get_fuel():
                    bsyms.append(self._bind(part, count))
                    count += 1
                else:
                    refusals.note("the optimization fuel ran out")
                    bsyms += part.symbols
        if not count and "segments" in debug_options.current().dump:
            streams.show("\n  ".join(["thunder_fuser fused nothing:", *refusals.noted(compile_data)]) + "\n")
        fused.bound_symbols = bsyms
        fused.set_provenance(TraceProvenance("Fusion by thunder_fuser"))
        return fused

    def _bind(self, part: FusedRegion, number: int) -> BoundSymbol:
        from .fusion import Fusion  # With it comes the whole compiler, which an import need not wait for.

        compile_data = get_compile_data()
        graph, numbers = with_changing_sizes(part.graph, number, compile_data)
        part.member.fusion = fusion = Fusion(
            f"Fusion{number}",
            graph,
            part.device,
            debug_options=compile_data and compile_data.debug_options,
            backward=part.backward,
            provenance=part.provenance,
            unfused=refusals.noted(compile_data) if number == 0 else (),
            look_ahead=part.member.look_ahead,
        )
        bsym = self.register_temporary_operation(
            fusion.name, fusion, inputs=[*part.arguments, *numbers], outputs=part.results, bsyms=part.symbols
        )
        if has_later_fuser():
            # Its pass would rewrite every fusion in the trace. It leaves an opaque operator alone.
            tags = [OpTags.DONT_DCE] if fusion.graph.updates else []
            opaque = replace(bsym.sym, is_fusion=False, is_prim=True, tags=tags)
            opaque.meta.hidden_parts = part.symbols
            bsym = bsym.from_bsym(sym=opaque, subsymbols=())
        if part.backward:
            bsym.tags.add(BoundSymbolTag.BACKWARD)
        return bsym


fuser_ex = Fuser()
register_executor(fuser_ex)
debug_options.register_with_thunder()
register_recipe(fuser_ex)
REGISTRY.install()
