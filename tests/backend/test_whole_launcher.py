"""After its first calls, a forward or backward with fixed sizes runs through one generated launcher."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import thunder_fuser
from tests.frontend.support import fx, jit
from thunder_fuser import fusions
from thunder_fuser.fusion import Fusion
from thunder_fuser.host import arena

from .support import assert_same, backend, copies, launches, randn


@pytest.fixture
def fusion_calls(monkeypatch):
    """The fusions that were called one by one."""
    names, call = [], Fusion.__call__
    monkeypatch.setattr(Fusion, "__call__", lambda self, *args: names.append(self.name) or call(self, *args))
    return names


@pytest.fixture(params=[backend, jit, pytest.param(fx, marks=pytest.mark.slow)], ids=lambda way: way.__name__)
def wrap(request):
    return request.param


def assert_launches_whole(compiled, fn, make_args, fusion_calls, warm=2):
    """Each call has new values, so memory that an earlier one left behind cannot pass for a result."""
    for call in range(warm + 3):
        if call == warm:
            assert fusion_calls and launches(compiled)
            fusion_calls.clear()
        assert_same(compiled, fn, make_args(), rtol=1e-4, atol=1e-4)
    assert not fusion_calls
    return compiled


def block(x, w, norm):
    h = F.rms_norm(x, norm.shape, norm)
    q, k, v = F.linear(h, w).view(2, 10, 3, 2, 8).permute(2, 0, 3, 1, 4)
    return x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape).tanh()


def views_as_results(x):
    h = x.sin()
    return h, h[1:, ::2], h.t(), x[2]


def many_small_temporaries(x):
    for _ in range(3):
        x = (x - x.mean(0)) / x.std() + x.amax(1, keepdim=True)
    return x


def writes_a_slice(cache, x):
    cache[:, 3:5] = x.exp()
    return cache.sum(1)


def written_between_library_calls(x, w):
    h = x @ w
    h[:, :4] = h[:, :4] * 2
    return h.sort(1).values.cos() @ w


PROGRAMS = {
    block: lambda d: [randn(d, 2, 10, 16), randn(d, 48, 16), randn(d, 16)],
    views_as_results: lambda d: [randn(d, 6, 8)],
    many_small_temporaries: lambda d: [randn(d, 40, 24)],
    writes_a_slice: lambda d: [randn(d, 4, 8, grad=False), randn(d, 4, 2, grad=False)],
    written_between_library_calls: lambda d: [randn(d, 12, 12), randn(d, 12, 12)],
}


@pytest.mark.parametrize("fn", PROGRAMS, ids=lambda fn: fn.__name__)
def test_it_matches_eager(fn, wrap, device, fusion_calls):
    assert_launches_whole(wrap(fn), fn, lambda: PROGRAMS[fn](device), fusion_calls)


def test_sizes_that_keep_coming_get_one(device, fusion_calls):
    def fn(x):
        return x.softmax(1) * x.shape[0]

    compiled = assert_launches_whole(backend(fn, dynamic=True), fn, lambda: [randn(device, 5, 12)], fusion_calls, 3)
    assert_same(compiled, fn, [randn(device, 7, 12)])
    assert fusion_calls


def test_sizes_that_are_rare_get_none_and_leave_room_for_a_common_one(device, fusion_calls):
    compiled, rare = backend(lambda x: x.sin() * 2, dynamic=True), range(65, 105)
    for length in [*rare] * 5:
        compiled(randn(device, length, grad=False))
    assert len(fusion_calls) == 5 * len(rare)
    for _ in range(10):
        fusion_calls.clear()
        torch.testing.assert_close(compiled(x := randn(device, 105, grad=False)), x.sin() * 2)
    assert not fusion_calls


def test_each_call_draws_another_mask(wrap, device, fusion_calls):
    compiled, x = wrap(lambda x: F.dropout(x * 2, 0.5)), torch.ones(512, device=device, requires_grad=True)
    results = [compiled(x) for _ in range(4)]
    assert len(fusion_calls) <= 2 and not torch.equal(results[2], results[3])
    for result in results:
        assert torch.equal(torch.autograd.grad(result.sum(), x)[0], result)


def test_other_alignments_are_noticed(wrap, device):
    def fn(a, b):
        a.add_(b.flip(0))
        return a * 2

    compiled = wrap(fn)
    for first, second in [(0, 32)] * 3 + [(1, 34)] * 2 + [(0, 32)]:
        memory = torch.randn(64, device=device)
        expected = memory.clone()
        results = [f(x[first:][:16], x[second:][:16]) for f, x in ((compiled, memory), (fn, expected))]
        torch.testing.assert_close((results[0], memory), (results[1], expected))


def test_one_tensor_in_two_places_and_then_two(wrap, device):
    compiled = wrap(lambda x, w: (x * w).sin())
    x, w, cotangent = randn(device, 8), randn(device, 8), randn(device, 8, grad=False)
    for given in [x.detach()] * 3 + [cotangent] * 2:
        torch.testing.assert_close(*(torch.autograd.grad(y, w, given) for y in (compiled(x, w), (x * w).sin())))


def test_a_write_counts_in_the_version(wrap, device):
    compiled, x = wrap(lambda x: x.mul_(2).sum()), randn(device, 8, grad=False)
    for _ in range(4):
        version = x._version
        compiled(x)
        assert x._version > version


@torch.library.custom_op("thunder_fuser_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return doubled.laid_out(x * 2)


doubled.register_fake(torch.empty_like)


def by_columns(x):
    return x.t().contiguous().t()


def test_a_library_may_change_its_layout(device, fusion_calls):
    compiled = backend(lambda x: doubled(x.sin()) + x)
    for doubled.laid_out in [torch.clone] * 3 + [by_columns, torch.clone]:
        x = randn(device, 6, 4, grad=False)
        torch.testing.assert_close(compiled(x), x.sin() * 2 + x)
    assert len(fusion_calls) <= 4


@pytest.mark.parametrize("strides", [(0, 0), (1, 1)])
def test_a_library_may_first_return_a_tensor_that_overlaps_itself(strides, device):
    def fn(x):
        return doubled(x.sin()) + x

    compiled = backend(fn)
    for doubled.laid_out in [lambda x: x.as_strided(x.shape, strides)] * 3 + [torch.clone]:
        x = randn(device, 6, 4, grad=False)
        torch.testing.assert_close(compiled(x), fn(x))


def test_an_op_that_reads_addresses_gets_the_promised_strides_in_every_call(device):
    def fn(x, w):
        return F.conv3d(x.sin(), w).as_strided((64, 6), (6, 1)) + 1

    x, w = (randn(device, *shape, grad=False) for shape in ((2, 4, 5, 5, 5), (6, 4, 2, 2, 2)))
    compiled, x = backend(fn), x.contiguous(memory_format=torch.channels_last_3d)
    expected, *_ = (compiled(x, w) for _ in range(3))
    with getattr(torch.backends, "cudnn" if device == "cuda" else "mkldnn").flags(enabled=False):
        torch.testing.assert_close(compiled(x, w), expected, rtol=1e-2, atol=1e-2)


def test_a_view_whose_offset_is_in_the_data(device):
    def fn(x, at):
        row = x[at.item()]
        return row, row.sin()

    compiled = backend(fn, fullgraph=True)
    for at in range(6):
        assert_same(compiled, fn, [randn(device, 8, 3), torch.tensor(at)])


def test_it_keeps_no_tensor_alive(wrap, device):
    compiled = wrap(block)
    for _ in range(4):
        args = PROGRAMS[block](device)
        result = compiled(*args)
        result.sum().backward()
        references = [weakref.ref(x.untyped_storage()) for x in (*args, result)]
        del args, result
        gc.collect()
        assert not any(reference() for reference in references)


def test_the_repro_is_that_of_the_last_call(wrap, device):
    compiled, table = wrap(lambda table, rows: table[rows] * 2), randn(device, 100, 4, grad=False)
    for row in (11, 22, 33, 77):
        compiled(table, rows := torch.full((3,), row, device=device))
    assert "77" in fusions(compiled)[0].repro() and rows.tolist() == [77] * 3


class Passing(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    "watching", [torch.profiler.profile, lambda: thunder_fuser.options(disable="whole_launcher"), Passing]
)
def test_what_has_to_see_each_fusion_does(watching, wrap, device, fusion_calls):
    compiled, args = wrap(views_as_results), [randn(device, 6, 8, grad=False)]
    for _ in range(3):
        compiled(*args)
    fusion_calls.clear()
    with watching():
        results = [compiled(*copies(args)) for _ in range(2)]
    assert len(fusion_calls) == 2
    torch.testing.assert_close(results[1], views_as_results(*args))


def test_a_thunder_backward_frees_what_was_saved_as_it_goes(device, monkeypatch, fusion_calls):
    compiled, saved, alive, matmul = jit(lambda x, w: ((x @ w).sin() @ w).sin()), [], [], torch.matmul
    monkeypatch.setattr(torch, "matmul", lambda *x: alive.append(sum(bool(ref()) for ref in saved)) or matmul(*x))

    def note(x):
        saved.append(weakref.ref(x.untyped_storage()))
        return x

    counts = []
    for _ in range(4):
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            loss = compiled(randn(device, 12, 12), randn(device, 12, 12)).sum()
        alive.clear(), fusion_calls.clear()
        loss.backward()
        counts.append(alive[:])
        saved.clear()
    assert not fusion_calls and counts[-1] == counts[0] and counts[0][-1] < counts[0][0]


def test_a_trace_with_more_than_tensors(device, fusion_calls):
    def fn(x, settings):
        launch = (x * settings["scale"]).tanh()
        return {"rows": launch.unbind(), "kind": (x.dtype, 3), "same": x, "twice": [launch @ x.T] * 2}

    assert_launches_whole(jit(fn), fn, lambda: [randn(device, 3, 4), {"scale": 0.5}], fusion_calls)


def test_autocast_and_grad_mode_are_off_inside_and_as_before_afterwards(wrap, device, fusion_calls):
    def fn(x, w):
        with torch.autocast(device, enabled=False):
            return (x @ w).sin()

    compiled, x, w = wrap(fn), randn(device, 12, 12, grad=False), randn(device, 12, 12, grad=False)
    with torch.autocast(device, torch.bfloat16):
        for _ in range(4):
            torch.testing.assert_close(compiled(x, w), fn(x, w))
            assert torch.is_autocast_enabled(device) and torch.is_grad_enabled()
    assert len(fusion_calls) <= 2


def test_temporaries_share_bytes_only_once_they_are_dead():
    spans = {"a": (600, 0, 1), "b": (100, 1, 3), "c": (1000, 2, 2), "d": (1025, 3, 4)}
    offsets, total = arena.lay_out(arena.Lifetime(key, *span) for key, span in spans.items())
    assert (offsets, total) == ({"a": 0, "b": 1024, "c": 0, "d": 1536}, 3072)
