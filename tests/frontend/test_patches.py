"""Each patch of Thunder is needed, and reaches only the functions that list our executor."""

import copy
import inspect
import math
import pickle
import re
import subprocess
import sys
import types
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder.core.transforms import grad
from thunder.dynamo import ThunderCompiler, thunderfx
from thunder.transforms.cudagraph import CUDAGraphTransform
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import thunder_fuser
from tests.frontend.support import assert_matches_eager, attention_ops, fake, fuel, fx, jit, randn, traced
from tests.frontend.test_checkpoints import integers, squared_in_a_checkpoint
from tests.frontend.test_host_time import python_calls
from thunder_fuser import FusionError, fuser_ex, fusions, why_unfused
from thunder_fuser.cli import main
from thunder_fuser.frontends.thunder.execution.autograd import CompiledCall
from thunder_fuser.frontends.thunder.execution.cuda_graphs import GraphedRegion
from thunder_fuser.frontends.thunder.executor_list import assuming
from thunder_fuser.frontends.thunder.patches import REGISTRY, fingerprints
from thunder_fuser.frontends.thunder.patches.registry import Hook, Patch, Registry
from thunder_fuser.triage import patches_page

ROOT = Path(__file__).parents[2]
PATCHES = {patch.name: patch for patch in REGISTRY.patches}
PROGRAMS = {}  # By patch, one that raises unless that patch is in force.

pytestmark = pytest.mark.usefixtures("eager_for_inductor")


def needs_its_patch(program):
    PROGRAMS[program.__name__] = program


@contextmanager
def without(name):
    REGISTRY.active.remove(name)
    try:
        yield
    finally:
        REGISTRY.active.add(name)


@needs_its_patch
def torch_attributes(device):
    assert_matches_eager(lambda x: x.broadcast_to(2, 3, 4).mH * x.element_size(), randn(device, 3, 4))


@needs_its_patch
def aten_ops(device):
    assert_matches_eager(lambda x: torch.ops.aten.softshrink(x, 0.25), randn(device, 4, grad=False))


@needs_its_patch
def sparse_inputs(device):
    sparse = torch.eye(2, device=device).to_sparse()
    torch.testing.assert_close(jit(lambda x: x.sgn().to_dense().sin())(sparse), sparse.to_dense().sin())
    with pytest.warns(RuntimeWarning, match="taken to be dense"):
        jit(lambda x: x.sgn().is_sparse)(sparse)


@needs_its_patch
def in_place_operators(device):
    def fn(mask, other, count):
        mask &= other
        count %= 3
        return mask

    count = torch.arange(6, device=device)
    assert_matches_eager(fn, count > 1, count < 4, count)


@needs_its_patch
def named_results(device):
    x = randn(device, 4)
    assert jit(lambda x: x.topk(2))(x).indices.equal(x.topk(2).indices)


@needs_its_patch
def fx_torch_ops(device):
    def fn(x):
        return torch.hstack([x, x.narrow(1, 1, 2)]).broadcast_to(2, 3, 6).cumsum(axis=2)

    compiled = assert_matches_eager(fn, randn(device, 3, 4), wrap=fx)
    assert not compiled._backend.subgraph_infos[0].split_reasons


