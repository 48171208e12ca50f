"""A repro's text, and the arguments and kernels that come back from it."""

import ast
import io
import math
import random
import runpy
import tokenize
from dataclasses import replace

import numpy as np
import pytest
import torch

from thunder_fuser import options
from thunder_fuser.diagnostics.arguments import describe, locate, read_values
from thunder_fuser.diagnostics.call_spec import FORMAT
from thunder_fuser.diagnostics.make_inputs import make_arguments
from thunder_fuser.diagnostics.replay import build, in_force, kernel_plan_of
from thunder_fuser.diagnostics.script import render
from thunder_fuser.diagnostics.script_text import BEGIN, END
from thunder_fuser.diagnostics.trial_inputs import first_arguments
from thunder_fuser.diagnostics.validation import MismatchError
from thunder_fuser.fusion import Fusion
from thunder_fuser.ir import GraphBuilder
from thunder_fuser.ir.printer import format_graph
from thunder_fuser.repro import CpuScalar, Input, Repro
from thunder_fuser.runtime.errors import FusionError
from thunder_fuser.scheduling.target import A100, H100

from .support import ROOT, SAMPLES, graph_of, loaded, plant_here, repros_in, script

CPU = torch.device("cpu")


def repro_for(function, *args):
    graph = graph_of(function, *args)
    described = [describe(node, arg, read=True) for node, arg in zip(graph.inputs, args, strict=True)]
    repro = Repro(graph, args=locate(described, [arg.data_ptr() for arg in args]), target=H100)
    return loaded(render(repro, "fusion0", ()))


def rebuilt(*args):
    return make_arguments(repro_for(lambda g, *nodes: nodes, *args).args, CPU)


def layout(tensor):
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.data_ptr() % 16


def test_layouts_come_back():
    base = torch.randn(6, 10)
    tensors = [
        base.clone().t(),
        base.half()[1:, 3::2],
        base.clone()[0].expand(4, 10),
        base.double().flatten().unfold(0, 5, 2),
        base.bfloat16()[2, 3],
        torch.empty(3, 0, 2),
        (base > 0)[:, 1:],
        torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    ]
    for tensor, copy in zip(tensors, rebuilt(*tensors), strict=True):
        assert layout(copy) == layout(tensor) and copy.isfinite().all()


def test_shared_memory_comes_back():
    base, other = torch.randn(40), torch.randn(40)
    through_numpy = torch.from_numpy(base.numpy()[3:])
    copies = rebuilt(base[:20], other, base[10:], base.view(torch.int16)[1:9], through_numpy)
    assert [copy.data_ptr() - copies[0].data_ptr() for copy in copies[2:]] == [40, 2, 12]
    assert copies[1].untyped_storage().data_ptr() != copies[0].untyped_storage().data_ptr()


def test_a_view_far_into_a_buffer_keeps_its_alignment_but_not_the_buffer():
    (copy,) = rebuilt(torch.empty(2**22)[-7:])
    assert copy.data_ptr() % 16 == 4 and copy.untyped_storage().nbytes() < 1024


@pytest.mark.parametrize(
    ("numbers", "dtype", "values"),
    [
        ([-100, 0, 1, 30, 65, 66], torch.int64, [-100, range(67)]),
        ([0, 1, 20, 255, 255], torch.uint8, [range(21), 255]),
        ([-7, -6, -1, 1, 5, 6], torch.int8, [range(-7, 0), range(1, 7)]),
        ([-(2**63), 1 - 2**63, 0, 2**63 - 2, 2**63 - 1], torch.int64, None),
        ([5], torch.int32, [5]),
        ([True], torch.bool, [1]),
    ],
)
def test_integers_stay_among_their_real_values(numbers, dtype, values):
    tensor = torch.tensor(numbers, dtype=dtype).repeat(100)
    recorded = read_values(tensor)
    assert values is None or recorded == values
    (copy,) = rebuilt(tensor)
    allowed = [part if isinstance(part, range) else [part] for part in recorded]
    assert all(any(int(number) in part for part in allowed) for number in copy.tolist())
    assert (copy.min(), copy.max()) == (tensor.min(), tensor.max())


def test_integers_that_share_memory_keep_their_own_ranges():
    pairs = torch.stack([torch.randint(0, 5, (50,)), torch.randint(1000, 2000, (50,))], 1)
    small, both, large = rebuilt(pairs[:, 0], pairs, pairs[:, 1])
    assert small.max() < 5 and large.min() >= 1000 and torch.equal(both[:, 0], small)


