"""The yardstick: the memory-bound work that a fuser exists for, as plain PyTorch at the sizes real models use."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from .arguments import Argument, act, const, loss_args, norm_args, rope_args


@dataclass(frozen=True)
class Workload:
    """The arguments that require grad are differentiated in the train pass."""

    fn: Callable
    args: tuple[Argument, ...]
    liger: Callable | None = None
    random: bool = False
    rereads: int = 1  # Backward has to read as many bytes as this many leading arguments hold.
    tiny_args: tuple[Argument, ...] = ()  # Where shrinking `args` would not suit `fn`.
    only_mode: str | None = None
    transposes: bool = False  # The outer axis of one argument is the inner one of another.
    moves: int = 0  # The bytes that it has to move, where it touches only a part of an argument.

    @property
    def modes(self):
        if self.only_mode:
            return (self.only_mode,)
        return ("infer", "train") if any(arg.requires_grad for arg in self.args) else ("infer",)

    def shrunk_args(self):
        return self.tiny_args or tuple(arg.shrunk() for arg in self.args)


def bias_gelu(x, b):
    return F.gelu(x + b, approximate="tanh")


def swiglu(gate, up):
    return F.silu(gate) * up


def rms_norm(x, w):
    h = x.float()
    return w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def add_rms_norm(x, residual, w):
    h = x + residual
    return rms_norm(h, w), h


def layer_norm(x, w, b):
    return F.layer_norm(x, w.shape, w, b)


def dropout_add_layer_norm(x, residual, w, b):
    return F.layer_norm(residual + F.dropout(x, 0.1), w.shape, w, b)


def softmax(x):
    return x.softmax(-1)


def masked_softmax(scores, mask):
    return (scores * 0.125 + mask).softmax(-1)


def cross_entropy(logits, target):
    return F.cross_entropy(logits.float(), target)


def rotate(x, cos, sin):
    lo, hi = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-hi, lo), dim=-1) * sin


def rope(q, k, cos, sin):
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return rotate(q.transpose(1, 2), cos, sin), rotate(k.transpose(1, 2), cos, sin)


def qk_norm_rope(q, k, wq, wk, cos, sin):
    return rope(rms_norm(q, wq), rms_norm(k, wk), cos, sin)


def transpose_add(a, b):
    return torch.relu(a + b.t())


def column_sum(x):
    return x.sum(0)


def squared_norm(x):
    return x.float().square().sum()


def batch_norm_relu(x, w, b):
    return F.batch_norm(x, None, None, w, b, training=True).relu()


def group_norm_silu(x, w, b):
    return F.silu(F.group_norm(x, 32, w, b))


def adam_update(p, g, m, v):
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * g * g
    return p - 1e-3 * m / (v.sqrt() + 1e-8), m, v


def liger(name, call):
    """Defers the import, so that the other peers run where Liger is not installed."""

    def run(*args):
        from liger_kernel.transformers import functional

        return call(getattr(functional, name), *args)

    return run


LIGER_RMS = liger("liger_rms_norm", lambda f, x, w: f(x, w, 1e-6))
LIGER_ADD_RMS = liger("liger_fused_add_rms_norm", lambda f, x, r, w: f(x, r, w, 1e-6))
LIGER_LN = liger("liger_layer_norm", lambda f, x, w, b: f(x, w, b, 1e-5))
LIGER_SOFTMAX = liger("liger_softmax", lambda f, x: f(x))
LIGER_SWIGLU = liger("liger_swiglu", lambda f, a, b: f(a, b))
LIGER_CE = liger("liger_cross_entropy", lambda f, x, t: f(x, t))
LIGER_ROPE = liger("liger_rope", lambda f, q, k, c, s: f(q.transpose(1, 2), k.transpose(1, 2), c, s))


YARDSTICK = {
    "bias_gelu": Workload(bias_gelu, norm_args(16384, 4096, params=1)),
    "swiglu": Workload(swiglu, norm_args(8192, 14336, 2, 0), LIGER_SWIGLU, rereads=2),
    "rms_norm": Workload(rms_norm, norm_args(16384, 4096, params=1), LIGER_RMS),
    "add_rms_norm": Workload(add_rms_norm, norm_args(8192, 8192, 2, 1), LIGER_ADD_RMS),
    "layer_norm_768": Workload(layer_norm, norm_args(65536, 768), LIGER_LN),
    "layer_norm_5120": Workload(layer_norm, norm_args(16384, 5120), LIGER_LN),
    "dropout_add_ln": Workload(dropout_add_layer_norm, norm_args(16384, 4096, 2), random=True),
    "softmax_4k": Workload(softmax, norm_args(16384, 4096, params=0), LIGER_SOFTMAX),
    "softmax_128k": Workload(softmax, norm_args(1024, 131072, params=0)),
    "masked_softmax": Workload(masked_softmax, (act(8, 16, 1024, 1024), const(8, 1, 1, 1024))),
    "cross_entropy_128k": Workload(cross_entropy, loss_args(4096, 128256), LIGER_CE),
    "cross_entropy_50257": Workload(cross_entropy, loss_args(8192, 50257), LIGER_CE),
    "rope": Workload(rope, rope_args(2, 8192, 32, 8, 128), LIGER_ROPE, rereads=0),
    "qk_norm_rope": Workload(qk_norm_rope, rope_args(2, 8192, 32, 8, 128, normed=True), rereads=2),
    "transpose_add": Workload(transpose_add, (const(8192, 8192), const(8192, 8192)), transposes=True),
    "column_sum": Workload(column_sum, (const(32768, 4096),)),
    "squared_norm": Workload(squared_norm, (const(16384, 8192),)),
    "batch_norm_relu": Workload(
        batch_norm_relu, (act(64, 256, 56, 56, memory_format=torch.channels_last), act(256), act(256))
    ),
    "group_norm_silu": Workload(
        group_norm_silu, (act(32, 320, 64, 64), act(320), act(320)), tiny_args=(act(2, 64, 4, 4), act(64), act(64))
    ),
    "adam_update": Workload(adam_update, (const(4096, 8192, dtype=torch.float32, values=torch.abs),) * 4),
}
