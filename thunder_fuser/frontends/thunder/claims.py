"""Which symbols are ours, and why the others are not."""

from __future__ import annotations

import torch
from thunder.core.prims import PrimIDs
from thunder.core.symbol import BoundSymbol

from ... import debug_options
from ...ir.graph import NARROW_FLOATS, GraphError
from ...program.products import LEFT_TO_TORCH, has_few_rows
from . import internals
from .bindings import composite_for
from .layouts import changes_format, lay_out
from .operators import is_own_symbol, op_name
from .prims import TRANSLATIONS, translate_prim
from .proxies import (
    are_fusible,
    device_of,
    dtype_of,
    has_float8,
    is_cpu_scalar,
    is_inexact,
    shape_of,
    tensor_refusal,
    tensors,
    type_refusal,
)
from .tracing.keys import has_scalar_tensor
from .translator import Translator


def _has_running_statistics(bsym: BoundSymbol) -> bool:
    given = dict(zip(("a", "running_mean", "running_var"), bsym.args, strict=False)) | bsym.kwargs
    return given.get("running_mean") is not None or given.get("running_var") is not None


def _needs_exact_steps(bsym: BoundSymbol) -> bool:
    has_fractions = any(isinstance(arg, float) for arg in bsym.flat_args)
    return has_fractions and dtype_of(bsym.output) not in (torch.float32, *NARROW_FLOATS)


def _has_options(embedding: BoundSymbol) -> bool:
    """Thunder takes a negative `padding_idx` for none, and misses `sparse` and the write for `max_norm`."""
    names = "a", "weight", "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"
    given = dict(zip(names, embedding.args, strict=False)) | embedding.kwargs
    return (given.get("padding_idx") or 0) < 0 or given.get("max_norm") is not None or bool(given.get("sparse"))


def _has_integer_operand(bsym: BoundSymbol) -> bool:
    return not dtype_of(bsym.args[0]).is_floating_point


def _has_two_diagonals(einsum: BoundSymbol) -> bool:
    subscripts = str(einsum.args[0]).partition("->")[0].split(",")
    return any(len({x for x in letters if x.isalpha() and letters.count(x) > 1}) > 1 for letters in subscripts)


def _rounds_floats(div: BoundSymbol) -> bool:
    return div.kwargs.get("rounding_mode") is not None and is_inexact(div.output)


def _scales_integers_by_float(addcmul: BoundSymbol) -> bool:
    return isinstance(addcmul.kwargs.get("value"), float) and not is_inexact(addcmul.output)


# The symbols whose decomposition differs from eager's op, or is far slower. Torch runs them whole.
_KEPT_WHOLE = {
    "to": ("its decomposition ignores memory_format", lambda bsym: changes_format(**bsym.kwargs)),
    "scaled_dot_product_attention": ("attention stays whole, on the back end that torch picks", lambda bsym: True),
    "diagonal": ("its decomposition copies where eager returns a view", lambda bsym: True),
    "getitem": ("a tensor of rank 0 as an index gives a view in eager", lambda bsym: has_scalar_tensor(bsym.args[1])),
    "arange": ("its decomposition takes fractional steps in float32", _needs_exact_steps),
    "logsumexp": ("its decomposition wraps around on integers", _has_integer_operand),
    "_softmax": ("on integers, its decomposition keeps the operand's strides", _has_integer_operand),
    "log_softmax": ("on integers, its decomposition keeps the operand's strides", _has_integer_operand),
    "einsum": ("its decomposition takes two diagonals of one operand for one", _has_two_diagonals),
    "addcmul": ("on integers, its decomposition rounds the product and not `value`", _scales_integers_by_float),
    "div": ("with a rounding mode, its gradient is not zero where the divisor is", _rounds_floats),
    "ldexp": ("its decomposition overflows before it multiplies", lambda bsym: True),
    "polygamma": ("its decomposition is NaN where zeta is negative", lambda bsym: bsym.args[0] != 0),
    "instance_norm": ("its decomposition updates copies of the running statistics", _has_running_statistics),
}

# The prims that only convert or move elements.
_MOVING_NAMES = """
BROADCAST_IN_DIM CAT CLONE CONVERT_ELEMENT_TYPE COPY_ EMBEDDING FLIP FULL GATHER PAD RESHAPE SHALLOW_COPY SLICE SQUEEZE
STRIDE_ORDER TAKE TAKE_ALONG_AXIS TRANSPOSE WHERE
"""
_MOVING = {lay_out.id, *(PrimIDs[name] for name in _MOVING_NAMES.split())}