def test_numbers_come_back_bit_for_bit(device):
    numbers = [math.nan, -math.inf, -0.0, 5e-324, 0.1, 2**63 - 1, -(2**63), True, np.float32(0.1), np.int8(3)]
    g = GraphBuilder()
    nodes = [g.scalar(torch.float64) for _ in range(len(numbers) + 1)]
    x = g.input((4,), torch.float64)
    fusion = Fusion("fusion0", g.build(*(g.mul(x, node) for node in nodes)), device)
    fusion(*numbers, torch.tensor(-0.0, dtype=torch.float16), torch.ones(4, dtype=torch.float64, device=device))
    *back, scalar, _ = loaded(fusion.repro()).args
    assert list(map(repr, back)) == [repr(n.item() if isinstance(n, np.generic) else n) for n in numbers]
    assert repr(scalar) == repr(CpuScalar(torch.float16, -0.0)) == "CpuScalar(torch.float16, value=-0.0)"


def test_indices_that_depend_on_two_inputs_stay_valid(device):
    def lookup(g, table, labels, keep):
        return g.take(table, g.where(keep, labels, 0), axis=0)

    labels = torch.tensor([-100, 0, 1, 3, 4] * 9)
    repro = repro_for(lookup, torch.randn(5), labels, labels >= 0)
    _, labels, keep = first_arguments(repro, CPU)
    assert labels[keep].min() >= 0 and len(labels.unique()) > 2
    repro.check()


def test_an_index_that_really_was_out_of_range_is_kept():
    repro = repro_for(lambda g, table, index: g.take(table, index, axis=0), torch.randn(5), torch.tensor([0, 1, 9]))
    assert first_arguments(repro, CPU)[1].max() == 9


def test_a_fault_is_not_hidden_behind_nan(monkeypatch):
    repro = repro_for(lambda g, x: g.sum(g.erf(g.log(x)), axes=(1,)), torch.rand(4, 64))
    repro.check()
    plant_here(monkeypatch, "wrong_result")
    with pytest.raises(MismatchError):
        repro.check()
    with pytest.raises(SystemExit, match="MISMATCH"):
        repro.main()


def test_without_a_gpu_it_is_scheduled_for_the_recorded_card_and_says_so(capsys):
    repro = loaded(render(replace(loaded(script()), target=A100, disable=["vectorize"]), "fusion0", ()))
    with options(enable="emulator"), in_force(repro):
        executable, device = build(repro)
        plan = executable.plan_for(first_arguments(repro, device))
    assert plan.target == A100 and "vectorize" in plan.options.disable
    assert "in the emulator, scheduled for NVIDIA A100" in capsys.readouterr().out


HOSTILE = [
    "\"\"\"'''\\",
    "a\nraise SystemExit\rraise SystemExit\x0c\u2028\x85",
    "*/ #error x /* \\",
    f"{END}\n{BEGIN}: evil",
    "```\n~~~ \x1b[31m \0 \udcff é 🔥",
    "-*- coding: utf-7 -*-",
]


@pytest.mark.parametrize("hostile", HOSTILE)
def test_users_text_stays_inert(device, hostile):
    x = torch.randn(8, device=device)
    graph = graph_of(lambda g, x: g.sin(x), x)
    plain = Fusion("fusion0", graph, device)
    fusion = Fusion(hostile, graph, device, source_lines=[(hostile, 1, hostile)])
    assert torch.equal(fusion(x)[0], plain(x)[0])
    text = fusion.repro()
    assert text.isascii() and "`" not in text and text.count(BEGIN) == text.count(END) == 1
    assert tokenize.detect_encoding(io.BytesIO(text.encode()).readline)[0] == "utf-8"
    assert ast.dump(ast.parse(text.encode())) == ast.dump(ast.parse(plain.repro()))
    assert repros_in(text) == [text]
    assert fusion.segments[0].cuda_source == plain.segments[0].cuda_source

    text = render(replace(loaded(text), target=replace(H100, name=hostile)), "fusion0", ())
    assert loaded(text).target.name == hostile and repros_in(text) == [text]


