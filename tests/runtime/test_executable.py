"""Guards: whatever a call is given, it is right or it is an error."""

import itertools
import threading
import weakref

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from thunder_fuser.codegen.kernel_plan import AtenSegment, ByAddress, CopyBack, KernelPlan, Launch, LibraryCall, View
from thunder_fuser.debug_options import options
from thunder_fuser.ir.builder import GraphBuilder
from thunder_fuser.runtime import planner, torch_calls
from thunder_fuser.runtime.errors import FusionError
from thunder_fuser.runtime.executable import Executable
from thunder_fuser.runtime.named_plan import NamedPlan

from .support import HELPERS, accumulating, adding, buffer_like, kernel, plan_of, scaling, segment


@pytest.fixture(autouse=True, params=["private", "public"])
def torch_functions(request, monkeypatch):
    if request.param == "public":
        monkeypatch.setattr(torch_calls, "_private", lambda path: None)


def test_each_layout_gets_its_own_plan_and_keeps_it(device):
    add, base = adding(device), torch.randn(200, device=device)
    y = torch.randn(8, 8, device=device)
    layouts = [((8, 1), 0), ((1, 8), 0), ((8, 1), 1), ((0, 1), 0), ((16, 2), 3), ((1, 1), 0)]
    plans = []
    for strides, offset in layouts * 2:
        x = base.as_strided((8, 8), strides, offset)
        assert torch.equal(add(x, y)[0], x + y)
        plans.append(add.last_plan)
    assert len(set(plans)) == len(layouts) and plans[: len(layouts)] == plans[len(layouts) :]
    assert [segment.scheduler for segment in plans[0].kernel_plan.segments] == ["pointwise"]


def test_plan_for_launches_nothing_and_a_plan_refuses_other_layouts(device):
    x, y = torch.zeros(8, 8, device=device), torch.ones(8, 8, device=device)
    plan = NamedPlan("test", accumulating(device).plan_for([x, y]))
    assert not x.any()
    with pytest.raises(FusionError, match="argument 1 is laid out as"):
        plan.run([x, y.t()])
    plan.run([x, y])
    assert torch.equal(x, y)


def freed(x):
    x.untyped_storage().resize_(0)
    return x


def freed_view(x):
    return freed(x.repeat(2, 1)[8:])


def fake(x):
    return FakeTensorMode().from_tensor(x)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x[:4], r"shape \[4, 8\]; expected torch.float32 of shape \[8, 8\]"),
        (lambda x: x.view(torch.int32), "is a torch.int32 tensor"),
        (lambda x: x.to("meta"), "is on meta"),
        (lambda x: 1.0, "must be a tensor, not a float"),
        (lambda x: None, "not a NoneType"),
        (torch.Tensor.to_sparse, "sparse"),
        (freed, "freed"),
        (freed_view, "freed"),
        (fake, "is a FakeTensor"),
    ],
)
@pytest.mark.parametrize("warm", [False, True])
def test_a_wrong_argument_is_an_error(spoil, message, warm, device):
    add, x = adding(device), torch.randn(8, 8, device=device)
    if warm:
        add(x, x.clone())
    with pytest.raises(FusionError, match=f"argument 1 .*{message}"):
        add(x, spoil(x.clone()))
    assert torch.equal(add(x, x)[0], x + x)


def test_a_wrong_count_or_a_wrapped_tensor_is_an_error(device):
    add, x = adding(device), torch.randn(8, 8, device=device)
    add(x, x.clone())
    with pytest.raises(FusionError, match="takes 2 arguments but was given 3"):
        add(x, x, x)
    with pytest.raises(FusionError, match="no memory"):
        torch.vmap(lambda row: add(row, x)[0])(x.repeat(2, 1, 1))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "dress",
    [torch.nn.Parameter, AsyncCollectiveTensor, lambda x: x.as_subclass(Tagged), lambda x: (-x)._neg_view()],
    ids=["parameter", "collective", "subclass", "negated"],
)
def test_tensors_in_disguise_give_their_values(dress, device):
    add, x, y = adding(device), torch.randn(8, 8, device=device), torch.randn(8, 8, device=device)
    add(x, y)
    (result,) = add(dress(x), y)
    assert type(result) is torch.Tensor and torch.equal(result, x + y)