def is_decomposed_wrongly(bsym: BoundSymbol) -> bool:
    """Refusing such a symbol is not enough, since autodiff would decompose it all the same.

    Our gradients keep `to`, `addmm` and attention whole, so those do not count.
    """
    name = bsym.sym.name
    if name in ("to", "scaled_dot_product_attention") or bsym.sym.id == internals.DETACH or composite_for(bsym):
        return False
    if name == "addmm" and len(bsym.args) == 3 and are_fusible(tensors(bsym.args)):
        return False
    if internals.is_unchecked(bsym.sym) or (name == "embedding" and not bsym.sym.is_prim and _has_options(bsym)):
        return True
    return (name in _KEPT_WHOLE and _KEPT_WHOLE[name][1](bsym)) or any(map(is_decomposed_wrongly, bsym.subsymbols))


def refusal(bsym: BoundSymbol) -> str | None:
    """Why `bsym` cannot be fused, or None if it can."""
    symbol = bsym.sym
    if op_name(bsym) or (is_own_symbol(bsym) and composite_for(bsym)):
        return None
    if (symbol.executor is not None and symbol.id != lay_out.id) or symbol.is_fusion:
        return f"{symbol.name} belongs to another executor"
    if not (results := tensors(bsym.flat_outs)):
        return f"{symbol.name} returns no tensor"
    if reason := tensor_refusal(results) or _operand_refusal(bsym):
        return f"{symbol.name}: {reason}"
    if internals.only_renames(bsym) or symbol.id == internals.DETACH or composite_for(bsym):
        return None
    if has_float8((*bsym.flat_args, *results)) and _computes_on_floats(bsym):
        return f"{symbol.name} computes on float8"
    if symbol.is_prim or symbol.id in TRANSLATIONS:
        return _prim_refusal(bsym)
    if symbol.name in _KEPT_WHOLE and _KEPT_WHOLE[symbol.name][1](bsym):
        return f"{symbol.name}: {_KEPT_WHOLE[symbol.name][0]}"
    if not bsym.subsymbols:
        return f"{symbol.name} has no decomposition"
    return next(filter(None, (refusal(part) for part in bsym.subsymbols if not runs_on_host(part))), None)


def _computes_on_floats(bsym: BoundSymbol) -> bool:
    """Thunder would widen float8 for arithmetic that eager lacks, or rounds otherwise."""
    if bsym.subsymbols:
        return any(map(_computes_on_floats, bsym.subsymbols))
    is_float = any(dtype_of(x).is_floating_point for x in tensors((*bsym.flat_args, *bsym.flat_outs)))
    return is_float and bsym.sym.id in TRANSLATIONS and bsym.sym.id not in _MOVING


def runs_on_host(bsym: BoundSymbol) -> bool:
    """Arithmetic on numbers and CPU scalars. Inside a symbol that we claim, Python or torch does it beforehand."""
    if bsym.sym.id is PrimIDs.SHAPE:
        return True
    if not all(map(is_cpu_scalar, tensors((*bsym.flat_proxy_args, *bsym.flat_proxy_outs)))):
        return False
    return not tensors(bsym.flat_proxy_outs) or "emulator" not in debug_options.current().enable


def _operand_refusal(bsym: BoundSymbol) -> str | None:
    device = device_of(tensors(bsym.flat_outs)[0])
    for operand in tensors(bsym.flat_args):
        if reason := type_refusal(operand):
            return reason
        if device_of(operand) != device and (not is_cpu_scalar(operand) or has_float8([operand])):
            return "the tensors are on different devices"
    return None


def _is_claimed_product(bsym: BoundSymbol) -> bool:
    x, weight, *biases = map(shape_of, tensors(bsym.flat_args))
    is_few = has_few_rows(x, weight[::-1] if bsym.sym.id is PrimIDs.LINEAR else weight)
    return (is_few and all(len(bias) == 1 for bias in biases)) or "matmul" in debug_options.current().enable


def _prim_refusal(bsym: BoundSymbol) -> str | None:
    symbol = bsym.sym
    if symbol.id not in TRANSLATIONS:
        return f"{symbol.name} has no kernel form"
    if symbol.id in (PrimIDs.MATMUL, PrimIDs.LINEAR) and not _is_claimed_product(bsym):
        return f"{symbol.name} {LEFT_TO_TORCH}"
    try:
        translate_prim(Translator(), bsym)
    except GraphError as error:
        return f"{symbol.name}: {error}"
    return None
