"""What shares a region and what is saved. These only trace, on fake tensors of real sizes."""

import time

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.frontend.support import fake, saved, traced, work
from thunder_fuser import fusions

ROWS, WIDTH = 4096, 1024
WHOLE = (ROWS, WIDTH)


def rms_norm(x, w):
    h = x.float()
    return w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def big(jitted):
    return [dtype for shape, dtype in saved(jitted) if torch.Size(shape).numel() >= ROWS * WIDTH]


@pytest.mark.parametrize(
    "fn",
    [
        rms_norm,
        lambda x, w: F.gelu(F.layer_norm(x, w.shape, w, w)),
        lambda x, w: F.dropout(x * w, 0.1).exp(),
        lambda x, w: (x + w).softmax(-1),
        lambda x, w: F.batch_norm(x, None, None, w, w, training=True).relu(),
    ],
)
def test_one_narrow_tensor_is_saved(fn):
    jitted = traced(fn, fake(*WHOLE), fake(WIDTH))
    assert big(jitted) == [torch.bfloat16]
    assert work(jitted).count("fusion") == 1 and work(jitted, backward=True) == ["fusion"]


def test_cross_entropy_saves_only_the_narrow_logits():
    def fn(logits, labels):
        return F.cross_entropy(logits.float().view(-1, WIDTH), labels.view(-1))

    jitted = traced(fn, fake(2, ROWS // 2, WIDTH), fake(2, ROWS // 2, dtype=torch.int64))
    assert big(jitted) == [torch.bfloat16]
    assert not {"sum", "amax"} & {node.op for node in fusions(jitted)[1].graph.nodes}


def test_a_gated_mlp_has_one_region_between_matmuls():
    def fn(x, w, gate, up, down):
        h = rms_norm(x, w)
        return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)

    jitted = traced(fn, fake(*WHOLE), fake(WIDTH), *(fake(WIDTH, WIDTH) for _ in range(3)))
    assert work(jitted) == ["fusion", "linear", "linear", "fusion", "linear", "fusion"]
    assert work(jitted, backward=True).count("fusion") == 2
    assert big(jitted) == [torch.bfloat16] * 5  # x, its norm, both projections and their product.


def test_a_bias_gradient_joins_the_region_that_makes_its_operand():
    jitted = traced(lambda x, w, b: F.gelu(F.linear(x, w, b)), fake(*WHOLE), fake(WIDTH, WIDTH), fake(WIDTH))
    assert work(jitted, backward=True).count("fusion") == 1


def test_no_float32_value_crosses_between_regions():
    def fn(x, w):
        for _ in range(3):
            x = x + rms_norm(x, w[0]) @ w
        return x

    for fusion in fusions(traced(fn, fake(*WHOLE), fake(WIDTH, WIDTH))):
        assert all(node.dtype == torch.bfloat16 for node in fusion.graph.outputs if node.shape == WHOLE)


def test_work_is_not_hoisted_where_memory_would_grow():
    def fn(x, w):
        h = x @ w
        return [(h * (i + 2)) @ w for i in range(6)]

    jitted = traced(fn, fake(*WHOLE, grad=False), fake(WIDTH, WIDTH, grad=False))
    assert [len(fusion.graph.outputs) for fusion in fusions(jitted)] == [1] * 6


def test_a_table_under_a_broadcast_is_computed_once():
    def fn(x, angles, w):
        table = angles.cos().bfloat16()
        return ((x * table) @ w) * table

    jitted = traced(fn, fake(8, *WHOLE), fake(*WHOLE, dtype=torch.float32, grad=False), fake(WIDTH, WIDTH))
    assert sum(node.op == "cos" for fusion in fusions(jitted) for node in fusion.graph.nodes) == 1


def test_a_transposed_read_is_not_repeated():
    def fn(x, w):
        h = x.t() + 1
        return h + F.layer_norm(h, (WIDTH,)) @ w

    jitted = traced(fn, fake(WIDTH, ROWS, grad=False), fake(WIDTH, WIDTH, grad=False))
    assert sum(node.op == "permute" for fusion in fusions(jitted) for node in fusion.graph.nodes) == 1


def test_views_between_matmuls_are_left_to_torch():
    jitted = traced(lambda x, w: (x.view(-1, WIDTH) @ w.t()).view(2, -1), fake(2, 8, WIDTH), fake(WIDTH, WIDTH))
    assert not fusions(jitted)


def test_a_checkpoint_saves_only_its_inputs():
    def fn(x, w):
        return checkpoint(lambda x: F.gelu(F.gelu(x @ w) @ w) @ w, x, use_reentrant=False)

    assert big(traced(fn, fake(*WHOLE), fake(WIDTH, WIDTH))) == [torch.bfloat16]


def test_an_in_place_activation_writes_nothing():
    def fn(x, w):
        h = x @ w
        h += x
        return F.relu(h, inplace=True) @ w

    jitted = traced(fn, fake(*WHOLE), fake(WIDTH, WIDTH))
    assert work(jitted) == ["matmul", "fusion", "matmul"]
    assert not fusions(jitted)[0].graph.updates


@pytest.mark.slow
def test_the_pass_is_near_linear(monkeypatch):
    from thunder_fuser import fuser_ex

    seconds, fusion_pass = [], fuser_ex.fusion_pass

    def timed(trace):
        started = time.process_time()
        fused = fusion_pass(trace)
        seconds.append(time.process_time() - started)
        return fused

    def layers(count):
        def fn(x, w):
            for _ in range(count):
                x = x + rms_norm(x, w[0]) @ w
            return x

        return fn

    monkeypatch.setattr(fuser_ex, "fusion_pass", timed)
    for count in (10, 100):
        traced(layers(count), fake(*WHOLE), fake(WIDTH, WIDTH))
    assert seconds[1] <= 15 * seconds[0]