@needs_its_patch
def rounding_once(device):
    x = torch.arange(200, 1000, 7, device=device).bfloat16()
    exact = (x.double() // 3).bfloat16()
    assert jit(lambda x, y: x // y)(x, torch.full_like(x, 3)).equal(exact)


@needs_its_patch
def copy_broadcast(device):
    with thunder_fuser.options(enable="emulator"):  # On a GPU, Thunder broadcasts this source itself.
        assert_matches_eager(lambda x, w: (x * 2).copy_(w.sum()) * x, randn("cpu", 2, 3), randn("cpu", 4))


@needs_its_patch
def mask_indices(device):
    assert_matches_eager(lambda x: x[:, [True, True]] * 2, randn(device, 2, 2))


@needs_its_patch
def type_promotion(device):
    assert_matches_eager(lambda mask: mask * 300, torch.ones(2, dtype=torch.bool, device=device))


@needs_its_patch
def scalar_broadcast(device):
    with thunder_fuser.options(enable="emulator"):
        assert_matches_eager(lambda x, scale: x * scale.sum(), randn("cpu", 2, 3), randn("cpu", 4))


@needs_its_patch
def stale_autocast(device):
    jitted, x = jit(lambda x: (x @ x).sin()), torch.ones(2, 2, device=device)
    with torch.autocast(device, torch.bfloat16):
        jitted(x)
    assert jitted(x).dtype == torch.float32


@needs_its_patch
def source_lines(device):
    activation = torch.nn.GELU()
    (jitted := jit(lambda x: activation(x)))(torch.ones(2, device=device))
    assert "activation(x)" in fusions(jitted)[0].repro()


@needs_its_patch
def overlapping_inputs(device):
    p = torch.nn.Parameter(torch.ones(2, device=device), requires_grad=False)
    assert jit(lambda a, b: (a.mul_(2), b + 1)[1])(p.data, p).tolist() == [3, 3]


@needs_its_patch
def unlisted_views(device):
    def fn(cache, key, w):
        cache.narrow(0, 1, 1).copy_(key)
        return cache @ w

    w = randn(device, 3, 3)
    out = jit(fn)(torch.zeros(3, 3, device=device), torch.ones(1, 3, device=device), w)
    assert torch.autograd.grad(out.sum(), w)[0].eq(1).all()


@needs_its_patch
def grad_of_varargs(device):
    (gradient,) = grad(jit(lambda x: x.repeat(3, 1) * 2))(randn(device, 2, 2))
    assert gradient.eq(6).all()


@needs_its_patch
def returned_operands(device):
    def fn(x):
        h = x * 2
        F.alpha_dropout(h, 0.5, False).relu_()
        return h + 1

    assert_matches_eager(fn, randn(device, 8))


@needs_its_patch
def written_gradients(device):
    def fn(x, w):
        with torch.no_grad():
            w.clamp_(-0.5, 0.5)
        return x * w

    assert_matches_eager(fn, randn(device, 4), randn(device, 4))


@needs_its_patch
def autograd_function(device):
    x = randn(device, 4)
    (slope,) = torch.autograd.grad(jit(torch.sin)(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        (slope * x).sum().backward()


@needs_its_patch
def written_results(device):
    x = randn(device, 2, 2)
    jit(lambda x: (x * 2).T)(x).mul_(3).sum().backward()
    assert x.grad.tolist() == [[6, 6], [6, 6]]


@needs_its_patch
def forward_mode(device):
    x = torch.ones(4, device=device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        jit(torch.sin)(forward_ad.make_dual(x, x))


@needs_its_patch
def fx_whole_graphs(device):
    compiled = assert_matches_eager(lambda x: torch.addmm(x, x, x).sin(), randn(device, 2, 2), wrap=fx)
    assert not compiled._backend.subgraph_infos[0].split_reasons


@needs_its_patch
def fx_equal_calls(device):
    def layers(x):
        for scale in (2, 2, 2, 2.0):
            x = (x * scale).sin()
        return x.sum(0).sin()

    tried, utils = [], thunder.dynamo.utils
    attempt = utils.try_execute_thunder_symbol
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(utils, "try_execute_thunder_symbol", lambda *args: tried.append(args[1].name) or attempt(*args))
        assert_matches_eager(layers, torch.randn(4, 8, device=device), wrap=fx)
    assert len(tried) == 5, tried


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * 3


@needs_its_patch
def fx_custom_functions(device):
    assert_matches_eager(lambda x: Doubled.apply(x).sin(), randn(device, 4), wrap=fx)


@needs_its_patch
def fx_checkpoints(device):
    def fn(x):
        return checkpoint(lambda x: x.sin().clamp_min(0.1).var(False), x, use_reentrant=False)

    assert_matches_eager(fn, randn(device, 3, 4), wrap=fx)


@needs_its_patch
def fx_sequences(device):
    x = randn(device, 3, 4)
    compiled = assert_matches_eager(lambda x: x.new_ones(x.shape) * x, x, wrap=partial(fx, dynamic=True))
    assert not compiled._backend.subgraph_infos[0].split_reasons


@needs_its_patch
def fx_differentiable_results(device):
    def fn(x):
        length = x.sin().flatten().shape[0]
        return torch.special.i0e(x.cos()).view(length)

    assert_matches_eager(fn, randn(device, 3, 4), wrap=partial(fx, dynamic=True))


@needs_its_patch
def fx_split_reasons(device):
    (compiled := fx(lambda x: torch.special.i0e(x)))(torch.ones(4, device=device))
    assert "no decomposition" in why_unfused(compiled)[0]


@needs_its_patch
def fx_grad_mode(device):
    def fn(x):
        with torch.no_grad():
            window = torch.special.i0e(x * 2) + 1
        return x * window

    compiled, x = fx(fn), randn(device, 4)
    for _ in range(3):
        with torch.enable_grad():
            compiled(x)
            assert torch.is_grad_enabled()


@needs_its_patch
def fx_attention_backends(device):
    def fn(x):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(x.sin(), x, x)

    compiled, x = fx(fn), randn(device, 1, 2, 16, 16)
    with sdpa_kernel(SDPBackend.MATH):
        compiled(x)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert attention_ops(lambda: compiled(x)) == attention_ops(lambda: fn(x))
        assert torch.backends.cuda.flash_sdp_enabled()


@needs_its_patch
def fx_first_order(device):
    compiled, x = fx(lambda x: torch.special.i0e(x)), torch.ones(4, device=device)
    compiled(x)  # A newer dynamo does not compile a call that has a tangent.
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        compiled(forward_ad.make_dual(x, x))


@needs_its_patch
def fx_writes_from_outside(device):
    def added_between_graph_breaks(x):
        out = x * 2
        torch._dynamo.graph_break()
        out.index_add_(0, torch.tensor([2, 0], device=x.device), x[:2].sin())
        torch._dynamo.graph_break()
        return out * x

    assert_matches_eager(added_between_graph_breaks, randn(device, 4, 4), wrap=fx)


@needs_its_patch
def fx_example_inputs(device):
    x = randn(device, 4)
    checkpoint(fx(lambda x: x.sin() * x), x, use_reentrant=False).sum().backward()
    torch.testing.assert_close(x.grad, x.sin() + x * x.cos())
    with forward_ad.dual_level():
        torch.testing.assert_close(fx(lambda x: x.detach() * 2)(forward_ad.make_dual(x.grad, x.grad)), x.grad * 2)


@needs_its_patch
def fx_shared_tensors(device):
    weight = torch.nn.Parameter(torch.ones(3, device=device))
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight], 0.5, foreach=True)
    (compiled := fx(lambda: optimizer.step()))()
    kept = compiled._backend.subgraph_infos[-1].original_split_graph_module.split_graph_module
    assert weight.tolist() == [0.5] * 3 and {x.data_ptr() for x in kept.parameters()} == {weight.data_ptr()}


@needs_its_patch
def checkpointed_draws(device):
    squared_in_a_checkpoint(lambda x: x * integers(x), jit, device)


@needs_its_patch
def backward_lines(device):
    def fn(x):
        return (x @ x).i0().sin()

    (jitted := jit(fn))(randn(device, 2, 2)).sum().backward()
    assert "i0().sin()" in fusions(jitted)[-1].repro()


@needs_its_patch
def observation(device):
    with thunder_fuser.profile() as profile:
        jit(torch.sin)(torch.ones(2, device=device))
    assert "Thunder's trace of sin" in [row.name for row in profile.rows]


@needs_its_patch
def many_traces(device):
    jitted, x = jit(torch.mul), torch.ones(2, device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number in range(9):
            jitted(x, number)
    assert (
        sum("traced mul 8 times, since an argument keeps changing, as from 6 to 7" in str(w.message) for w in caught)
        == 1
    )


@needs_its_patch
def whole_launcher(device):
    assert "<thunder_fuser whole launcher>" in python_calls(jit(torch.sin), randn(device, 4, grad=False))


@needs_its_patch
def quick_hits(device):
    assert not any("contextlib" in file for file in python_calls(jit(torch.sin), randn(device, 4, grad=False)))


@needs_its_patch
def repeated_calls(device):
    assert not any("langctxs" in file for file in python_calls(jit(torch.sin), randn(device, 4, grad=False)))


@needs_its_patch
def python_state(device):
    jitted, x = jit(lambda x, dtype: x.dtype == dtype), randn(device, 2)
    assert [jitted(x, torch.float32), jitted(x, torch.float64)] == [True, False]


@needs_its_patch
def input_names(device):
    class Scaled(torch.nn.Module):
        def forward(self, scale):
            return self.scale, scale

    model = Scaled()
    model.scale = torch.zeros(1, device=device)
    assert [x.item() for x in jit(model)(scale=torch.ones(1, device=device))] == [0, 1]


@needs_its_patch
def live_members(device):
    class Holding(torch.nn.Module):
        def forward(self):
            return self.weight.detach()

    model = Holding()
    model.weight = torch.nn.Parameter(torch.zeros(1, device=device))
    jitted = jit(model)
    jitted()
    model.weight = torch.nn.Parameter(torch.ones(1, device=device))
    assert jitted().item() == 1


@needs_its_patch
def written_inputs(device):
    written = (x := randn(device, 2)) * 1
    jit(lambda x: x.mul_(3))(written)
    assert torch.autograd.grad(written.sum(), x)[0].tolist() == [3, 3]


@needs_its_patch
def fx_transforms(device):
    """The split is asked alone, since without the patch a failed call would leave the transform in force."""
    graph, functorch = torch.fx.Graph(), torch._C._functorch
    x = graph.placeholder("x")
    inside = [graph.call_function(functorch._grad_increment_nesting), graph.call_method("sin", (x,))]
    inside.append(graph.call_function(functorch._grad_decrement_nesting))
    graph.output(graph.call_method("cos", (x,)))
    with assuming([fuser_ex]):
        found = thunder.dynamo.splitter.get_nodes_in_unsupported_ctx_regions(torch.fx.GraphModule({}, graph))
    assert found == set(inside)


@needs_its_patch
def fx_inner_backward(device):
    def fn(x):
        return torch.autograd.grad((x * 5).sum(), x)[0]

    torch._C._dynamo.eval_frame.reset_code(CompiledCall.backward.__code__)  # An earlier split has marked it.
    compiled = fx(fn)
    # Without the patch, dynamo would take seconds over the call of a fusion. It does not see a GPU's own thread.
    with fuel(0), torch.autograd.set_multithreading_enabled(False):
        assert compiled(randn(device, 2)).tolist() == [5, 5]
    seen = [code for reference in torch._dynamo.convert_frame.input_codes.seen if (code := reference())]
    assert fn.__code__ in seen and CompiledCall.backward.__code__ not in seen


@needs_its_patch
def fx_assigned_data(device):
    def fn(x, state):
        state.data = state + x
        return state * 2

    # These tests put eager in Inductor's place, so this one asks which of the two got the piece.
    with mock.patch.object(torch._inductor, "compile", side_effect=AssertionError("Inductor would lose the write")):
        assert_matches_eager(fn, randn(device, 2, grad=False), randn(device, 2, grad=False), wrap=fx)


def graphed_regions(fn, *args):
    trace = thunder.last_traces(traced(fn, *args, transforms=[CUDAGraphTransform()]))[-1]
    return [bsym for bsym in trace.bound_symbols if bsym.sym.name.startswith("CUDAGraph")]


@needs_its_patch
def cuda_graph_saved_values(device):
    assert graphed_regions(F.dropout, fake(8, 8))


@needs_its_patch
def cuda_graph_writes(device):
    args = fake(8, 8, grad=False), fake(2, 8, 8, grad=False)
    (region,) = graphed_regions(lambda x, cache: (cache[1].add_(x) @ x).sin(), *args)
    runner = region._call_ctx[region.sym.name]
    assert isinstance(runner, GraphedRegion)
    assert [region.args[position].name for position in runner._written] == ["cache"]


@needs_its_patch
def cuda_graph_host_work(device):
    def fn(x, step):
        step.add_(1)
        return (x @ x).sin() @ x

    regions = graphed_regions(fn, fake(8, 8, grad=False), torch.zeros(()))
    assert regions and all(x.device.type == "cuda" for region in regions for x in region.flat_proxy_args)


@needs_its_patch
def cuda_graph_order(device):
    def fn(x):  # Its backward asks on the host whether the root was used.
        return (x @ x).sin(), x.abs().sqrt()

    jitted, deleted = traced(fn, fake(8, 8), transforms=[CUDAGraphTransform()], fusion_type="dataflow"), set()
    for bsym in thunder.last_backward_traces(jitted)[-1].bound_symbols:
        names = {x.name for x in bsym.flat_proxy_args}
        assert deleted.isdisjoint(names)
        deleted |= names if bsym.sym.name == "python_del" else set()


@pytest.mark.parametrize("name", PATCHES)
def test_the_fault_shows_only_without_its_patch(name, device):
    """Where the second half fails, Thunder has been mended and the patch can go."""
    PROGRAMS[name](device)
    torch._dynamo.reset()
    if name == "fx_custom_functions" and torch.__version__ < "2.11":
        return
    with without(name), pytest.raises((Exception, pytest.fail.Exception)):
        PROGRAMS[name](device)


def reach_every_hook():
    def fn(x, y, index):
        y.copy_(torch.copysign(y // 2, -0.0))
        return checkpoint(torch.sin, x, use_reentrant=False)[index] * y + torch.arange(2)

    for wrap in (thunder.jit, thunderfx):
        wrap(fn, executors=[])(randn("cpu", 2), torch.ones(2), torch.tensor([1, 0])).sum().backward()
    thunder.jit(lambda x: Doubled.apply(x), executors=[])(randn("cpu", 2)).sum().backward()
    graphed = thunder.jit(lambda x: x.sin().cos(), executors=[], transforms=[CUDAGraphTransform()])
    thunder.compile_data(graphed).get_computation_and_inputs(fake(2, grad=False))


def test_a_function_that_does_not_list_us_passes_every_hook_and_reaches_no_patch(monkeypatch):
    hooks = [hook for patch in REGISTRY.patches for hook in patch.hooks]
    passed, reached = set(), []
    for hook in hooks:
        wrapper = REGISTRY._wrappers[hook]
        cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__, strict=True))

        def gate(*args, _hook=hook, **kwargs):
            passed.add(_hook)
            return _hook.gate(*args, **kwargs)

        def replacement(*args, _hook=hook, **kwargs):
            reached.append(_hook.target)
            return _hook.replacement(*args, **kwargs)

        monkeypatch.setattr(cells["gate"], "cell_contents", gate)
        monkeypatch.setattr(cells["replacement"], "cell_contents", replacement)
    reach_every_hook()
    assert reached == []
    assert [hook.target for hook in hooks if hook not in passed] == []
    jit(torch.sin)(torch.ones(2))
    assert reached


def python(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_us_changes_neither_the_traces_of_others_nor_anything_unlisted():
    python("""
import _thunder_fuser_compat; _thunder_fuser_compat.install()
import re, sys, torch, thunder, thunder.dynamo, thunder.transforms.cudagraph

def traces():
    jitted, x = thunder.jit(lambda x, y: (y.add_(1) // 2) * x[0]), torch.ones(2, 2, requires_grad=True)
    result = jitted(x, torch.ones(2))
    found = thunder.last_prologue_traces(jitted)[-1], thunder.last_traces(jitted)[-1]
    return [[bsym.sym.name for bsym in trace.bound_symbols] for trace in found], result.grad_fn.name()

def attributes():
    modules = [module for name, module in list(sys.modules.items()) if re.match(r"(thunder|torch)\\b", name)]
    owners = {module.__name__: module for module in modules}
    classes = [x for module in modules for x in vars(module).values() if issubclass(type(x), type)]
    owners |= {f"{x.__module__}.{x.__name__}": x for x in classes}
    return {f"{owner}.{name}": x for owner in owners for name, x in vars(owners[owner]).items() if callable(x)}

plain, before = traces(), attributes()
from thunder_fuser.executor import REGISTRY
after = attributes()
assert traces() == plain
listed = {target for change in REGISTRY.changes() if change.is_gated for target in change.targets}
changed = {name for name in before if after[name] is not before[name]}
assert changed == listed, changed ^ listed
""")


def test_a_thunder_that_differs_is_left_alone_and_refused():
    printed = python("""
import _thunder_fuser_compat; _thunder_fuser_compat.install()
import pathlib, thunder, torch
read, getitem = pathlib.Path.read_text, thunder.clang.getitem
pathlib.Path.read_text = lambda *a, **k: read(*a, **k).replace("def get_computation_and_inputs", "def look_up")
import thunder_fuser, thunder_fuser.cli
assert thunder.clang.getitem is getitem
assert thunder.jit(torch.neg)(torch.ones(1)).item() == -1
try:
    thunder.jit(torch.neg, executors=[thunder_fuser.fuser_ex])(torch.ones(1))
except thunder_fuser.FusionError as error:
    print("refused:", error)
assert thunder_fuser.cli.main(["doctor"]) == 1
""")
    assert re.search(r"refused: .* thunder/__init__.py:jit has been changed", printed)
    assert "To fix: patches" in printed


def test_a_patch_that_other_code_takes_away_is_refused(monkeypatch, device):
    monkeypatch.setattr(thunder, "_with_cache_info_ctx", inspect.unwrap(thunder._with_cache_info_ctx))
    with pytest.raises(FusionError, match="other code has replaced thunder:_with_cache_info_ctx"):
        jit(torch.sin)(torch.ones(2, device=device))


def test_thunders_alias_handling_stays_on_unless_ours_has_run(monkeypatch, device):
    lookup = REGISTRY._wrappers[PATCHES["overlapping_inputs"].hooks[0]]
    gate = lookup.__closure__[lookup.__code__.co_freevars.index("gate")]
    monkeypatch.setattr(gate, "cell_contents", lambda *_: False)
    x = torch.ones(4, device=device)
    assert jit(lambda a, b: (a.add_(1), b * 2)[1])(x, x.view(4)).tolist() == [4] * 4


@pytest.fixture
def toy(monkeypatch):
    module = types.ModuleType("toy")
    module.floor = math.floor
    monkeypatch.setitem(sys.modules, "toy", module)
    return module


def toy_patch(target, essential=True):
    hook = Hook(target, lambda floor, x: floor(x) + 1, gate=lambda x: x > 0)
    return Patch(target, "", "", (hook,), ("__init__.py:jit",), essential)


def test_an_optional_patch_that_does_not_fit_is_skipped_with_a_warning(toy):
    registry = Registry([toy_patch("toy:floor"), toy_patch("toy:absent", essential=False)])
    with pytest.warns(RuntimeWarning, match="toy:absent is missing"):
        registry.install()
    registry.require()
    assert (toy.floor(1.5), toy.floor(-1.5)) == (2, -2)


def test_no_patch_is_installed_if_an_essential_one_does_not_fit(toy):
    registry = Registry([toy_patch("toy:floor"), toy_patch("toy:Absent.method")])
    registry.install()
    assert toy.floor is math.floor
    with pytest.raises(FusionError, match=r"toy:Absent\.method is missing"):
        registry.require()


def test_each_fingerprint_is_used_and_covers_a_whole_definition():
    assert {name for patch in REGISTRY.patches for name in patch.relies_on} == set(fingerprints.FINGERPRINTS)
    source = Path(thunder.__file__).read_text()
    assert fingerprints.definition(source, "jit").rstrip().endswith("    return fn_")


def test_doctor_shows_every_change(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    assert main(["doctor"]) == 0
    shown = capsys.readouterr().out
    assert [change.name for change in REGISTRY.changes() if change.name not in shown] == []
    assert {REGISTRY.state(patch) for patch in REGISTRY.patches} == {"installed"}


def test_the_page_is_not_stale():
    assert (ROOT / "docs/thunder-patches.md").read_text() == patches_page.markdown()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_the_executor_survives_copying(duplicate, device):
    assert duplicate(fuser_ex) is fuser_ex
    backend = duplicate(ThunderCompiler(executors=[fuser_ex]))
    assert_matches_eager(lambda x: x.sin(), randn(device, 4), wrap=lambda fn: torch.compile(fn, backend=backend))
