"""Prints kernels as CUDA C++."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .kernel_ir import INDEX, Block, Comment, Declare, Do, If, Kernel, Let, Procedure, Repeat, Statement, Stride


def cuda_source(kernels: Sequence[Kernel]) -> str:
    return "\n\n".join(['#include "prelude.cuh"', *map(_kernel, kernels)]) + "\n"


def _kernel(kernel: Kernel) -> str:
    launch = kernel.launch
    attributes = f"__launch_bounds__({launch.block}{f', {kernel.blocks_per_sm}' if kernel.blocks_per_sm else ''})"
    if launch.cluster > 1:
        attributes += f" __cluster_dims__({launch.cluster}, 1, 1)"
    parameters = ",".join(f"\n    {declaration}" for declaration in kernel.signature)
    head = f'extern "C" __global__ void {attributes} {launch.kernel}({parameters}) {{'
    return "\n".join([head, *_statements(kernel.body, "  "), "}"]).replace(INDEX, kernel.index_type)


def _statements(body: list[Statement], indent: str) -> Iterator[str]:
    for at, statement in enumerate(body):
        match statement:
            case Let(type, name, value):
                yield f"{indent}{type} {name} = {value};"
            case Declare(type, name):
                yield f"{indent}{type} {name};"
            case Do(effect):
                yield f"{indent}{effect};"
            case Comment(text):
                yield from [""] * (at > 0) + [f"{indent}// {text}"]
            case Block():
                yield from _block(statement, indent)


def _block(block: Block, indent: str) -> Iterator[str]:
    head, tail = "", "}"
    match block:
        case If(condition):
            head = f"if ({condition}) "
        case Repeat(name, count, unroll):
            yield f"{indent}#pragma unroll{'' if unroll >= count else f' {unroll}'}"
            head = f"for (int {name} = 0; {name} < {count}; ++{name}) "
        case Stride(name, start, stop, step):
            yield f"{indent}#pragma unroll 1"
            head = f"for ({INDEX} {name} = {start}; {name} < {stop}; {name} += {step}) "
        case Procedure(name, parameters):
            head, tail = f"const auto {name} = [&]({parameters}) ", "};"
    inner = list(_statements(block.body, indent + "  "))
    if (
        isinstance(block, If | Repeat)
        and len(inner) == 1
        and isinstance(block.body[0], Do)
        and len(head + inner[0]) < 112
    ):
        yield f"{indent}{head}{inner[0].strip()}"
    else:
        yield from (f"{indent}{head}{{", *inner, indent + tail)
