"""Runs eager PyTorch with a deliberate error in every op that rounds, which shows what a right result may be.

This is for whole programs what `diagnostics.reference` is for graphs. Each op errs by its own dtype's precision, so
a bfloat16 tensor loosens only the elements that depend on it.
"""

import random

import torch
from torch._decomp import get_decompositions
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from thunder_fuser.diagnostics.error_scales import error_growth
from thunder_fuser.diagnostics.reference import APPROXIMATION, LAST_PLACES

aten = torch.ops.aten


def _ops(names):
    return {getattr(aten, name) for name in names.split()}


def _var_mean(x, dim=None, *, correction=None, keepdim=False):
    """Torch's decomposition ends in a primitive, which would hide the error of the mean."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.mean(dim, keepdim=True)
    squares = (wide - mean).square().sum(dim, keepdim=keepdim)
    degrees = x.numel() // max(mean.numel(), 1) - (1 if correction is None else correction)
    return (squares / degrees).to(x.dtype), mean.reshape(squares.shape).to(x.dtype)


# Terms can cancel inside these, so their steps err one by one.
_COMPOSITES = get_decompositions(
    _ops(
        "_softmax _softmax_backward_data _log_softmax _log_softmax_backward_data logsumexp gelu gelu_backward "
        "silu_backward sigmoid_backward tanh_backward native_layer_norm native_layer_norm_backward native_group_norm "
        "native_group_norm_backward native_batch_norm native_batch_norm_backward"
    )
) | {aten.var_mean.correction: _var_mean, aten.var.correction: lambda *args, **kwargs: _var_mean(*args, **kwargs)[0]}
_APPROXIMATED = _ops("exp tanh erf sigmoid silu softplus softplus_backward")
_ADDITIONS = _ops("add sub rsub")
_ELEMENTWISE = _APPROXIMATED | _ADDITIONS | _ops("mul div reciprocal pow sqrt rsqrt log log1p")
_SUMS = _ops("sum mean")
_PRODUCTS = _ops("mm bmm mv dot")
_SCATTERS = _ops("scatter_add index_add embedding_dense_backward index_put _index_put_impl_ scatter_reduce")
_SCANS = _ops("cumsum cumprod logcumsumexp")
# Each element is a short sum of products, without a negative factor of the op's own.
_WINDOWS = _ops(
    "addmm avg_pool2d avg_pool3d avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d _adaptive_avg_pool3d "
    "_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward max_pool2d_with_indices_backward "
    "max_pool3d_with_indices_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward unfold_backward col2im "
    "convolution convolution_backward"
)
_WINDOWS |= {
    getattr(aten, f"{name}{rank}d_backward")
    for name in ("reflection_pad", "replication_pad", "upsample_nearest", "_upsample_nearest_exact")
    for rank in (1, 2, 3)
}
_RESIZES = {
    getattr(aten, f"upsample_{mode}{way}")
    for mode in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")
    for way in ("", "_backward")
}
_ROUNDING = _ELEMENTWISE | _SUMS | _PRODUCTS | _SCATTERS | _SCANS | _WINDOWS | _RESIZES


class Perturbed(TorchDispatchMode):
    """One evaluation. Numbers 2n and 2n + 1 have opposite errors, and in the first pair all errors have one sign.

    `approximates` says that the program has 16-bit values, for which kernels may use approximate math.
    """

    def __init__(self, number, *, approximates):
        super().__init__()
        self.number, self.approximates, self.rng = number, approximates, random.Random(number // 2)
        self.in_composite = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.in_composite:  # Here autograd is bypassed, which would otherwise have expanded an alias like `square`.
            with self:
                if (expanded := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return expanded
        before = (args[0].clone(), *args[1:]) if op.overloadpacket is aten._index_put_impl_ else args
        result = op(*args, **kwargs)
        if op in _COMPOSITES and args[0].numel():
            return self._in_steps(op, args, kwargs, result)
        if op.overloadpacket in _ROUNDING and not _only_selects(op.overloadpacket, args):
            for position, each in enumerate(result) if isinstance(result, tuple) else [(None, result)]:
                if each is not None and each.is_floating_point() and each.numel():
                    self._perturb(op, before, kwargs, each, position)
        return result

    def _perturb(self, op, args, kwargs, result, position):
        def in_float64(change):
            def changed(x):
                return change(x.to(torch.float64, copy=True)) if x.is_floating_point() else x

            operands = tree_map_only(torch.Tensor, changed, args)
            wide = op(*operands, **{name: value for name, value in kwargs.items() if name != "dtype"})
            return wide if position is None else wide[position]

        wide = in_float64(lambda x: x)
        error = self._error_bound(op.overloadpacket, args, result, wide, in_float64) * self._noise(wide)
        result.copy_(wide.where(~error.isfinite(), wide + error))  # The copy keeps eager's strides.

    def _in_steps(self, op, args, kwargs, results):
        """Writes into eager's results, since a decomposition may choose other dtypes and strides."""
        outer, self.in_composite = self.in_composite, True
        with self:
            stepwise = _COMPOSITES[op](*args, **kwargs)
        self.in_composite = outer
        pairs = zip(results, stepwise, strict=True) if isinstance(results, tuple) else [(results, stepwise)]
        for result, value in pairs:
            if result is not None and value is not None:
                error = value.double().abs().nan_to_num(0, 0) * _storage_error(result.dtype) * self._noise(value)
                result.copy_((value + error).reshape(result.shape))
        return results

    def _error_bound(self, op, args, result, wide, in_float64):
        working = LAST_PLACES * torch.finfo(torch.promote_types(result.dtype, torch.float32)).eps
        stored, magnitude = _storage_error(result.dtype), wide.abs()
        if op in _SCATTERS:  # Atomics round each partial sum to the tensor's dtype, in any order.
            return (working + stored) * in_float64(torch.abs) * in_float64(torch.ones_like).sqrt()
        if op in _SCANS:
            count = args[0].shape[args[1]] if args[0].ndim else 1
            terms = in_float64(torch.abs) if op is aten.cumsum else magnitude + (op is aten.logcumsumexp)
            return working * terms * (count**0.5 if op is aten.cumprod else error_growth(count)) + stored * magnitude
        if op in _WINDOWS:
            return working * in_float64(torch.abs) + stored * magnitude
        if op in _RESIZES:  # A weight comes from a float32 position, whose last place grows with the image.
            longest = max(*args[0].shape[2:], *wide.shape[2:])
            terms = max(args[0].numel() / wide.numel(), 1) * args[0].double().abs().nan_to_num(0, 0).max()
            return working * terms * (1 + longest / LAST_PLACES) + stored * magnitude
        if op in _SUMS or op in _PRODUCTS:
            count = args[0].shape[-1] if op in _PRODUCTS else args[0].numel() // wide.numel()
            norm = (in_float64(torch.square) / (max(count, 1) if op is aten.mean else 1)).sqrt()
            return working * (magnitude + norm) * error_growth(count) + stored * magnitude
        if op in _APPROXIMATED and self.approximates and result.dtype != torch.float64:
            working = APPROXIMATION
        is_backward = torch._C._current_graph_task_id() != -1
        if op in _ADDITIONS and is_backward:  # The parts of a gradient may be added in any order.
            magnitude = sum(abs(operand.double()) for operand in args if isinstance(operand, torch.Tensor))
        elif op in (*_ADDITIONS, aten.mul) and not (is_backward or self.in_composite):
            # What needs no rounding stays exact. A float64 result has rounded unless float32 can hold it.
            magnitude = magnitude * (result.float() != wide)
        return (working + stored) * magnitude

    def _noise(self, values):
        """Between a half and one in size. It is a hash of the value: as with rounding, equal values err alike."""
        mantissa, exponent = values.double().nan_to_num(0, 0, 0).frexp()
        phase = mantissa * self.rng.uniform(1e6, 2e6) + exponent * self.rng.random() + self.rng.random()
        noise = phase.remainder(1) - 0.5
        noise = noise + torch.full_like(noise, 0.5).copysign(noise)
        return (noise.abs() if self.number < 2 else noise) * (-1) ** self.number


def _only_selects(op, args):
    if op in (aten.index_put, aten._index_put_impl_):
        return not (len(args) > 3 and args[3])
    return op is aten.scatter_reduce and args[4] in ("amax", "amin")


def _storage_error(dtype):
    """Enough to tip the rounding of a float32 value to 16 bits either way."""
    return torch.finfo(dtype).eps / 2 if dtype.itemsize == 2 else 0
