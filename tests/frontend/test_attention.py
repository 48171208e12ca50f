import weakref

import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder.extend import OperatorExecutor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.backend.support import backend
from tests.frontend.support import attention_ops, copies, fx, jit, observe, randn, work
from thunder_fuser import fuser_ex, fusions
from thunder_fuser.frontends.thunder.execution.attention_backends import enabled_backends
from thunder_fuser.frontends.thunder.execution.tape import Tape
from thunder_fuser.frontends.thunder.inspection import _pieces as pieces

sdpa = F.scaled_dot_product_attention
LENGTH = 16
CLOSE = {"atol": 1e-3, "rtol": 1e-3}


@pytest.fixture(autouse=True)
def priority_restored():
    """In eager too, a block with `set_priority` inside a narrower one leaves another order behind."""
    order = torch._C._get_sdp_priority_order()
    yield
    torch._C._set_sdp_priority_order(order)


def heads(device, query=4, key=4, dtype=torch.float32):
    return [randn(device, 2, count, LENGTH, 16, dtype=dtype) for count in (query, key, key)]


def call_in(jitted):
    (call,) = (b for b in thunder.last_traces(jitted)[-1].bound_symbols if "attention" in b.sym.name)
    return dict(zip(("q", "k", "v", "mask", "dropout_p", "is_causal"), call.args, strict=False))


def assert_whole_and_equal(fn, *args):
    jitted = jit(fn)
    torch.testing.assert_close(observe(jitted, copies(args)), observe(fn, copies(args)), atol=1e-4, rtol=1e-4)
    assert "attention_forward" in work(jitted) and "attention_backward" in work(jitted, backward=True)
    return jitted


@pytest.mark.parametrize("settings", [{}, {"is_causal": True}, {"scale": 0.3}])
def test_attention_stays_whole(settings, device):
    jitted = assert_whole_and_equal(lambda q, k, v: sdpa(q, k, v, **settings), *heads(device))
    assert len(work(jitted)) == len(work(jitted, backward=True)) == 1


def test_masks_and_their_gradient(device):
    def fn(q, k, v, mask):
        return sdpa(q, k, v, attn_mask=mask)

    for mask in (torch.rand(LENGTH, LENGTH, device=device) < 0.8, randn(device, 2, 1, LENGTH, LENGTH)):
        assert_whole_and_equal(fn, *heads(device), mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("key_heads", "is_strided"), [(4, False), (2, False), (4, True)])
def test_layers_share_the_conversion_of_their_mask(dtype, key_heads, is_strided, device):
    def fn(q, k, v, mask):
        for _ in range(3):
            q = sdpa(q, k, v, attn_mask=mask, enable_gqa=key_heads < 4)
        return q

    mask = torch.rand(2, 1, LENGTH, LENGTH, device=device) < 0.8
    mask = mask.mT if is_strided else mask
    mask[0, 0, 3] = False  # The back ends differ in what such a row gives.
    args, jitted = [*heads(device, key=key_heads, dtype=dtype), mask], jit(fn)
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(jitted(*args), fn(*args), atol=tolerance, rtol=tolerance)
        assert work(jitted).count("additive_mask") == 1
    if dtype == torch.float32:
        assert_whole_and_equal(fn, *args)


def repeat_kv(x):
    return x[:, :, None].expand(2, 2, 2, LENGTH, 16).reshape(2, 4, LENGTH, 16)


@pytest.mark.parametrize(
    "fn",
    [
        lambda q, k, v: sdpa(q, k, v, enable_gqa=True),
        lambda q, k, v: sdpa(q, repeat_kv(k), repeat_kv(v)),
        lambda q, k, v: sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)),
    ],
)
def test_grouped_heads_are_not_copied(fn, device):
    jitted = assert_whole_and_equal(fn, *heads(device, key=2))
    assert call_in(jitted)["k"].shape[1] == 2
    assert "fusion" not in work(jitted, backward=True)