def test_a_zero_tensor_has_no_memory_but_adds_nothing(device):
    add, x = adding(device), torch.randn(8, 8, device=device)
    add(x, x.clone())
    assert torch.equal(add(x, torch._efficientzerotensor((8, 8), device=device))[0], x)


def test_a_tensor_between_aligned_addresses_is_read_and_updated():
    x = torch.frombuffer(bytearray(2 + 4 * 64), dtype=torch.float32, offset=2).view(8, 8).fill_(2)
    assert x.data_ptr() % 4
    accumulate = accumulating("cpu")
    for expected in (3, 4):
        accumulate(x, torch.ones(8, 8))
        assert x.unique().tolist() == [expected]


def test_a_negated_tensor_is_updated_and_viewed_in_place(device):
    g = GraphBuilder()
    a = g.input((8, 8), torch.float32)
    g.update(a, g.add(a, 1.0))
    memory = torch.randn(8, 8, dtype=torch.complex64, device=device)
    x = memory.conj().imag
    expected = x + 1
    (transposed,) = Executable(g.build(g.permute(a, order=(1, 0))), device)(x)
    assert torch.equal(-memory.imag, expected)
    transposed.add_(1)
    assert torch.equal(-memory.imag, expected + 1)


@pytest.mark.parametrize("bystanders", [0, 40])
def test_an_update_is_right_however_the_arguments_overlap(bystanders, device):
    accumulate = accumulating(device, bystanders)
    others = [torch.zeros(8, 8, device=device) for _ in range(bystanders)]
    for shift, aliased in [(64, False), (60, True), (-64, False), (-60, True), (0, True), (64, False)]:
        memory = torch.randn(200, device=device)
        x, y = memory[64:128].view(8, 8), memory[64 + shift : 128 + shift].view(8, 8).t()
        expected, version = x + y, x._version
        accumulate(x, y, *others)
        assert torch.equal(x, expected) and x._version > version
        assert accumulate.last_plan.layouts[0].aliased == aliased


def test_an_expanded_tensor_cannot_be_updated(device):
    x = torch.zeros(8, device=device).expand(8, 8)
    with pytest.raises(FusionError, match="expanded"):
        accumulating(device)(x, torch.ones(8, 8, device=device))
    assert not x.any()


def test_an_update_in_inference_mode(device):
    with torch.inference_mode():
        x, y = torch.zeros(8, 8, device=device), torch.ones(8, 8, device=device)
        accumulating(device)(x, y)
    assert torch.equal(x, y)


def test_every_kind_of_scalar(device):
    scale, x = scaling(device, torch.float32), torch.randn(8, 8, device=device)
    tensors = [torch.tensor(3.0, device=device), torch.tensor(4.0), torch.tensor(5.0, dtype=torch.float64)]
    for factor in [2.0, 3, True, np.int64(6), np.float32(0.5), *tensors, -0.0, float("inf"), 1e300, 2.0]:
        assert torch.equal(scale(x, factor)[0], x * torch.tensor(float(factor), dtype=torch.float32))
    assert scale.plan_for([x, tensors[0]]).layouts[1] is not None and scale.plan_for([x, 2]).layouts[1] is None
    for wrong in ["2", 1j, torch.ones(1, device=device)]:
        with pytest.raises(FusionError, match="argument 1"):
            scale(x, wrong)


def test_an_integer_scalar_wraps_around(device):
    scale, x = scaling(device, torch.int64), torch.ones(8, 8, dtype=torch.int64, device=device)
    for factor, wrapped in [(2**63 + 5, 5 - 2**63), (-1, -1), (2**64 + 2, 2)]:
        assert torch.equal(scale(x, factor)[0], x * wrapped)
    with pytest.raises(FusionError, match="nan has no value"):
        scale(x, float("nan"))


