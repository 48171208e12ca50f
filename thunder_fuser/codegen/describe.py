"""Text for people: what a kernel is called, and the dumps of its scheduled fusion and of its IR."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..indexing import Var
from ..ir import OPS, Kind, Node
from ..ir.printer import format_nodes
from ..scheduling.analysis import Analysis
from ..scheduling.schedules import Schedule
from .builder import Kernel
from .kernel_ir.printer import outline
from .kernel_plan import Launch
from .memory import Memory

_OPS_IN_A_NAME = 3


def kernel_name(scheduler: str, analyses: Sequence[Analysis]) -> str:
    """The name that a profiler shows: the scheduler, and the few ops that say most about the kernel."""
    ops = dict.fromkeys(node.op for analysis in analyses for node in analysis.nodes)
    candidates = [op for op in ops if OPS[op].cost and op not in ("constant", "cast")]
    # Reductions and indexing say more than elementwise ops, and costly ops more than cheap ones.
    best = sorted(candidates, key=lambda op: (OPS[op].kind is Kind.ELEMENTWISE, -OPS[op].cost))[:_OPS_IN_A_NAME]
    in_graph_order = [op for op in candidates if op in best]
    return "_".join([scheduler, *(in_graph_order or ["copy"])])


def fusion_ir(parts: Sequence[tuple[Analysis, Schedule]], memory: Memory) -> str:
    return "\n\n".join(_scheduled(analysis, schedule, memory) for analysis, schedule in parts)


def kernel_ir(kernels: Sequence[Kernel]) -> str:
    return "\n\n".join(f"{_heading(kernel.launch)}\n{outline(kernel.function)}" for kernel in kernels)


def _heading(launch: Launch) -> str:
    return f"kernel {launch.kernel}: grid {launch.grid}, block {launch.block}, shared {launch.shared_bytes} B"


def _scheduled(analysis: Analysis, schedule: Schedule, memory: Memory) -> str:
    axis_names = {axis: f"a{at}" for at, axis in enumerate((*analysis.axes, *analysis.piece_axes))}

    def listed(axes: Iterable[Var]) -> str:
        return ", ".join(f"{axis_names[axis]}[{axis.extent}]" for axis in axes) or "none"

    lines = [
        str(schedule),
        f"kept axes: {listed(analysis.kept_axes)}",
        f"reduction axes: {listed(analysis.reduction_axes)}",
    ]
    if analysis.piece_axes:
        lines.append(f"unrolled axes: {listed(analysis.piece_axes)}")
    names: dict[Node, str] = {node: buffer.name for node, buffer in memory.buffers.items()}
    names |= {node: f"t{at}" for at, node in enumerate(analysis.nodes)}
    for access in analysis.loads:
        offset = access.offset.format(lambda axis: axis_names.get(axis, axis.name))
        remark = " (streamed)" if access in analysis.streams else ""
        lines.append(f"load {names[access.node]}[{offset}]{remark}")
    for node in analysis.nodes:
        lines += format_nodes([node], names)
        if placement := analysis.domain.units.get(node):
            index = ", ".join(at.format(axis_names.__getitem__) for at in placement.index)
            home = f", stored in {memory.buffers[node].name}" if node in analysis.stored else ""
            level = analysis.levels[node].name.lower()
            lines[-1] += f"  # over [{index}], {level}, pass {analysis.pass_of[node] + 1}{home}"
    return "\n".join(lines)
