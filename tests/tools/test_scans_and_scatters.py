"""Each tool on real kernels for scans, scatters, windows, top-k and float8."""

import dataclasses
import math

import pytest
import torch
from thunder import DebugOptions

from thunder_fuser import FusionError, options
from thunder_fuser.cli import main
from thunder_fuser.diagnostics.replay import kernel_plan_of
from thunder_fuser.diagnostics.trial_inputs import first_arguments
from thunder_fuser.diagnostics.validation import MismatchError
from thunder_fuser.fusion import Fusion
from thunder_fuser.ir import OPS, GraphBuilder
from thunder_fuser.ir.graph import FLOAT8S
from thunder_fuser.triage import trials
from thunder_fuser.triage.edits import Case
from thunder_fuser.triage.minify import Search

from .support import graph_of, loaded
from .test_flight_records import dead_copy, own_recorder, printed  # noqa: F401 (one is a fixture)


def fusion_of_each_kind(device, **settings):
    """It ends with a write into a float8 cache."""
    cache = torch.randn(40, 3, device=device).to(torch.float8_e4m3fn)
    args = [torch.randn(24, 65, device=device), torch.randperm(40, device=device)[:24], cache]
    g = GraphBuilder()
    x, rows, target = (g.input(tuple(arg.shape), arg.dtype) for arg in args)
    pooled = g.amax(g.window(g.cumsum(g.tanh(x), axis=1), axis=1, size=3, step=2, dilation=1), axes=(2,))
    best, index = g.topk(pooled, axis=1, k=3, largest=True), g.broadcast(rows, shape=(24, 3), axes=(0,))
    total = g.scatter(g.cast(target, dtype=x.dtype), best, index, axes=(0,), combine="add", ordered=False)
    g.update(target, g.scatter(target, g.cast(best, dtype=cache.dtype), index, axes=(0,), combine="set", ordered=False))
    return Fusion("fusion0", g.build(total), device, **settings), args


def test_a_repro_builds_the_same_kernels_and_is_explained(device, tmp_path, capsys):
    fusion, args = fusion_of_each_kind(device, debug_options=DebugOptions(validate_fusions=True))
    fusion(*args)
    (path := tmp_path / "repro.py").write_text(fusion.repro())
    repro = trials.load(path)
    assert [s.cuda_source for s in kernel_plan_of(repro).segments] == [s.cuda_source for s in fusion.segments]
    repro.check()
    assert not capsys.readouterr().out.count("Left out")
    assert main(["explain", str(path)]) == 0
    assert ": scan" in capsys.readouterr().out


def test_a_repro_of_the_deterministic_mode_sorts_too(device):
    fusion, args = fusion_of_each_kind(device)
    torch.use_deterministic_algorithms(True)
    try:
        fusion(*args)
    finally:
        torch.use_deterministic_algorithms(False)
    planned = kernel_plan_of(repro := loaded(fusion.repro())).segments
    assert "atomics" in repro.disable
    assert [s.cuda_source for s in planned] == [s.cuda_source for s in fusion.segments]


def test_saved_inputs_keep_their_float8_codes(device, tmp_path):
    debug = DebugOptions(save_repros=tmp_path, save_repro_inputs=True)
    fusion, args = fusion_of_each_kind(device, debug_options=debug)
    before = args[2].view(torch.uint8).clone()
    fusion(*args)
    repro = trials.load(*tmp_path.glob("*.py"))
    assert torch.equal(first_arguments(repro, torch.device(device))[2].view(torch.uint8), before)
    repro.check()


def test_the_flight_record_gives_a_repro_that_passes_without_the_indices(device, capsys):
    fusion, args = fusion_of_each_kind(device)
    fusion(*args)
    dead_copy()
    repro = loaded(printed(capsys).out)
    assert repro.args[1].values is None
    repro.check()
    assert "Left out" not in capsys.readouterr().out


def test_a_fault_in_a_scan_is_caught_and_shrinks_to_it(device, monkeypatch):
    monkeypatch.setitem(OPS, "cumsum", dataclasses.replace(OPS["cumsum"], cuda=OPS["cummax"].cuda))
    fusion, args = fusion_of_each_kind(device)
    fusion(*args)

    def fails(case):
        try:
            if any(node.op == "cumsum" for node in case.ops):  # That saves compiling the others.
                case.repro.check()
        except MismatchError:
            return True
        return False

    case = Case(loaded(fusion.repro()))
    assert fails(case)
    smallest = Search(case, fails, lambda case: None).run()
    assert [node.op for node in smallest.ops] == ["cumsum"] and smallest.ops[0].numel <= 5


def nan_complaint(function, *args):
    with options(debug="check_nans"), pytest.raises(FusionError) as raised:
        Fusion("fusion0", graph_of(function, *args), args[0].device)(*args)
    return raised.value.args[0]


def test_check_nans_names_a_scan_a_scatter_and_a_cast_that_overflows(device):
    x, index = torch.tensor([1, math.inf, -math.inf, 2], device=device), torch.tensor([0, 3, 3, 1], device=device)
    assert "cumsum over infinite values, at element [2]" in nan_complaint(lambda g, x: g.cumsum(x, axis=0), x)
    scatter = lambda g, *args: g.scatter(*args, axes=(0,), combine="add", ordered=False)  # noqa: E731
    assert "scatter over infinite values, at element [3]" in nan_complaint(scatter, torch.zeros_like(x), x, index)
    cast = lambda g, x: g.flip(g.cast(x, dtype=torch.float8_e4m3fn), axes=(0,))  # noqa: E731
    if x.to(torch.float8_e4m3fn).isnan().any():  # A newer torch saturates.
        assert "a cast of 500 to torch.float8_e4m3fn, at element [1]" in nan_complaint(cast, x.clamp(0, 500))


@pytest.mark.parametrize("dtype", FLOAT8S, ids=str)
def test_check_nans_minds_only_the_new_nans_of_a_float8_cache(dtype, device):
    g = GraphBuilder()
    cache, values, index = g.input((4,), dtype), g.input((2,), dtype), g.input((2,), torch.int64)
    g.update(cache, g.scatter(cache, values, index, axes=(0,), combine="set", ordered=False))
    fusion, index = Fusion("fusion0", g.build(), device), torch.tensor([0, 2], device=device)
    cache, values, spoilt = (
        torch.tensor(x, device=device).to(dtype) for x in ([0, math.nan, 0, 0], [1.0, 2.0], [1.0, math.nan])
    )
    with options(debug="check_nans"):
        fusion(cache, values, index)
        with pytest.raises(FusionError, match=r"was given a NaN, at element \[1\] of shape \[2\] of in1"):
            fusion(cache, spoilt, index)
