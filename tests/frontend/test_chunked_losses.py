"""A linear layer and its loss in chunks of rows, through each way in."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.profiler import ProfilerActivity

import thunder_fuser
from benchmarks.plans import plan_for_h100
from tests.backend.support import backend, bytes_beside, saved_by
from thunder_fuser import fusions
from thunder_fuser.program import passes
from thunder_fuser.program.passes.chunks import calls, sizing
from thunder_fuser.runtime.errors import FusionError
from thunder_fuser.scheduling.arguments import ArgumentLayout

from . import chunked_losses as losses
from .support import (
    WAYS,
    assert_as_accurate,
    copies,
    error,
    fake,
    fx,
    jit,
    observe,
    randn,
    saved,
    through_each_way,
    traced,
    work,
)

CUT_BY_THUNDERFX = (losses.log_softmax_and_nll, losses.clipped_gradient)  # Their logits pass between two pieces.
WIDTH, CLASSES = 16, 200
slow = pytest.mark.slow

pytestmark = pytest.mark.usefixtures("eager_for_inductor")


@pytest.fixture
def small_chunks(monkeypatch):
    """The 249 rows of `arguments` then make three chunks of 64, and one of 57."""
    monkeypatch.setattr(sizing, "_MIN_ROWS", 56)
    monkeypatch.setattr(sizing, "_MIN_BYTES", 2**14)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # Its workspace is larger than these logits.


@pytest.fixture
def arguments(device, small_chunks):
    def make(dtype=torch.float32, length=83):
        labels = torch.randint(CLASSES, (3, length), device=device)
        labels[0, 5:70] = -100
        shapes = (3, length, WIDTH), (CLASSES, WIDTH), (CLASSES,)
        return [*(randn(device, *shape, dtype=dtype) for shape in shapes), labels]

    return make


@pytest.fixture(params=["backend", *(pytest.param(way, marks=slow) for way in ("jit", "fx", "dynamic"))])
def wrap(request):
    return WAYS[request.param]


cases = partial(through_each_way, left_out=[(fn, "fx") for fn in CUT_BY_THUNDERFX])


class Step:
    """What one forward and backward gives, multiplies and allocates, once it has been compiled."""

    def __init__(self, compiled, args):
        observe(compiled, copies(args))
        profile = torch.profiler.profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True)
        with profile:
            self.seen = observe(compiled, copies(args))
        events = profile.profiler.kineto_results.events()
        self.products = sum(event.name() in ("aten::mm", "aten::addmm", "aten::addmm_") for event in events)
        largest = max(event.nbytes() for event in events if event.name() == "[memory]")
        self.share_of_logits = largest / (args[0].nbytes // WIDTH * CLASSES)


def assert_chunked(compiled, fn, args, products=12):
    step = Step(compiled, args)
    assert_as_accurate(step.seen, fn, args)
    assert products in (None, step.products)
    # The CPU has no product of 16-bit operands with a wider result, so it widens a chunk first.
    assert step.share_of_logits < (0.3 if args[0].itemsize > 2 else 0.6)


@pytest.mark.parametrize(
    ("wrap", "fn"),
    cases(
        {losses.everything: ("jit",)},
        losses.shifted_labels,
        losses.plain,
        losses.summed,
        losses.smoothed_and_weighted,
        losses.classes_in_the_middle,
        losses.padded_vocabulary,
        losses.two_shifts,
        losses.log_softmax_and_nll,
        losses.mean_log_probability,
        losses.z_loss,
        losses.with_predictions,
        losses.learnt_temperature,
        losses.squared_loss,
        losses.masked_mean,
        losses.tied_weight,
        losses.strided_input,
        losses.scaled_in_place,
    ),
)
def test_one_loss_takes_three_products_a_chunk(wrap, fn, arguments):
    assert_chunked(wrap(fn), fn, arguments())


@pytest.mark.parametrize(
    ("wrap", "fn"),
    cases(
        {losses.for_each_token: ("jit",)},
        losses.clipped_gradient,
        losses.log_probabilities,
        losses.two_losses,
    ),
)
def test_other_gradients_make_the_logits_again(wrap, fn, arguments):
    assert_chunked(wrap(fn), fn, arguments(), products=16)


@pytest.mark.parametrize(
    ("wrap", "fn"), cases({}, losses.frozen_weight, losses.frozen_input, losses.two_heads, losses.checkpointed)
)
def test_other_counts_of_products(wrap, fn, arguments):
    counts = {losses.two_heads: 24, losses.checkpointed: None}  # Thunder merges a checkpoint's two products.
    assert_chunked(wrap(fn), fn, arguments(), counts.get(fn, 8))


@pytest.mark.parametrize(
    ("wrap", "fn"),
    cases(
        {losses.returned_logits: ("jit",), losses.peak_of_the_next_row: ("backend",)},
        losses.returned_last_logits,
        losses.centred_over_rows,
        losses.scaled_by_the_largest,
        losses.neighbouring_rows,
        losses.time_first,
        losses.softmax_over_rows,
        losses.further_layer,
        losses.sorted_logits,
        losses.overwritten_labels,
    ),
)
def test_what_stays_whole(wrap, fn, arguments):
    step = Step(wrap(fn), args := arguments())
    assert_as_accurate(step.seen, fn, args)
    assert step.share_of_logits >= 1 and step.products <= 6


@pytest.mark.parametrize("wrap", [jit, pytest.param(fx, marks=slow), pytest.param(backend, marks=slow)])
def test_it_can_be_turned_off(wrap, arguments):
    with thunder_fuser.options(disable="chunked_loss"):
        step = Step(wrap(losses.plain), arguments())
    assert step.share_of_logits >= 1 and step.products == 3


@slow
def test_the_backend_takes_the_option(arguments):
    assert Step(backend(losses.plain, options={"disable": "chunked_loss"}), arguments()).products == 3


@slow
def test_without_gradients(wrap, arguments):
    with torch.no_grad():
        args = copies(arguments())
        assert_chunked(wrap(losses.everything), losses.everything, args, products=4)


@pytest.mark.parametrize(
    ("dtype", "products"), [(torch.bfloat16, 12), pytest.param(torch.float16, 16, marks=slow)], ids=str
)
def test_16_bits(wrap, dtype, products, arguments):
    assert_chunked(wrap(losses.shifted_labels), losses.shifted_labels, arguments(dtype), products)


def gradients(loss, args, cotangent=1.0):
    return torch.autograd.grad(loss, args[:2], loss.new_tensor(cotangent), retain_graph=True)


def test_any_cotangent_and_no_labels(wrap, arguments):
    compiled, args = wrap(losses.everything), arguments()
    ours, theirs = compiled(*args), losses.everything(*args)
    for cotangent in (1.0, -0.125, 0.0, 2.0**40, 1e-20):
        pairs = zip(gradients(ours, args, cotangent), gradients(theirs, args, cotangent), strict=True)
        assert all(error(*pair) < 2e-6 for pair in pairs), cotangent
    for cotangent in (float("inf"), float("nan")):  # A GradScaler has to see these.
        assert not any(x.isfinite().all() for x in gradients(ours, args, cotangent))

    args[3].fill_(-100)
    loss = compiled(*args)
    assert loss.isnan() and not any(x.any() for x in gradients(loss, args))


@slow
@pytest.mark.parametrize(("dtype", "products"), [(torch.bfloat16, 12), (torch.float16, 16)], ids=str)
def test_autocast_with_a_scaled_loss(wrap, dtype, products, arguments, device):
    def under_autocast(fn):
        def run(*args):
            with torch.autocast(device, dtype):
                return fn(*args) * 1024

        return run

    assert_chunked(under_autocast(wrap(losses.everything)), under_autocast(losses.everything), arguments(), products)


@slow
def test_a_head_that_has_turned_autocast_off_stays_in_float32(wrap, arguments, device):
    def head(*args):
        with torch.autocast(device, enabled=False):
            return losses.plain(*args)

    compiled, args = wrap(head), arguments()
    with torch.autocast(device, torch.bfloat16):
        loss, kept = saved_by(lambda: compiled(*args))
    assert error(loss, losses.plain(*args)) < 1e-6
    assert max(x.numel() for x in kept) == args[0].numel()
    # Torch traces the backend's backward under the caller's autocast.
    assert all(error(*pair) < 5e-3 for pair in zip(gradients(loss, args), gradients(head(*args), args), strict=True))


@slow
def test_float16_keeps_the_gradients_that_only_the_scale_keeps_in_range(wrap, arguments):
    def fn(x, w, b, labels):
        return losses.shifted_labels(x, w, b, labels) * 2.0**-30

    args = arguments(torch.float16)
    exact = copies(args, torch.float64)
    pairs = zip(gradients(wrap(fn)(*args), args, 2.0**36), gradients(fn(*exact), exact, 2.0**36), strict=True)
    assert all(error(*pair) < 3e-3 for pair in pairs)


def test_the_weights_gradient_is_summed_in_float32(device):
    """In bfloat16, 256 + 1 is 256."""
    one = torch.ones(1, 8, dtype=torch.bfloat16, device=device)
    (total,) = calls.sum_over_rows(one * 256, one)
    for _ in range(4):
        assert calls.sum_over_rows(one, one, total)[0] is total
    assert total.dtype == torch.float32 and total.eq(260).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_cuda_widens_no_operand(dtype):
    noted = []

    class Noting(FakeTensorMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            noted.append(op)
            if op is torch.ops.aten.addmm.dtype_out:  # Only the GPU has a kernel for it.
                assert kwargs["out"] is args[0]
                return kwargs["out"]
            return super().__torch_dispatch__(op, types, args, kwargs or {})

    with Noting():
        a, b = (torch.empty(64, n, dtype=dtype, device="cuda:0") for n in (CLASSES, WIDTH))
        (total,) = calls.sum_over_rows(a, b)
        assert calls.sum_over_rows(a, b, total)[0] is total
    assert (total.shape, total.dtype) == ((CLASSES, WIDTH), torch.float32)
    assert torch.ops.aten.mm.dtype in noted and torch.ops.aten._to_copy.default not in noted


@slow
def test_a_label_that_is_out_of_range_is_an_error(wrap, arguments, device):
    if device == "cuda":
        pytest.skip("a device-side assert would end the process")
    args = arguments()
    args[3][2, -1] = CLASSES
    with pytest.raises(FusionError, match="index"):
        wrap(losses.everything)(*args)


@slow
def test_the_debug_options_find_nothing(wrap, arguments):
    with thunder_fuser.options(debug="check_nans,validate_fusions"):
        assert_as_accurate(observe(wrap(losses.everything), copies(args := arguments())), losses.everything, args)


@pytest.mark.parametrize("way", ["dynamic", *(pytest.param(way, marks=slow) for way in ("jit", "fx", "backend"))])
def test_sizes_that_change(way, arguments, compilations):
    compiled = WAYS[way](losses.plain)
    for length in (83, 81, 77):
        assert_chunked(compiled, losses.plain, arguments(length=length))
    if way == "dynamic":
        assert compilations.count("regions of a graph") == 1


@slow
def test_the_count_of_chunks_follows_the_size(wrap, arguments):
    compiled = wrap(losses.everything)
    for length, chunks in [(83, 4), (20, 1), (50, 2), (170, 8), (75, 4)]:
        step = Step(compiled, args := arguments(length=length))
        assert_as_accurate(step.seen, losses.everything, args)
        assert step.products == 3 * chunks


@slow
def test_what_only_a_product_reads_makes_room_for_the_sum(wrap, arguments, monkeypatch):
    def saved_bytes():
        torch._dynamo.reset()
        compiled, args = wrap(losses.after_a_gated_block), arguments(torch.bfloat16)
        assert_chunked(compiled, losses.after_a_gated_block, args, products=21)
        return bytes_beside(saved_by(lambda: compiled(*args))[1], args)

    with_room = saved_bytes()
    monkeypatch.setattr(passes, "PASSES", [p for p in passes.PASSES if p.__name__ != "make_room_for_sums"])
    assert saved_bytes() - with_room == 249 * WIDTH * 2


@slow
@pytest.mark.parametrize("way", ["fx", "backend", "dynamic"])
def test_a_language_model_needs_no_change(way, device, small_chunks):
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "vocab_size": CLASSES, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, use_cache=False, **sizes))
    model, ids = model.to(device), torch.randint(CLASSES, (3, 83), device=device)
    reference = copy.deepcopy(model)
    compiled = WAYS[way](lambda ids: model(input_ids=ids, labels=ids).loss)
    loss, kept = saved_by(lambda: compiled(ids))
    expected = reference(input_ids=ids, labels=ids).loss
    torch.autograd.backward([loss, expected])
    torch.testing.assert_close(loss, expected)
    assert all(error(p.grad, q.grad) < 1e-4 for p, q in zip(model.parameters(), reference.parameters(), strict=True))
    assert max(x.numel() for x in kept) < ids.numel() * CLASSES // 4


# Real sizes.


def traced_head(fn, rows, width, classes):
    labels = fake(2, rows // 2, dtype=torch.int64)
    return traced(fn, fake(2, rows // 2, width), fake(classes, width), fake(classes), labels)


@pytest.mark.parametrize(
    ("rows", "width", "classes", "chunks"),
    [
        (8192, 2048, 128256, 4),
        (16384, 768, 50257, 8),
        (2048, 2048, 128256, 0),  # Smaller chunks would slow the products.
        (8192, 256, 1000, 0),  # The logits are small.
        (4096, 4096, 128256, 0),  # The weight's gradient in float32 is as large as the logits and theirs.
        (2**20, 1024, 128, 0),  # The input's is larger.
    ],
)
def test_chunks_are_used_where_they_save_memory(rows, width, classes, chunks):
    assert work(traced_head(losses.shifted_labels, rows, width, classes)).count("sum_over_rows") == chunks


def test_heads_that_share_their_operands_all_run_in_chunks():
    def three_heads(x, w, b, labels):
        heads = F.linear(x, w), x.sin() @ w.T, F.linear(x.flatten(0, 1), w * 2)
        return sum(losses.flat_loss(logits, labels) for logits in heads)

    assert work(traced_head(three_heads, 8192, 768, 50304)).count("sum_over_rows") == 3 * 4


def test_on_an_h100_one_kernel_turns_a_chunks_logits_into_their_gradient():
    jitted = traced_head(losses.shifted_labels, 8192, 2048, 128256)
    chunk = 2048, 128256
    assert [shape for shape, _ in saved(jitted)] == [(8192, 2048), (128256, 2048), ()]
    *_, graph = (f.graph for f in fusions(jitted) if any(x.shape == chunk for x in f.graph.inputs))
    layouts = [ArgumentLayout(torch.empty(x.shape, device="meta").stride()) for x in graph.inputs]
    (segment,) = plan_for_h100(graph, layouts).segments
    assert segment.bytes_moved < 1.01 * 2 * (2048 * 128256 * 2)
    assert all(buffer.shape == (2048,) for buffer in segment.allocations)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["fx", "backend"])
def test_values_and_memory_at_a_real_size(way):
    rows, width, classes = 8192, 2048, 128256
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("eager needs up to 24 GiB")
    x, w = (
        torch.randn(shape, device="cuda").mul(0.2).bfloat16() for shape in [(2, rows // 2, width), (classes, width)]
    )
    labels = torch.randint(classes, (2, rows // 2), device="cuda")
    labels[0, :100] = -100
    args = x.requires_grad_(), w.requires_grad_(), None, labels

    def step(fn):
        loss = fn(*args)
        return loss.detach(), *torch.autograd.grad(loss, args[:2], loss.new_tensor(0.37))

    compiled = WAYS[way](losses.shifted_labels)
    step(compiled)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ours = step(compiled)
    # The weight's gradient takes 0.98 GiB in float32, and a chunk 0.49. The whole logits would take 1.96.
    assert torch.cuda.max_memory_allocated() - before < 1.7 * 2**30

    eager = step(losses.shifted_labels)
    wide, targets = copies(args[:2], torch.float32), F.pad(labels, (0, 1), value=-100)[:, 1:]
    loss = torch.zeros((), device="cuda")
    for part, classes_of_part in zip(wide[0].split(512, 1), targets.split(512, 1), strict=True):
        share = losses.flat_loss(F.linear(part, wide[1]), classes_of_part, reduction="sum") / targets.ge(0).sum()
        share.backward(share.new_tensor(0.37))
        loss += share.detach()
    for mine, theirs, exact in zip(ours, eager, (loss, wide[0].grad, wide[1].grad), strict=True):
        assert mine.dtype == theirs.dtype
        assert error(mine, exact) <= max(1.5 * error(theirs, exact), 1e-4)
