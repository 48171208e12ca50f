"""Names and text for people: what a kernel is called, and the scheduled fusion that it came from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..indexing import Var
from ..ir import OPS, Kind, Node
from ..ir.printer import format_nodes
from ..scheduling.analysis import Analysis
from ..scheduling.schedules import Schedule
from .resources import Memory


def kernel_name(scheduler: str, analyses: Sequence[Analysis]) -> str:
    """The scheduler and the three most telling ops, as a profiler will show it."""
    ops = dict.fromkeys(node.op for analysis in analyses for node in analysis.nodes if node.op != "constant")
    telling = [op for op in ops if OPS[op].cost and op != "cast"]
    ranked = sorted(telling, key=lambda op: (OPS[op].kind is Kind.ELEMENTWISE, -OPS[op].cost))[:3]
    return "_".join([scheduler, *([op for op in telling if op in ranked] or ["copy"])])


def fusion_ir(parts: Sequence[tuple[Analysis, Schedule]], memory: Memory) -> str:
    return "\n\n".join(_scheduled(analysis, schedule, memory) for analysis, schedule in parts)


def _scheduled(analysis: Analysis, schedule: Schedule, memory: Memory) -> str:
    axis_names = {axis: f"a{at}" for at, axis in enumerate((*analysis.axes, *analysis.piece_axes))}

    def listed(axes: Iterable[Var]) -> str:
        return ", ".join(f"{axis_names[axis]}[{axis.extent}]" for axis in axes) or "none"

    lines = [
        str(schedule),
        f"kept axes: {listed(analysis.kept_axes)}",
        f"reduction axes: {listed(analysis.reduction_axes)}",
    ]
    lines += [f"unrolled axes: {listed(analysis.piece_axes)}"] * bool(analysis.piece_axes)
    names: dict[Node, str] = {node: buffer.name for node, buffer in memory.buffers.items()}
    names |= {node: f"t{at}" for at, node in enumerate(analysis.nodes)}
    for access in analysis.loads:
        offset = access.offset.format(lambda axis: axis_names.get(axis, axis.name))
        lines.append(f"load {names[access.node]}[{offset}]" + " (streamed)" * (access in analysis.streams))
    for node in analysis.nodes:
        lines += format_nodes([node], names)
        if placement := analysis.domain.units.get(node):
            index = ", ".join(at.format(axis_names.__getitem__) for at in placement.index)
            home = f", stored in {memory.buffers[node].name}" if node in analysis.stored else ""
            lines[-1] += (
                f"  # over [{index}], {analysis.levels[node].name.lower()}, pass {analysis.phases[node] + 1}{home}"
            )
    return "\n".join(lines)
