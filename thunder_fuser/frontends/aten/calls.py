"""A node that we cannot look into, as a call of its own target."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import fx

from ...indexing.sizes import Formula
from ...program import Call, Value
from ...program.products import product_maker
from .internals.bindings import BINDINGS
from .internals.tracing import OpOverload, schema_of, tree_leaves

aten = torch.ops.aten

# A result of ours that only fused ops read may have other strides than the graph says, and then has no such view.
_REPLACEMENTS = {aten.view.default: aten.reshape.default, aten._unsafe_view.default: aten.reshape.default}
_PRODUCTS = (aten.mm.default, aten.addmm.default)
_READING_MEMORY = ("as_strided", "_reshape_alias", "set_", "resize", "view_as_complex", "view_as_real")
_WITH_EFFECTS = ("with_effects", "run_and_save_rng_state", "run_dtensor_rng_op")


@dataclass(frozen=True)
class Unfused:
    """The origin of a call, which says why it is one."""

    reason: str | None


@dataclass(frozen=True, eq=False)
class TargetCall:
    """The function of a call, as data that the disk cache can hold."""

    target: Any  # The node's own, which the disk cache can name.
    args: Any
    kwargs: Any
    operands: Sequence[Value]
    formulas: Mapping[Formula, str]
    results: Any

    @cached_property
    def function(self) -> Callable[..., Any]:
        target = _REPLACEMENTS.get(self.target) or BINDINGS.get(self.target, self.target)
        return _bound(target, self.args, self.kwargs, self.operands, self.formulas, self.results)

    def __call__(self, *operands: Any, **sizes: Any) -> Any:
        return self.function(*operands, **sizes)


def name_of(target: Any) -> str:
    return target.overloadpacket.__name__ if isinstance(target, OpOverload) else getattr(target, "__name__", "call")


def reason_about(name: str, cause: str) -> str:
    """A line of `why_unfused`. The cause "it has no kernel form" gives "i0 has no kernel form"."""
    return f"{name} {cause.removeprefix('it ')}" if cause.startswith("it ") else f"{name}: {cause}"


def is_aten(target: Any) -> bool:
    return isinstance(target, OpOverload) and target.namespace in ("aten", "prims")


def is_pointwise(call: Call) -> bool:
    target = call.function.target if isinstance(call.function, TargetCall) else None
    return isinstance(target, OpOverload) and torch.Tag.pointwise in target.tags


def reads_addresses(target: Any) -> bool:
    return not is_aten(target) or name_of(target).startswith(_READING_MEMORY) or target is aten.view.dtype


def leaves(*structures: Any) -> list[Any]:
    """The leaves of FX's containers, which include slices."""
    found: list[Any] = []
    fx.node.map_aggregate(structures, found.append)
    return found


def call_of(node: fx.Node, args: Any, kwargs: Any, results: Any, origin: Unfused) -> Call:
    """`args` and `kwargs` hold values and constants, and `results` has a value for each leaf of the node's example."""
    target: Any = node.target
    operands = tuple(dict.fromkeys(x for x in leaves(args, kwargs) if isinstance(x, Value)))
    flat_results = tuple(tree_leaves(results)) if results is not None else ()
    is_repeatable = not _draws(target, args, kwargs) and not _has_effects(target)
    formulas = {x: f"size{at}" for at, x in enumerate(x for x in leaves(args, kwargs) if isinstance(x, Formula))}
    writes, aliases = _memory_use(target, args, kwargs, operands, results)
    is_product = target in _PRODUCTS and not kwargs and len(operands) == len(args)
    make_call = product_maker(name_of(target), operands, flat_results) if is_product else Call
    return make_call(
        name=name_of(target),
        function=TargetCall(target, args, kwargs, operands, formulas, results),
        attrs={name: formula for formula, name in formulas.items()},
        operands=operands,
        results=flat_results,
        origin=origin,
        writes=writes,
        aliases=aliases,
        reads_addresses=reads_addresses(target),
        recomputable=is_repeatable,
        is_pure=is_repeatable and is_aten(target),
        # A user's op stays in its own direction, like one that draws, since it may read state that we cannot see.
        is_effect=not is_repeatable or not flat_results or not (is_aten(target) or _is_arithmetic(target)),
    )


