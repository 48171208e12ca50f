"""16-bit products whose row length is not a multiple of 8, through each way in."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity
from torch.utils.checkpoint import checkpoint

import thunder_fuser
from benchmarks.plans import plan_for_h100
from tests.backend.support import backend
from thunder_fuser import fusions
from thunder_fuser.program.passes import padded_products
from thunder_fuser.program.passes.chunks import sizing
from thunder_fuser.scheduling.arguments import ArgumentLayout

from . import chunked_losses as losses
from .support import (
    WAYS,
    assert_as_accurate,
    copies,
    error,
    fake,
    jit,
    observe,
    randn,
    saved,
    through_each_way,
    traced,
    work,
)

ROWS, WIDTH, CLASSES = (3, 16), 24, 101
slow = pytest.mark.slow

pytestmark = pytest.mark.usefixtures("eager_for_inductor")


@pytest.fixture
def any_size_pays(monkeypatch):
    monkeypatch.setattr(padded_products, "_MIN_FLOPS", 1)
    monkeypatch.setattr(padded_products, "_MIN_FLOPS_PER_BYTE", 0)


@pytest.fixture
def arguments(device, any_size_pays):
    def make(rows=ROWS, width=WIDTH, classes=CLASSES, dtype=torch.bfloat16):
        shapes = (*rows, width), (classes, width), (classes,)
        return [*(randn(device, *shape, dtype=dtype) for shape in shapes), torch.randint(classes, rows, device=device)]

    return make


cases = partial(through_each_way, ways=("jit", "fx", "backend"))


def observe_products(compiled, args):
    """What a step gives, and the shapes of the matrices that it multiplies."""
    observe(compiled, copies(args))
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], record_shapes=True, acc_events=True) as profile:
        seen = observe(compiled, copies(args))
    products = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm", "aten::addmm_")]
    return seen, [shape for event in products for shape in event.input_shapes if len(shape) == 2]


def assert_padded(compiled, fn, args, lengths=(CLASSES,)):
    seen, shapes = observe_products(compiled, args)
    assert fusions(compiled) and shapes and not {size for shape in shapes for size in shape} & set(lengths), shapes
    assert_as_accurate(seen, fn, args, floor=4e-3)


def linear(x, w, b, labels):
    return F.linear(x, w, b)


def loss_and_logits(x, w, b, labels):
    logits = F.linear(x, w, b)
    return losses.flat_loss(logits.float(), labels), logits


def matrices(x, w, b, labels):
    return torch.addmm(b, x.flatten(0, 1), w.T.contiguous())


def two_layers(x, w, b, labels):
    return F.linear(x, w, b).tanh() @ w


def transposed_left(x, w, b, labels):
    return w.T.contiguous().T @ x.flatten(0, 1).T


def gram_matrix(x, w, b, labels):
    return w @ w.T


def written_through_a_view(x, w, b, labels):
    logits = F.linear(x, w, b)
    logits.view(-1)[::3].mul_(2)
    return logits.sin()


def written_behind_a_transpose(x, w, b, labels):
    doubled = w * 2
    view = doubled.T
    doubled.add_(1)
    return x @ view


def checkpointed(x, w, b, labels):
    return checkpoint(two_layers, x, w, b, labels, use_reentrant=False)


@pytest.mark.parametrize(
    ("wrap", "fn"),
    cases(
        {loss_and_logits: ("jit", "backend"), two_layers: ("backend",)},
        linear,
        matrices,
        checkpointed,
        losses.tied_weight,
        losses.everything,
    ),
)
def test_no_product_has_the_unaligned_length(wrap, fn, arguments):
    assert_padded(wrap(fn), fn, arguments())


@pytest.mark.parametrize(("wrap", "fn"), cases({}, transposed_left, gram_matrix))
def test_a_count_of_rows_may_stay_unaligned(wrap, fn, arguments):
    assert_padded(compiled := wrap(fn), fn, args := arguments(), lengths=())
    assert any(104 in shape for shape in observe_products(compiled, args)[1])


@pytest.mark.parametrize("fn", [written_through_a_view, written_behind_a_transpose])
@pytest.mark.parametrize("way", ["jit", pytest.param("backend", marks=slow)])
def test_writes_to_views(way, fn, arguments):
    """Thunder does not differentiate them."""
    assert_padded(WAYS[way](fn), fn, [x if way == "backend" else x.detach() for x in arguments()])


@slow
@pytest.mark.parametrize("way", ["jit", "backend"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_both_sizes_of_a_weight(way, dtype, arguments):
    assert_padded(WAYS[way](two_layers), two_layers, arguments(width=29, dtype=dtype), (29, CLASSES))


@pytest.mark.parametrize(("wrap", "fn"), cases({linear: ("jit", "backend")}, matrices, transposed_left))
@pytest.mark.parametrize("sizes", [{}, pytest.param({"width": 29, "classes": 96}, marks=slow)], ids=str)
def test_a_result_is_laid_out_as_eagers_and_can_be_written(wrap, fn, sizes, arguments):
    def step(fn, args):
        result = fn(*args)
        return result, torch.autograd.grad(result.mul_(2).float().sum(), args[1])

    args = arguments(**sizes)
    (ours, our_gradient), (theirs, gradient) = step(wrap(fn), copies(args)), step(fn, copies(args))
    assert ours.stride() == theirs.stride() and ours.untyped_storage().nbytes() == theirs.untyped_storage().nbytes()
    assert error(ours, theirs) < 1e-2 and error(*our_gradient, *gradient) < 1e-2


def test_an_infinity_meets_no_padding(arguments):
    x, w, b, labels = copies(arguments(width=29))
    with torch.no_grad():
        x[0, 0, -1] = w[-1, 0] = float("inf")
    ours, theirs = (observe(fn, copies((x, w, b, labels))) for fn in (jit(linear), linear))
    assert all(torch.equal(a.isfinite(), b.isfinite()) for a, b in zip(ours, theirs, strict=True))


def test_rows_may_change(arguments, compilations):
    def head(x, *rest):
        torch._dynamo.mark_dynamic(x, 1)
        return compiled(x, *rest)

    compiled = backend(linear)
    for length in (16, 19, 22):
        args = arguments(rows=(3, length))
        seen, shapes = observe_products(head, args)
        assert shapes and not any(CLASSES in shape for shape in shapes)
        assert all(error(*pair) < 1e-2 for pair in zip(seen, observe(linear, copies(args)), strict=True))
    assert fusions(compiled) and compilations.count("regions of a graph") == 1


@pytest.mark.parametrize(
    ("wrap", "fn"), cases({losses.everything: ("backend",)}, losses.shifted_labels, losses.for_each_token)
)
def test_a_loss_is_still_run_in_chunks(wrap, fn, arguments, monkeypatch):
    monkeypatch.setattr(sizing, "_MIN_ROWS", 56)
    monkeypatch.setattr(sizing, "_MIN_BYTES", 2**13)
    args = arguments(rows=(3, 83), width=16, classes=203)
    assert_padded(compiled := wrap(fn), fn, args, (203,))
    assert [64, 208] in observe_products(compiled, args)[1]


def test_a_stored_graph_is_padded_too(arguments, restart, compilations):
    for _ in range(2):
        assert_padded(backend(linear), linear, arguments())
        restart()
    assert "regions of a graph, from the disk cache" in compilations


@pytest.mark.parametrize(("disable", "dtype"), [("padded_matmul", torch.bfloat16), ("", torch.float32)], ids=str)
def test_what_is_not_padded(disable, dtype, arguments):
    with thunder_fuser.options(disable=disable):
        _, shapes = observe_products(jit(loss_and_logits), arguments(dtype=dtype))
    assert {size for shape in shapes for size in shape} == {48, WIDTH, CLASSES}


@slow
@pytest.mark.parametrize("way", ["fx", "backend"])
def test_a_language_model_with_tied_weights_under_autocast(way, device, any_size_pays):
    import transformers

    sizes = {"n_embd": 16, "n_head": 2, "n_layer": 1, "vocab_size": CLASSES, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **sizes)).to(device).eval()
    ids, reference = torch.randint(CLASSES, ROWS, device=device), copy.deepcopy(model)
    compiled = WAYS[way](model)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = (m(input_ids=ids, labels=ids) for m in (compiled, reference))
    torch.autograd.backward([ours.loss, theirs.loss])
    assert any(x.shape[-1:] == (104,) for fusion in fusions(compiled) for x in fusion.graph.inputs)
    assert error(ours.logits, theirs.logits) < 2e-2
    assert error(model.lm_head.weight.grad, reference.lm_head.weight.grad) < 2e-2


# Real sizes.


def traced_head(fn, rows, width, classes):
    return traced(fn, fake(rows, width), fake(classes, width), fake(classes), fake(rows, dtype=torch.int64))


@pytest.mark.parametrize(
    ("rows", "width", "classes", "is_padded"),
    [
        (16384, 768, 50257, True),
        (8192, 2730, 1024, True),
        (16383, 768, 50304, False),  # The count of rows is no row's length.
        (64, 4096, 50257, False),  # Copying the weight would take longer than the product.
        (16384, 64, 50257, False),  # So would copying the result.
        (1024, 1024, 1001, False),  # The product is small.
    ],
)
def test_padding_is_used_where_it_pays(rows, width, classes, is_padded):
    jitted = traced_head(linear, rows, width, classes)
    assert (work(jitted) + work(jitted, backward=True)).count("matrix_product") == 3 * is_padded


def test_on_an_h100_the_gradient_of_the_logits_is_stored_once_and_they_are_saved_once():
    def head(*args):
        loss, logits = loss_and_logits(*args)
        return loss, logits.detach()

    jitted = traced_head(head, 16384, 768, 50257)
    assert [shape for shape, _ in saved(jitted) if shape[:1] == (16384,) and shape[-1] > 50000] == [(16384, 50257)]
    graph = fusions(jitted)[-1].graph
    layouts = [ArgumentLayout(torch.empty(x.shape, device="meta").stride()) for x in graph.inputs]
    buffers = [buffer.shape for segment in plan_for_h100(graph, layouts).segments for buffer in segment.allocations]
    assert [shape for shape in buffers if len(shape) == 2 and shape[0] == 16384] == [(16384, 50264)]


@pytest.mark.parametrize(("fn", "directions"), [(losses.plain, 1), (losses.two_losses, 2)])
def test_a_loss_in_chunks_pads_its_weight_once_in_each_direction_and_saves_no_copy(fn, directions):
    jitted = traced_head(fn, 16384, 768, 50257)
    assert sum(any(x.shape == (50257, 768) for x in fusion.graph.inputs) for fusion in fusions(jitted)) == directions
    assert not any(50264 in shape and dtype == torch.bfloat16 and len(shape) == 2 for shape, dtype in saved(jitted))


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["jit", "backend"])
@pytest.mark.parametrize("fn", [loss_and_logits, losses.everything], ids=lambda fn: fn.__name__)
def test_values_at_a_real_size(way, fn):
    shapes = (4, 1024, 768), (30522, 768), (30522,)
    args = [torch.randn(shape, device="cuda").mul(0.2).bfloat16().requires_grad_() for shape in shapes]
    assert_padded(WAYS[way](fn), fn, [*args, torch.randint(30522, (4, 1024), device="cuda")], (30522,))
