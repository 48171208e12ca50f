"""Scans, scatters, top-k, float8 and products of few rows, through Thunder and through the backend."""

import pytest
import torch
import torch.nn.functional as F

from tests.backend.support import assert_same, backend, launches, randn
from tests.frontend.support import WAYS, jit
from thunder_fuser import fusions, why_unfused
from thunder_fuser.program.products import has_few_rows

FLOAT8 = torch.float8_e4m3fn

pytestmark = pytest.mark.usefixtures("eager_for_inductor")


@pytest.fixture(params=["jit", "backend", *(pytest.param(way, marks=pytest.mark.slow) for way in ("fx", "dynamic"))])
def wrap(request):
    return WAYS[request.param]


def assert_fused(wrap, fn, *args, unfused=(), **tolerances):
    compiled = wrap(fn)
    assert_same(compiled, fn, args, **tolerances)
    assert launches(compiled)
    assert {reason.split()[0].strip(":") for reason in why_unfused(compiled)} <= set(unfused), why_unfused(compiled)
    return compiled


def test_scans(wrap, device):
    def fn(x):
        best = x.T.cummax(0)
        return F.logsigmoid(x).cumsum(1).exp(), x.cumprod(0), x.logcumsumexp(-1), *best, x.sin().cumsum_(0)

    assert_fused(wrap, fn, randn(device, 3, 10))


def test_a_router(wrap, device):
    def fn(logits):
        weights, experts = logits.softmax(-1).topk(3, -1)
        return weights / weights.sum(-1, keepdim=True), experts

    assert_fused(wrap, fn, randn(device, 5, 16))


def test_messages_and_embeddings(wrap, device):
    def fn(nodes, weight, source, target):
        summed = torch.zeros_like(nodes).index_add(0, target, nodes[source] * weight)
        return summed + F.embedding(source[:6], nodes, padding_idx=1)

    edges = torch.randint(6, (2, 20), device=device)
    assert_fused(wrap, fn, randn(device, 6, 4), randn(device, 20, 1), edges[0].clone(), edges[1].clone())


def test_in_place_forms(wrap, device):
    def fn(x, values, index):
        y = x * 2
        y.index_add_(0, index, values)
        y[1:, 2] = values[0, 0]
        y[x > 1] = 0.5
        y[index, 1:3] = values[:, :2]
        return y.scatter_reduce_(0, index[:, None].expand(-1, 4), values, "amax")

    assert_fused(wrap, fn, randn(device, 5, 4), randn(device, 2, 4), torch.tensor([3, 0], device=device))


def test_results_have_eagers_strides(wrap, device):
    def fn(x, values, index):
        return x.T.index_put((index,), values), x.T.index_fill(0, index, 1.0), x.T.index_copy(0, index, values)

    assert_fused(wrap, fn, randn(device, 4, 5, grad=False), randn(device, 2, 4, grad=False), torch.arange(2).to(device))


def assign(key):
    return lambda cache, k, at: cache.__setitem__(key(at), k)


CACHE_WRITES = {
    "index_copy_": lambda cache, k, at: cache.index_copy_(2, at, k),
    "positions": assign(lambda at: (slice(None), slice(None), at)),
    "slice": assign(lambda at: (slice(None), slice(None), slice(3, 5))),
    "positions in a layer": lambda cache, k, at: cache.__setitem__((1, slice(None), at), k[0]),
    "slice of a layer": lambda cache, k, at: cache.__setitem__((1, slice(None), slice(3, 5)), k[0]),
    "positions in a head": lambda cache, k, at: cache.__setitem__((1, 2, at), k[0, 0]),
    "view of a layer": lambda cache, k, at: cache[1].index_copy_(1, at, k[0]),
}


@pytest.mark.parametrize("write", CACHE_WRITES)
def test_a_cache_is_written_in_place_by_the_kernel_that_makes_the_value(write, wrap, device):
    def fn(cache, x, at):
        CACHE_WRITES[write](cache, x.sin(), at)
        return F.scaled_dot_product_attention(x, cache, cache)

    cache, x = randn(device, 2, 3, 40, 8, grad=False), randn(device, 2, 3, 2, 8, grad=False)
    attention = ("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_efficient_attention", "attention")
    compiled = assert_fused(wrap, fn, cache, x, torch.tensor([7, 2], device=device), unfused=attention)
    (fusion,) = fusions(compiled)
    assert all(output.op == "input" for output in fusion.graph.outputs)
    assert [value.op for _, value in fusion.graph.updates] == ["scatter"]
    assert launches(compiled) == 1


