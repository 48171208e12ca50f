"""Memory-bound work beyond norms and activations: scans, scatters, windows, selection, float8 and one-row matmuls."""

import torch
import torch.nn.functional as F

from .arguments import act, const, indices, weight
from .workloads import Workload, group_norm_silu

FP32 = {"dtype": torch.float32}
NHWC = {"memory_format": torch.channels_last}


def descending(x):
    return x.sort(-1, descending=True).values


def nucleus_mask(sorted_logits):
    probabilities = sorted_logits.float().softmax(-1)
    return sorted_logits.masked_fill(probabilities.cumsum(-1) - probabilities > 0.9, 0.0)


def decay_scan(gate):
    return F.logsigmoid(gate.float()).cumsum(1).exp().to(gate.dtype)


def embed_positions(table, positions, tokens):
    return F.embedding(tokens, table) * 32 + positions


def pass_messages(nodes, weight, source, target):
    return torch.zeros_like(nodes).index_add(0, target, nodes[source] * weight)


def route_experts(logits):
    weights, _ = logits.softmax(-1).topk(8, -1)
    return weights / weights.sum(-1, keepdim=True)


def fp8_rows(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (x.float() / scale).to(torch.float8_e4m3fn), scale


def relu_max_pool(x):
    return F.max_pool2d(x.relu(), 3, 2, 1)


def mean_2x2(x):
    batch, channels, height, width = x.shape
    return x.view(batch, channels, height // 2, 2, width // 2, 2).mean((3, 5))


def upsample_add(low, skip):
    return F.interpolate(low, scale_factor=2, mode="bilinear") + skip


def shifted_windows(x, w, b):
    _, height, width, channels = x.shape
    x = F.layer_norm(x, w.shape, w, b).roll((-3, -3), (1, 2))
    return x.view(-1, height // 7, 7, width // 7, 7, channels).permute(0, 1, 3, 2, 4, 5).reshape(-1, 49, channels)


def max_over_tokens(x):
    return x.max(1).values


def lstm_cell(from_input, from_hidden, cell):
    i, f, g, o = (from_input + from_hidden).chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def focal_loss(logits, target):
    p = logits.sigmoid()
    missed = 1 - (p * target + (1 - p) * (1 - target))
    return (F.binary_cross_entropy_with_logits(logits, target, reduction="none") * missed**2).mean()


def short_causal_conv(x, w):
    return F.silu(F.conv1d(x, w, padding=3, groups=w.shape[0])[..., : x.shape[-1]])


def decode_mlp(x, w, gate, up):
    h = F.rms_norm(x, w.shape, w)
    return F.silu(F.linear(h, gate)) * F.linear(h, up)


def mlp_args(rows):
    return const(rows, 4096), const(4096), weight(14336, 4096), weight(14336, 4096)


FRONTIER = {
    "nucleus_mask": Workload(nucleus_mask, (const(256, 128256, values=descending),)),
    "decay_scan": Workload(decay_scan, (act(8, 4096, 1024),)),
    "embed_positions": Workload(
        embed_positions, (act(32000, 1024), act(2048, 1024), indices(16, 2048, below=32000)), rereads=0
    ),
    "pass_messages": Workload(
        pass_messages, (act(100000, 128, **FP32), const(1000000, 1, **FP32), *[indices(1000000, below=100000)] * 2)
    ),
    "route_experts": Workload(route_experts, (act(65536, 128, **FP32),), tiny_args=(act(4, 16, **FP32),)),
    "fp8_rows": Workload(fp8_rows, (const(16384, 7168),)),
    "relu_max_pool": Workload(relu_max_pool, (act(64, 64, 112, 112, **NHWC),)),
    "mean_2x2": Workload(mean_2x2, (act(64, 128, 112, 112),), rereads=0),
    "upsample_add": Workload(
        upsample_add,
        (act(16, 256, 64, 64), act(16, 256, 128, 128)),
        rereads=0,
        tiny_args=(act(2, 3, 4, 4), act(2, 3, 8, 8)),
    ),
    "shifted_windows": Workload(
        shifted_windows, (act(128, 56, 56, 96), act(96), act(96)), tiny_args=(act(2, 14, 14, 8), act(8), act(8))
    ),
    "group_norm_nhwc": Workload(
        group_norm_silu,
        (act(32, 320, 64, 64, **NHWC), act(320), act(320)),
        tiny_args=(act(2, 64, 4, 4, **NHWC), act(64), act(64)),
    ),
    "max_over_tokens": Workload(max_over_tokens, (act(64, 512, 1024, **FP32),), rereads=0),
    "lstm_cell": Workload(
        lstm_cell,
        (act(4096, 8192), act(4096, 8192), act(4096, 2048)),
        rereads=3,
        tiny_args=(act(4, 32), act(4, 32), act(4, 8)),
    ),
    "focal_loss": Workload(
        focal_loss, (act(400000, 80, **FP32), const(400000, 80, values=torch.sigmoid, **FP32)), rereads=2
    ),
    "short_causal_conv": Workload(short_causal_conv, (act(8, 2048, 2048), act(2048, 1, 4))),
    "decode_mlp": Workload(decode_mlp, mlp_args(1)),
}