def test_nor_is_a_cache_in_inference(device):
    def fn(q, cache):
        return sdpa(q, repeat_kv(cache.mul_(2)), repeat_kv(cache))

    jitted, args = jit(fn), heads(device, key=2)[:2]
    with torch.no_grad():
        torch.testing.assert_close(jitted(*copies(args)), fn(*copies(args)), rtol=1e-3, atol=1e-3)
    (call,) = (b for b in thunder.last_traces(jitted)[-1].bound_symbols if b.sym.name.endswith("attention"))
    assert call.args[1].shape[1] == call.args[2].shape[1] == 2


@pytest.mark.parametrize(
    ("build", "has_mask", "is_causal"),
    [
        (lambda i: i[:, None] >= i, False, True),
        (lambda i: torch.where(i[:, None] >= i, 0.0, torch.finfo(torch.float32).min), False, True),
        (lambda i: (i >= 0).expand(2, 1, LENGTH, LENGTH), False, False),
        (lambda i: i[:, None] + 1 >= i, True, False),
        (lambda i: torch.where(i[:, None] >= i, 0.0, -5.0), True, False),
    ],
)
def test_a_constant_mask_is_dropped_only_if_it_says_nothing_new(build, has_mask, is_causal, device):
    def fn(q, k, v):
        return sdpa(q, k, v, attn_mask=build(torch.arange(LENGTH, device=q.device)))

    call = call_in(assert_whole_and_equal(fn, *heads(device)))
    assert (call["mask"] is not None, call["is_causal"]) == (has_mask, is_causal)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_is_the_same_in_the_backward(checkpointed, device):
    def attend(q, k, v):
        return sdpa(q, k, v, dropout_p=0.5) * 2

    q, k, v = heads(device)
    result = jit((lambda *args: checkpoint(attend, *args, use_reentrant=False)) if checkpointed else attend)(q, k, v)
    cotangent = torch.randn_like(result)
    result.backward(cotangent)
    # The result is linear in v, so these agree only if both directions dropped the same weights.
    torch.testing.assert_close((v.grad * v).sum(), (cotangent * result).sum(), atol=1e-2, rtol=1e-3)


def test_a_fused_back_ends_backward_needs_no_second_engine(device, monkeypatch):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q.sin(), k, v, is_causal=True)

    args, expected = (copies(each) for each in [[randn(device, 2, 2, 16, 8) for _ in range(3)]] * 2)
    fn(*expected).sum().backward()
    compiled, engines, grad = jit(fn), [], torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *args, **kwargs: engines.append(1) or grad(*args, **kwargs))
    compiled(*args).sum().backward()
    assert fusions(compiled) and not engines
    torch.testing.assert_close([x.grad for x in args], [x.grad for x in expected], rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(grad(compiled(*args).sum(), args), [x.grad for x in args], rtol=1e-3, atol=1e-3)


def test_the_backward_frees_the_saved_tensors_unless_told_to_keep_them(device):
    def fn(q, k, v):
        return sdpa(q, k, v).sum()

    q, k, v = heads(device)
    loss = jit(fn)(q, k, v)
    (tape,) = loss.grad_fn.call._tapes
    leaf = weakref.ref(tape.leaves[0])
    first = torch.autograd.grad(loss, q, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, q), first)
    assert leaf() is None


