"""Other patterns of each of the frontier's kinds, and the norms and losses that are hardest to schedule."""

import torch
import torch.nn.functional as F

from .arguments import act, consecutive, const, indices, loss_args, norm_args, weight, zipf
from .frontier import FP32, NHWC, decode_mlp, mlp_args
from .workloads import Workload, batch_norm_relu, layer_norm, rms_norm, rotate

E4M3_MAX = 448


def capped_cross_entropy(logits, target):
    return F.cross_entropy((torch.tanh(logits / 30) * 30).float(), target)


def outer_softmax(x):
    return x.softmax(1)


def outer_layer_norm(x, w, b):
    return layer_norm(x.transpose(1, 2), w, b).transpose(1, 2)


def pairwise_distances(a, b):
    return (a.unsqueeze(1) - b.unsqueeze(0)).square().sum(-1).sqrt()


def cumsum(x):
    return x.cumsum(-1)


def logcumsumexp(x):
    return x.logcumsumexp(-1)


def cummax(x):
    return x.cummax(-1).values


def write_kv_cache(cache, k, cos, sin, positions):
    return cache.index_copy_(2, positions, rotate(k.transpose(1, 2), cos, sin))


def kv_cache_args(batch, heads, tokens, capacity, dim):
    cache, k = const(batch, heads, capacity, dim), const(batch, tokens, heads, dim)
    return cache, k, const(tokens, dim), const(tokens, dim), indices(tokens, below=capacity, draw=consecutive)


def embedding(table, tokens):
    return F.embedding(tokens, table)


def scatter_add(base, values, index):
    return base.scatter_add(1, index, values.relu())


def avg_pool(x):
    return F.avg_pool2d(x, 3, 1, 1)


def bicubic(x):
    return F.interpolate(x, scale_factor=2, mode="bicubic")


def bilinear_resize(x):
    return F.interpolate(x, size=[size * 10 // 7 for size in x.shape[2:]], mode="bilinear")


def reflect_pad(x):
    return F.pad(x.relu(), (3, 3, 3, 3), mode="reflect")


def pixel_shuffle(x):
    return F.leaky_relu(F.pixel_shuffle(x, 2), 0.1)


def depthwise_conv(x, w):
    return F.silu(F.conv2d(x, w, padding=1, groups=w.shape[0]))


def top_8(logits):
    return tuple(logits.topk(8, -1))


def quantize(x, axes):
    scale = x.float().abs().amax(axes, keepdim=True).clamp(min=1e-12) / E4M3_MAX
    return (x.float() / scale).to(torch.float8_e4m3fn), scale


def fp8_1x128(x):
    codes, scale = quantize(x.view(len(x), -1, 128), (2,))
    return codes.view(x.shape), scale


def fp8_128x128(x):
    codes, scale = quantize(x.view(len(x) // 128, 128, -1, 128), (1, 3))
    return codes.view(x.shape), scale


def fp8_tensor(x):
    return quantize(x, (0, 1))


def fp8_delayed(x, scale):
    """The scale is an earlier step's, so one read gives the codes and the next step's maximum."""
    return (x.float() * scale).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn), x.abs().amax()


def decode_qkv(x, w, wq, wk, wv, cos, sin):
    h = F.rms_norm(x, w.shape, w)
    q, k, v = (F.linear(h, matrix).view(len(x), -1, len(cos)) for matrix in (wq, wk, wv))
    return rotate(q, cos, sin), rotate(k, cos, sin), v


def down_projection(h, down, residual):
    return residual + F.linear(h, down)


_KV_ARGS = kv_cache_args(8, 8, 4096, 16384, 128)
_QKV_WEIGHTS = weight(4096, 4096), weight(1024, 4096), weight(1024, 4096)

PATTERNS = {
    "batch_norm_matrix": Workload(batch_norm_relu, norm_args(4096, 256)),
    "capped_cross_entropy": Workload(capped_cross_entropy, loss_args(1024, 128256)),
    "rms_norm_32768": Workload(rms_norm, norm_args(2048, 32768, params=1), only_mode="train"),
    "layer_norm_131072": Workload(layer_norm, norm_args(512, 131072), only_mode="train"),
    "outer_softmax": Workload(outer_softmax, (act(16, 1024, 4096),)),
    "outer_layer_norm": Workload(outer_layer_norm, (act(32, 768, 2048), act(768), act(768))),
    "pairwise_distances": Workload(pairwise_distances, (act(4096, 32, **FP32), act(3200, 32, **FP32)), rereads=2),
    "cumsum_vector": Workload(cumsum, (const(2**25, **FP32),)),
    "cumsum_rows": Workload(cumsum, (act(8192, 4096, **FP32),), rereads=0),
    "logcumsumexp": Workload(logcumsumexp, (act(16384, 2048, **FP32),)),
    "cummax": Workload(cummax, (const(8192, 4096, **FP32),)),
    "kv_cache_write": Workload(
        write_kv_cache,
        _KV_ARGS,
        tiny_args=kv_cache_args(2, 2, 3, 8, 8),
        moves=_KV_ARGS[1].nbytes + sum(arg.nbytes for arg in _KV_ARGS[1:]),
    ),
    "embedding_zipf": Workload(
        embedding, (act(32000, 1024), indices(16, 2048, below=32000, draw=zipf)), rereads=0, only_mode="train"
    ),
    "scatter_add": Workload(
        scatter_add, (const(4096, 1024, **FP32), const(4096, 4096, **FP32), indices(4096, 4096, below=1024))
    ),
    "avg_pool_3x3": Workload(avg_pool, (act(64, 256, 56, 56),), rereads=0),
    "bicubic": Workload(bicubic, (act(16, 64, 128, 128),), rereads=0),
    "bilinear_resize": Workload(bilinear_resize, (act(32, 64, 112, 112),), rereads=0),
    "reflect_pad": Workload(reflect_pad, (act(16, 64, 256, 256),)),
    "pixel_shuffle": Workload(pixel_shuffle, (act(16, 256, 128, 128),)),
    "depthwise_3x3": Workload(depthwise_conv, (act(64, 256, 56, 56), act(256, 1, 3, 3))),
    "depthwise_3x3_nhwc": Workload(depthwise_conv, (act(64, 256, 56, 56, **NHWC), act(256, 1, 3, 3))),
    # In 16 bits the largest logits would tie, and torch leaves the order of a tie open.
    "top_8": Workload(top_8, (const(256, 128256, **FP32),), tiny_args=(const(2, 40, **FP32),)),
    "fp8_1x128": Workload(fp8_1x128, (const(16384, 7168),), tiny_args=(const(3, 256),)),
    "fp8_128x128": Workload(fp8_128x128, (const(18432, 7168),), tiny_args=(const(128, 256),)),
    "fp8_tensor": Workload(fp8_tensor, (const(8192, 7168),)),
    "fp8_delayed": Workload(fp8_delayed, (const(16384, 7168), const(values=lambda x: x.abs() + 64, **FP32))),
    "decode_qkv": Workload(decode_qkv, (const(1, 4096), const(4096), *_QKV_WEIGHTS, const(128), const(128))),
    "decode_mlp_2": Workload(decode_mlp, mlp_args(2)),
    "decode_mlp_4": Workload(decode_mlp, mlp_args(4)),
    "decode_mlp_8": Workload(decode_mlp, mlp_args(8)),
    "down_projection": Workload(down_projection, (const(1, 14336), weight(4096, 14336), const(1, 4096))),
}