def test_options_reach_the_compiler_and_choose_the_plan(device, monkeypatch):
    seen, real = [], planner.compile_graph
    monkeypatch.setattr(planner, "compile_graph", lambda *args: seen.append(args[3]) or real(*args))
    add, x = adding(device), torch.randn(8, 8, device=device)
    names = ["vectorize", "expr_simplify", "approx_math", "resize_scheduler", "clusters"]
    add(x, x)
    for name in names:
        with options(disable=name):
            assert torch.equal(add(x, x)[0], x + x)
    add(x, x)
    assert [[name for name in names if not getattr(chosen, name)] for chosen in seen] == [[], *([n] for n in names)]


def test_a_fault_of_the_compiler_is_a_fusion_error(device, monkeypatch):
    monkeypatch.setattr(planner, "compile_graph", lambda *args: {}["axis"])
    x = torch.randn(8, 8, device=device)
    with pytest.raises(FusionError, match="could not be compiled: KeyError: 'axis'"):
        adding(device)(x, x)


def test_threads_share_one_executable(device):
    add, results = adding(device), {}

    def work(number):
        x = torch.full((8, 8), float(number), device=device)
        results[number] = torch.stack([add(x, x.t() if step % 2 else x)[0] for step in range(100)])

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {number: result.unique().tolist() for number, result in results.items()} == {n: [2 * n] for n in range(4)}


def test_without_torchs_private_functions_a_mode_cannot_fake_an_output(device, monkeypatch):
    monkeypatch.setattr(torch_calls, "_private", lambda path: None)
    add, x = adding(device), torch.randn(8, 8, device=device)
    assert torch.equal(add(x, x)[0], x + x)
    with FakeTensorMode(), pytest.raises(FusionError, match="cannot write to the FakeTensor"):
        add(x, x)


def test_a_buffer_is_freed_after_its_last_use(device, monkeypatch):
    alive, peaks, real = weakref.WeakValueDictionary(), [], torch_calls.allocator

    def counting(*sizes):
        tensor = real(x.device)(*sizes)
        alive[len(peaks)] = tensor
        peaks.append(len(alive))
        return tensor

    monkeypatch.setattr(torch_calls, "allocator", lambda device: counting)
    x = torch.zeros(64, device=device)
    source = HELPERS + kernel("step", "put(out0 + threadIdx.x, get(in0 + threadIdx.x) + 1);")
    chain = [buffer_like(f"t{position}", x) for position in range(6)]
    segments = [
        segment(source, [Launch("step", 1, 64, 0, 1, (ByAddress(a, False), ByAddress(b, True)))], [b])
        for a, b in itertools.pairwise(chain)
    ]
    outputs = View(chain[1], (4,), (2,), 1), chain[5]
    early, last = plan_of(KernelPlan((chain[0],), tuple(segments), outputs), [x]).run([x])
    assert early.tolist() == [1] * 4 and last.tolist() == [5] * 64
    assert peaks == [1, 2, 3, 3, 3]


def test_aten_segments_ignore_autocast_and_autograd(device):
    x = torch.randn(5, 4, device=device)[1:].requires_grad_()
    a, product, number = (
        buffer_like("a", x),
        buffer_like("product", x),
        buffer_like("n", torch.ones((), dtype=torch.half)),
    )
    steps = (LibraryCall("matmul", (a, View(a, (4, 4), (1, 4), 0)), product), CopyBack(a, product))
    outputs = (product, View(a, (4,), (1,), 4), View(number, (2,), (0,), 0))
    expected = (x @ x.t()).detach()
    with torch.autocast(device):
        plan = plan_of(KernelPlan((a, number), (AtenSegment(steps, (), (), ""),), outputs), [x, 1])
        result, row, twice = plan.run([x, 1e6])
    assert torch.equal(result, expected) and not result.requires_grad
    assert torch.equal(x, expected) and row.data_ptr() == x[1].data_ptr()
    assert twice.tolist() == [float("inf")] * 2
