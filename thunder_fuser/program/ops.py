"""The ops that a program has beside the IR's, and what the passes need to know of any op.

alias(x)                     Another name for `x`.
write(source, target)        Copies into `target`. The result is its name from then on.
lay_out(x, *like, layout)    `x` with the strides that eager gives some op's result. It only chooses where a kernel
                             stores, and may be dropped where nobody sees the strides. `x` has to be a new tensor.
draw(shape, identity)        Float32 uniforms in [0, 1). Draws of the same identity are the same numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, TypeGuard

import torch

from ..indexing.sizes import known_equal
from ..ir import OPS, Kind, infer
from ..ir.graph import PRESERVED as PRESERVED
from ..ir.graph import SUGGESTED as SUGGESTED
from ..ir.graph import Shape
from ..ir.infer import Type, require
from .statements import Call, Op, Statement, Value

CONTIGUOUS = "contiguous"  # A layout of `lay_out`, beside those of `clone_like`.
COPIES = ("clone", "clone_like", "contiguous", "lay_out")  # They keep their operand's shape and values.


def _alias(x: Any) -> Type:
    return x.shape, x.dtype


def _write(source: Any, target: Any, *, differentiable: bool) -> Type:
    require((source.shape, source.dtype) == (target.shape, target.dtype), f"{source} does not fit {target}")
    return target.shape, target.dtype


def _lay_out(x: Any, *like: Any, layout: str) -> Type:
    return _alias(x) if layout == CONTIGUOUS and not like else infer.clone_like(x, *like, layout=layout)


def _draw(*, shape: Shape, identity: Hashable) -> Type:
    return infer.tensor(shape=shape, dtype=torch.float32)


_OWN_TYPE_RULES: dict[str, Callable[..., Type]] = {"alias": _alias, "write": _write, "lay_out": _lay_out, "draw": _draw}


def type_rule(name: str) -> Callable[..., Type]:
    require(name in OPS or name in _OWN_TYPE_RULES, f"there is no op named {name!r}")
    return OPS[name].infer if name in OPS else _OWN_TYPE_RULES[name]


def is_op(statement: Statement | None, *names: str) -> TypeGuard[Op]:
    return isinstance(statement, Op) and statement.name in names


def is_torch_call(statement: Statement, *names: str) -> TypeGuard[Call]:
    """A user's op or another executor's may have the same name, but is then not both pure and ours to run."""
    return isinstance(statement, Call) and statement.name in names and statement.is_pure and bool(statement.function)


def has_kind(statement: Statement | None, *kinds: Kind) -> TypeGuard[Op]:
    return isinstance(statement, Op) and statement.name in OPS and OPS[statement.name].kind in kinds


def is_always_view(statement: Statement | None) -> TypeGuard[Op]:
    """Its result shares its operand's memory, whatever the strides are."""
    if is_op(statement, "reshape"):
        return known_equal(_squeezed(statement.result), _squeezed(statement.inputs[0]))
    return is_op(statement, "alias", "broadcast", "permute", "slice", "window")


def _squeezed(value: Value) -> Shape:
    return tuple(size for size in value.shape if size != 1)


def may_be_view(statement: Statement | None) -> TypeGuard[Op]:
    """Its result shares its operand's memory if the strides allow that, and is else a copy."""
    return is_op(statement, "alias", "broadcast", "permute", "slice", "window", "reshape", "contiguous", "lay_out")


def is_free(statement: Statement | None) -> TypeGuard[Op]:
    """It costs nothing inside a kernel, and its result is not worth storing."""
    if is_op(statement, "cast"):
        return statement.result.typical_bytes >= statement.inputs[0].typical_bytes
    return may_be_view(statement) or is_op(statement, "iota", "full")


def is_costly(op: Op) -> bool:
    """Its result is cheaper to keep than to compute again."""
    return has_kind(op, Kind.REDUCTION, Kind.SCAN, Kind.SELECTION, Kind.INDIRECT, Kind.SCATTER, Kind.LIBRARY)


def alias_in_place_of(op: Op, value: Value) -> Op:
    """An op that gives `value` the name of the result of `op`."""
    return _unary("alias", value, op.result, op)


def clone_in_place_of(op: Op, value: Value) -> Op:
    return _unary("clone", value, op.result, op)


def contiguous_after(op: Op) -> Op:
    order = tuple(range(len(op.result.shape)))
    return replace(_unary("contiguous", op.result, op.result.like(), op), attrs={"order": order})


def clone_beside(statement: Statement | None, value: Value) -> Op:
    """An op of the forward that copies `value`. It has the source line of `statement`."""
    source = statement.source if statement else None
    return Op(name="clone", operands=(value,), results=(value.like(),), source=source, fusible=value.fusible)


def _unary(name: str, value: Value, result: Value, old: Op) -> Op:
    return Op(
        name=name,
        operands=(value,),
        results=(result,),
        backward=old.backward,
        source=old.source,
        fusible=result.fusible,
    )
