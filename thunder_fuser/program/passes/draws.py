"""Makes random numbers a pure function of a seed and an offset, so that any kernel can draw them again.

a = draw(identity=A)            seed, first, second = call draw_seed(count=2)
b = draw(identity=B)     ->     a = uniform(seed, first)
c = draw(identity=A)            b = uniform(seed, second)
                                c = uniform(seed, first)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import torch

from ..ops import is_op
from ..seeds import next_key
from ..statements import Call, Program, Scalar, Statement, Value

_Origin = tuple[torch.device, bool]  # A seed's device, and whether the backward draws it.


def draw_seed(*, device: torch.device, count: int) -> tuple[torch.Tensor | int, ...]:
    """A new seed, and `count` offsets. The offsets are not literals, so that different draws can share a kernel."""
    return (next_key(device), *range(count))


def seed_draws(program: Program) -> Program:
    """A draw that only the backward makes has a seed of the backward's, so that a second backward draws anew."""
    origins: dict[Hashable, _Origin] = {}
    offsets: dict[_Origin, dict[Hashable, Value]] = defaultdict(dict)
    for statement in program.statements:
        if is_op(statement, "draw"):
            identity = statement.attrs["identity"]
            origin = origins.setdefault(identity, (statement.device, statement.backward))
            offsets[origin].setdefault(identity, Value())

    seeds: dict[_Origin, Value] = {}
    statements: list[Statement] = []
    for statement in program.statements:
        if is_op(statement, "draw"):
            origin = origins[statement.attrs["identity"]]
            if origin not in seeds:
                seeds[origin] = Value()
                statements.append(_seed_call(*origin, (seeds[origin], *offsets[origin].values())))
            numbers = seeds[origin], offsets[origin][statement.attrs["identity"]]
            operands = tuple(Scalar(number, torch.int64) for number in numbers)
            statement = replace(statement, name="uniform", operands=operands, attrs={"shape": statement.result.shape})
        statements.append(statement)
    return program.with_statements(statements)


def _seed_call(device: torch.device, backward: bool, results: tuple[Value, ...]) -> Call:
    return Call(
        name="draw_seed",
        function=draw_seed,
        operands=(),
        results=results,
        attrs={"device": device, "count": len(results) - 1},
        is_pure=False,
        backward=backward,
    )