@pytest.mark.parametrize("wrap", [jit, fx], ids=["jit", "thunderfx"])
def test_sdpa_kernel_counts_inside_and_outside(wrap, device):
    def inside(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            return sdpa(q, k, v)

    args, math = heads(device), {"aten::_scaled_dot_product_attention_math"}
    pinned, free = wrap(inside), wrap(lambda q, k, v: sdpa(q, k, v))
    pinned(*args), free(*args)
    assert attention_ops(lambda: pinned(*args)) == math
    assert attention_ops(lambda: free(*args)) == attention_ops(lambda: sdpa(*args)) != math
    with sdpa_kernel(SDPBackend.MATH):
        free(*args)
        assert attention_ops(lambda: free(*args)) == math


MATH, FLASH = SDPBackend.MATH, SDPBackend.FLASH_ATTENTION


def in_a_block(q, k, v):
    with sdpa_kernel(MATH):
        return sdpa(q, k, v)


def after_a_block(q, k, v):
    with sdpa_kernel(MATH):
        q = q.sin()
    return sdpa(q, k, v)


def in_the_second_block(q, k, v):
    with sdpa_kernel(FLASH), sdpa_kernel([MATH, FLASH]):
        q = q.sin()
    with sdpa_kernel(MATH):
        return sdpa(q, k, v)


def in_a_block_of_a_checkpoint(q, k, v):
    return checkpoint(in_a_block, q, k, v, use_reentrant=False)


def in_a_checkpoint_of_a_block(q, k, v):
    with sdpa_kernel(MATH):
        return checkpoint(lambda q, k, v: sdpa(q, k, v), q, k, v, use_reentrant=False)


def in_a_block_that_is_cut(q, k, v):
    with sdpa_kernel(MATH):
        return sdpa(torch.special.i0e(q.sin()), k, v)


@sdpa_kernel(MATH)
def decorated(q, k, v):
    return sdpa(q, k, v)


def with_priority(q, k, v):
    with sdpa_kernel([MATH, FLASH], set_priority=True):
        return sdpa(q, k, v)


@pytest.mark.usefixtures("eager_for_inductor")
@pytest.mark.parametrize("wrap", [jit, fx])
@pytest.mark.parametrize(
    "fn",
    [
        in_a_block,
        after_a_block,
        in_the_second_block,
        in_a_block_of_a_checkpoint,
        in_a_checkpoint_of_a_block,
        in_a_block_that_is_cut,
        decorated,
        with_priority,
    ],
)
def test_the_callers_back_ends_at_the_first_call_do_not_stick(fn, wrap, device):
    compiled, args, before = wrap(fn), heads(device, dtype=torch.bfloat16), enabled_backends()
    with sdpa_kernel(MATH):
        compiled(*args)
    assert attention_ops(lambda: compiled(*args)) == attention_ops(lambda: fn(*args))
    assert enabled_backends() == before


@pytest.mark.parametrize("wrap", [jit, fx])
def test_a_priority_is_kept_even_if_it_is_the_order_of_the_moment(wrap, device):
    order = [SDPBackend(n) for n in torch._C._get_sdp_priority_order() if SDPBackend(n) in (MATH, FLASH)]

    def fn(q, k, v):
        with sdpa_kernel(order, set_priority=True):
            return sdpa(q, k, v)

    compiled, args = wrap(fn), heads(device, dtype=torch.bfloat16)
    compiled(*args)
    (call,) = (b for b in thunder.last_traces(pieces(compiled)[0])[-1].bound_symbols if "attention" in b.sym.name)
    assert call.args[-1] == ((tuple(map(int, order)), True),)
    with sdpa_kernel(order[::-1], set_priority=True):
        assert attention_ops(lambda: compiled(*args)) == attention_ops(lambda: fn(*args))


def blocks(x):
    for _ in range(3):
        x = x + sdpa(x * 2, x * 3, x * 4).tanh()
    return x


@pytest.mark.parametrize("wrap", [jit, fx])
@pytest.mark.parametrize("backends", [[MATH], list(SDPBackend.__members__.values())[1:]], ids=["math", "any"])
def test_a_checkpoint_around_compiled_code_keeps_nothing_and_runs_it_twice(backends, wrap, device, monkeypatch):
    compiled, x, runs, storages, record = wrap(blocks), randn(device, 2, 2, LENGTH, 16), [], [], Tape.record

    def watched(tape, function, operands):
        result = record(tape, function, operands)
        storages.extend(weakref.ref(tensor.untyped_storage()) for tensor in (result, *operands))
        return result

    with sdpa_kernel(backends):
        (expected,) = torch.autograd.grad(compiled(x).sum(), x)
        monkeypatch.setattr(Tape, "record", watched)
        loss = checkpoint(lambda x: runs.append(x) or compiled(x), x, use_reentrant=False).sum()
        assert [storage() for storage in storages] == [None] * 12
        for count in (2, 3):
            torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True)[0], expected)
            assert len(runs) == count
    assert [storage() for storage in storages] == [None] * 36


def test_dropout_under_a_checkpoint_around_compiled_code(device):
    q, k, v = heads(device)
    result = checkpoint(jit(lambda q, k, v: sdpa(q, k, v, dropout_p=0.5) * 2), q, k, v, use_reentrant=False)
    cotangent = torch.randn_like(result)
    result.backward(cotangent)
    torch.testing.assert_close((v.grad * v).sum(), (cotangent * result).sum(), atol=1e-2, rtol=1e-3)