def _is_arithmetic(target: Any) -> bool:
    return getattr(target, "__module__", None) in ("_operator", "math", "torch")


def _by_name(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = schema_of(op).arguments
    return (
        {p.name: p.default_value for p in parameters}
        | {p.name: x for p, x in zip(parameters, args, strict=False)}
        | kwargs
    )


def _draws(target: Any, args: Any, kwargs: Any) -> bool:
    if isinstance(target, OpOverload):
        is_seeded = torch.Tag.nondeterministic_seeded in target.tags
        return is_seeded and _by_name(target, args, kwargs).get("dropout_p", 1) != 0
    # A higher-order op has graphs or ops among its arguments.
    graphs: list[Any] = [part.graph for x in leaves(args) if isinstance(x, fx.GraphModule) for part in x.modules()]
    ops = [*leaves(args), *(node.target for graph in graphs for node in graph.nodes)]
    return any(torch.Tag.nondeterministic_seeded in op.tags for op in ops if isinstance(op, OpOverload))


def _has_effects(target: Any) -> bool:
    """A collective counts, since every rank has to run it at the same point."""
    return "c10d" in target.namespace if isinstance(target, OpOverload) else name_of(target) in _WITH_EFFECTS


def _memory_use(
    target: Any, args: Any, kwargs: Any, operands: Sequence[Value], results: Any
) -> tuple[tuple[int, ...], tuple[tuple[int, int], ...]]:
    """`Call.writes` and `Call.aliases`, from the op's schema."""
    if not isinstance(target, OpOverload):
        return (), ()
    given, schema = _by_name(target, args, kwargs), schema_of(target)
    shared = [parameter for parameter in schema.arguments if parameter.alias_info]
    written = leaves([given[parameter.name] for parameter in shared if parameter.alias_info.is_write])  # type: ignore[union-attr]
    writes = tuple(operands.index(x) for x in written if isinstance(x, Value))
    returns_operand = target in _REPLACEMENTS or any(result.alias_info for result in schema.returns)
    if not returns_operand or not isinstance(args[0], Value):
        return writes, ()
    return writes, tuple((position, operands.index(args[0])) for position in range(len(tree_leaves(results))))


def _bound(
    target: Any, args: Any, kwargs: Any, operands: Sequence[Value], formulas: Mapping[Formula, str], results: Any
) -> Callable[..., Any]:
    """A function from the operands and the formulas' values to the results. Constants reach it by name, not as text."""
    parameters: dict[Any, str] = {operand: f"x{position}" for position, operand in enumerate(operands)}
    parameters |= formulas
    names: dict[str, Any] = {"target": target, "tree_leaves": tree_leaves}

    def text(argument: Any) -> str:
        if isinstance(argument, Value | Formula):
            return parameters[argument]
        if not any(isinstance(leaf, Value | Formula) for leaf in leaves(argument)):
            names[name := f"constant{len(names)}"] = argument
            return name
        if isinstance(argument, dict):
            return "{" + "".join(f"{text(key)}: {text(x)}, " for key, x in argument.items()) + "}"
        items = "".join(f"{text(x)}, " for x in argument)
        return f"({items})" if isinstance(argument, tuple) else f"[{items}]"

    call = f"target({''.join(f'{text(x)}, ' for x in args)}{f'**{text(kwargs)}' if kwargs else ''})"
    if results is None:
        body = f"({call},)[:0]"  # It makes the call, and gives an empty tuple.
    elif isinstance(results, Value):
        body = f"({call},)"
    else:
        body = call if all(isinstance(x, Value) for x in results) else f"tree_leaves({call})"
    return eval(f"lambda {', '.join(parameters.values())}: {body}", names)