def test_the_old_cache_and_a_copy_of_the_new_one_stay_as_they_were(wrap, device):
    def fn(cache, other, k, at):
        new = cache.index_copy(0, at, k)
        old = cache.sum(0)
        cache.copy_(new)
        other[at] = k
        first = other.clone()
        other[at] = other[at] * 2
        return old, first

    cache, k = randn(device, 12, 4, grad=False), randn(device, 2, 4, grad=False)
    assert_fused(wrap, fn, cache, cache + 1, k, torch.tensor([7, 2], device=device))


def test_float8_is_converted_and_moved(wrap, device):
    def fn(x, index):
        scale = x.detach().abs().amax(-1, keepdim=True) / 448
        small = (x / scale).to(FLOAT8)
        moved = torch.cat([x.to(torch.float8_e5m2).T, small.detach().float().to(torch.float8_e5m2).T])[index]
        return small.float() * scale, moved.detach().float()

    assert_fused(wrap, fn, randn(device, 3, 8), torch.tensor([9, 2], device=device))
    x = randn(device, 3, 8, grad=False)
    assert torch.equal(wrap(lambda x: (x * 99).to(FLOAT8))(x).view(torch.uint8), (x * 99).to(FLOAT8).view(torch.uint8))


def test_arithmetic_on_float8_is_left_to_torch(wrap, device):
    with pytest.raises(Exception, match=r"(?i)float8"):
        wrap(lambda x: x.to(FLOAT8).exp())(randn(device, 4, grad=False))


@pytest.mark.parametrize(("rows", "is_fused"), [(2, True), (9, False)])
def test_products_of_few_rows_join_the_region(rows, is_fused, wrap, device):
    def fn(x, gate, up, bias):
        h = F.rms_norm(x, (64,))
        return F.silu(F.linear(h, gate, bias)) * (h @ up) + torch.addmm(bias, h, up)

    args = [randn(device, *shape, grad=False) / 8 for shape in [(rows, 64), (16, 64), (64, 16), (16,)]]
    compiled = assert_fused(wrap, fn, *args, unfused=("linear", "matmul", "mm", "addmm"))
    if wrap is not WAYS["dynamic"]:
        assert (why_unfused(compiled) == []) == (len(fusions(compiled)) == 1) == is_fused


@pytest.mark.parametrize("norm", [F.rms_norm, F.layer_norm], ids=lambda norm: norm.__name__)
@pytest.mark.parametrize("wrap", [jit, backend], ids=["jit", "backend"])  # Sizes that change leave a layer to cuBLAS.
def test_a_norm_between_layers_on_one_row_needs_no_kernel(norm, wrap, device):
    def fn(h, scale, gate, up, down):
        for _ in range(2):
            normed = norm(h, scale.shape, scale)
            h = h + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)
        return h

    shapes = (1, 256), (256,), (96, 256), (96, 256), (256, 96)
    args = [randn(device, *shape, grad=False) / (8 if shape[0] in (96, 256) else 1) for shape in shapes]
    assert launches(assert_fused(wrap, fn, *args, rtol=1e-4, atol=1e-4)) == 4


def test_a_large_weight_is_left_to_cublas_from_fewer_rows_on():
    weights = (4096, 1024), (4096, 14336)
    assert [has_few_rows((rows, 4096), weight) for weight in weights for rows in (4, 8)] == [True, True, True, False]


def test_a_view_of_an_intermediate_shows_every_assignment(wrap, device):
    def fn(x):
        y = x * 1.5
        y[0] = 3.0
        rest = y[1:]
        y[:, 2] = 7.0
        return rest + 1

    assert_fused(wrap, fn, randn(device, 3, 4, grad=False))


def test_a_contiguous_copy_of_the_old_cache_is_taken_before_the_write(wrap, device):
    def fn(cache, k, at):
        transposed, new = cache.t(), cache.index_copy(0, at, k)
        old = transposed.contiguous()
        cache.copy_(new)
        return old

    cache, k = randn(device, 3, 4, grad=False), randn(device, 2, 4, grad=False)
    assert_fused(wrap, fn, cache, k, torch.tensor([2, 0], device=device))