def test_saved_tensor_hooks_get_what_attention_saves(device):
    jitted, args, packed = jit(sdpa), heads(device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x.data_ptr()) or x.clone(), lambda x: x):
        observed = observe(jitted, args)
    torch.testing.assert_close(observed, observe(sdpa, args), atol=1e-4, rtol=1e-4)
    assert device == "cuda" or {x.data_ptr() for x in args} <= set(packed)


def test_a_write_to_what_attention_saved_raises_under_hooks_too(device):
    def fn(q, k, v):
        k = k * 2
        result = sdpa(q, k, v)
        k[0].mul_(3)
        return result, k.detach()

    with torch.autograd.graph.save_on_cpu():
        result, _ = jit(fn)(*heads(device, dtype=torch.bfloat16))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_an_earlier_attention_executor_wins(device):
    theirs = OperatorExecutor("their_attention")
    operator = theirs.register_operator("their_sdpa", like=thunder.torch.scaled_dot_product_attention, fn=sdpa)
    theirs.register_implementation(thunder.torch.scaled_dot_product_attention, operator)
    args = [x.detach() for x in heads(device, key=2)]
    jitted = thunder.jit(lambda q, k, v: sdpa(q, k, v, enable_gqa=True), executors=[theirs, fuser_ex])
    torch.testing.assert_close(jitted(*args), sdpa(*args, enable_gqa=True))
    assert work(jitted)[-1] == "their_sdpa"


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{"is_causal": True, "enable_gqa": True}, {"dropout_p": 0.1, "enable_gqa": True}])
def test_the_back_end_is_eagers(settings):
    def fn(q, k, v):
        return sdpa(q, k, v, **settings)

    args = [randn("cuda", 2, count, 512, 64, dtype=torch.bfloat16) for count in (8, 2, 2)]
    jitted = jit(fn)
    jitted(*args)
    assert attention_ops(lambda: jitted(*args).sum().backward()) == attention_ops(lambda: fn(*args).sum().backward())


@pytest.mark.gpu
def test_attention_under_thunders_cuda_graphs():
    from thunder.transforms.cudagraph import CUDAGraphTransform

    def fn(q, k, v):
        return sdpa(q * 2, k, v, is_causal=True).sin()

    jitted = jit(fn, transforms=[CUDAGraphTransform()])
    for _ in range(3):
        args = heads("cuda")
        torch.testing.assert_close(observe(jitted, copies(args)), observe(fn, copies(args)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("wrap", [jit, backend], ids=["jit", "backend"])
@pytest.mark.parametrize("is_computed", [True, False], ids=["computed", "given"])
def test_a_permuted_bias_does_not_force_the_math_back_end(wrap, is_computed, device):
    def fn(q, k, v, bias):
        bias = bias.permute(2, 0, 1)[None]
        return sdpa(q, k, v, attn_mask=bias * 2 if is_computed else bias)

    args, compiled = [*heads(device), randn(device, LENGTH, LENGTH, 4)], wrap(fn)
    torch.testing.assert_close(compiled(*args), fn(*args), **CLOSE)
    torch.testing.assert_close(*(torch.autograd.grad(f(*args).square().sum(), args) for f in (compiled, fn)), **CLOSE)
    if is_computed and wrap is jit:
        assert fusions(compiled)[0](args[3].detach())[0].is_contiguous()
    if device == "cuda":
        assert attention_ops(lambda: compiled(*args)) == {"aten::_scaled_dot_product_efficient_attention"}


@pytest.mark.parametrize("diagonal", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_torchs_encoder_takes_a_mask_without_a_hint(diagonal, device):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
    encoder, x = torch.nn.TransformerEncoder(layer, 1).to(device), randn(device, 2, 4, 8, grad=False)
    mask = torch.ones(4, 4, dtype=torch.bool, device=device).triu(diagonal)
    compiled = jit(encoder)
    torch.testing.assert_close(compiled(x, mask), encoder(x, mask))
    assert fusions(compiled)