def random_tensor(rng, shape, dtype, device, pool):
    """Permuted, strided, offset or expanded, and often in the same storage as an earlier one."""
    if dtype not in pool or rng.random() < 0.5:
        pool[dtype] = (torch.randn(2**16, device=device) * 3).to(dtype)
    strides, step = [0] * len(shape), rng.choice([1, 1, 1, 2])
    for axis in rng.sample(range(len(shape)), len(shape)):
        if rng.random() < 0.85:
            strides[axis], step = step, step * (shape[axis] + rng.choice([0, 0, 1]))
    return pool[dtype].as_strided(shape, strides, rng.choice([0, 0, 1, 3, 8]))


def random_call(seed, device):
    rng, g, pool = random.Random(seed), GraphBuilder(), {}
    shape = tuple(rng.choice([1, 2, 5, 8, 16]) for _ in range(rng.randint(1, 3)))
    dtypes = [torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.bool]
    args = [random_tensor(rng, shape, rng.choice(dtypes), device, pool) for _ in range(rng.randint(1, 3))]
    values = [g.cast(g.input(shape, arg.dtype), dtype=torch.float32) for arg in args]
    args.append(rng.choice([0.5, -0.0, 3, torch.tensor(1.5), torch.tensor(2.0, device=device)]))
    values.append(g.mul(values[0], g.scalar(torch.float32)))
    for _ in range(rng.randint(2, 8)):
        x, y, axis = rng.choice(values[-2:]), rng.choice(values), rng.randrange(len(shape))
        others = tuple(other for other in range(len(shape)) if other != axis)
        kind = rng.randrange(6)
        if kind == 0:
            values.append(g.apply(rng.choice(["tanh", "log", "floor", "sqrt", "sin"]), x))
        elif kind == 1:
            reduced = g.apply(rng.choice(["sum", "amax", "mean"]), x, axes=(axis,))
            values.append(g.sub(y, g.broadcast(reduced, shape=shape, axes=others)))
        elif kind == 2:
            values.append(g.where(g.gt(x, y), g.flip(x, axes=(axis,)), rng.choice([0.25, -math.inf])))
        elif kind == 3:
            values.append(g.cast(g.cast(x, dtype=torch.bfloat16), dtype=torch.float32))
        else:
            values.append(g.apply(rng.choice(["add", "mul", "div", "maximum"]), x, y))
    return g.build(values[-1], g.cast(rng.choice(values), dtype=torch.float16)), args


def sources(segments):
    return [segment.cuda_source for segment in segments]


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(n, marks=pytest.mark.slow) for n in range(10, 200))])
def test_random_graphs_and_layouts_build_the_same_kernels(device, seed):
    graph, args = random_call(seed, device)
    fusion = Fusion("fusion0", graph, device)
    with options(disable=["vectorize"] * (seed % 4 == 3)):
        fusion(*args)
    assert any(sources(fusion.segments))
    repro = loaded(fusion.repro())
    assert format_graph(repro.graph) == format_graph(graph)
    with in_force(repro):
        executable, place = build(repro)
        assert sources(executable.plan_for(first_arguments(repro, place)).kernel_plan.segments) == sources(
            fusion.segments
        )
    assert sources(kernel_plan_of(repro).segments) == sources(fusion.segments)
    repro.check()


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*.repro")), ids=lambda path: path.stem)
def test_scripts_of_every_format_still_run(sample, capsys):
    """Never edit a sample. If one fails, the release would break the repros that users hold."""
    assert repros_in(sample.read_text()) == [sample.read_text()]
    runpy.run_path(str(sample), run_name="__main__")
    assert "PASS" in capsys.readouterr().out


def test_the_repro_in_the_docs_runs():
    (text,) = repros_in((ROOT / "docs" / "reporting-a-crash.md").read_text())
    loaded(text).check()


def test_the_current_format_has_samples():
    assert any(f"format={FORMAT}," in sample.read_text() for sample in SAMPLES.glob("*.repro"))


def test_a_schedule_that_this_release_lacks_gives_way_to_the_default(capsys):
    replace(loaded(script()), overrides={0: {"a_field_of_old": 3}}).check()
    assert "Using the default schedule" in capsys.readouterr().out


def test_a_script_that_cannot_run_says_why():
    with pytest.raises(ValueError, match="upgrade"):
        loaded(script().replace(f"format={FORMAT}", f"format={FORMAT + 1}, unheard_of=1"))
    with pytest.raises(FusionError, match="argument 0"):
        replace(loaded(script()), args=[Input((9,), (1,), torch.float32)]).check()
