"""Shapes and patterns that no constant of the schedulers is tuned on. They are reported apart from the yardstick."""

import torch
import torch.nn.functional as F

from .arguments import act, const, indices, loss_args, norm_args, rope_args
from .workloads import Workload, add_rms_norm, batch_norm_relu, layer_norm, rope


def packed_geglu(x):
    gate, up = x.chunk(2, dim=-1)
    return F.gelu(gate) * up


def gemma_norm(x, w):
    h = x.float()
    return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6) * (1 + w.float())).to(x.dtype)


def modulated_norm(x, scale, shift):
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)


def capped_softmax(scores):
    return (torch.tanh(scores / 50) * 50).softmax(-1)


def smoothed_cross_entropy(logits, target):
    return F.cross_entropy(logits, target, label_smoothing=0.1)


def interleaved_rope(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), dim=-1).flatten(-2)


def channel_norm(x, w):
    centred = x - x.mean(1, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(1, keepdim=True) + 1e-6) * w


def masked_mean_pool(x, mask):
    return (x * mask).sum(1) / mask.sum(1)


def embed_and_norm(table, ids, positions, w, b):
    return layer_norm(F.embedding(ids, table) + positions, w, b)


def merge_heads(x, gate):
    return x.transpose(1, 2).flatten(2) * torch.sigmoid(gate)


def row_scaled(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return x / scale, scale


HELD_OUT = {
    "packed_geglu": Workload(packed_geglu, (act(6144, 2 * 11008),)),
    "gemma_norm": Workload(gemma_norm, norm_args(24576, 2304, params=1)),
    "add_rms_norm_3584": Workload(add_rms_norm, norm_args(12000, 3584, 2, 1)),
    "layer_norm_1280_fp16": Workload(layer_norm, norm_args(48000, 1280, dtype=torch.float16)),
    "modulated_norm": Workload(modulated_norm, (act(48, 1024, 1152), act(48, 1152), act(48, 1152))),
    "capped_softmax": Workload(capped_softmax, (act(16, 12, 577, 577),)),
    "smoothed_cross_entropy": Workload(smoothed_cross_entropy, loss_args(6000, 32000)),
    "rope_96": Workload(rope, rope_args(4, 3072, 24, 6, 96), rereads=0),
    "interleaved_rope": Workload(
        interleaved_rope,
        (act(4, 4096, 32, 128), const(4096, 1, 64), const(4096, 1, 64)),
        rereads=0,
        tiny_args=(act(2, 4, 2, 8), const(4, 1, 4), const(4, 1, 4)),
    ),
    "channel_norm": Workload(channel_norm, (act(64, 192, 56, 56), act(192, 1, 1))),
    "batch_norm_relu_nchw": Workload(batch_norm_relu, (act(128, 512, 28, 28), act(512), act(512))),
    "masked_mean_pool": Workload(masked_mean_pool, (const(256, 384, 1024), const(256, 384, 1, values=torch.abs))),
    "embed_and_norm": Workload(
        embed_and_norm,
        (const(30522, 1024), indices(64, 512, below=30522), const(512, 1024), const(1024), const(1024)),
    ),
    "merge_heads": Workload(
        merge_heads,
        (act(8, 20, 2048, 128), act(8, 2048, 2560)),
        rereads=2,
        tiny_args=(act(2, 3, 4, 8), act(2, 4, 24)),
    ),
    "row_scaled": Workload(row_scaled, (const(10000, 7168),)),
}
