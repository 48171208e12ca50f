"""Random graphs through the compiler alone, on every kind of card, with every option and with other schedules."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, note

from thunder_fuser import options
from thunder_fuser.compiler import compile_graph
from thunder_fuser.diagnostics.comparing import same
from thunder_fuser.diagnostics.validation import validate
from thunder_fuser.indexing.strides import may_overlap_itself
from thunder_fuser.ir.interpreter import evaluate
from thunder_fuser.ir.printer import format_graph
from thunder_fuser.runtime import emulator
from thunder_fuser.runtime.cuda import nvrtc
from thunder_fuser.runtime.executable import Executable
from thunder_fuser.scheduling.settings import Settings
from thunder_fuser.scheduling.target import A100, H100, TINY

from .budget import salted, shard_examples, shards, step_seeds
from .graphs import RandomGraph
from .tensors import LARGE_SIZES

TARGETS = (H100, A100, TINY, TINY, TINY, replace(TINY, arch=80), replace(H100, sms=1, threads_per_sm=512))
SWITCHES = ("vectorize", "expr_simplify", "resize_scheduler", "approx_math")
MOST_EMULATED_THREADS = 2**18  # A whole block for each short row would take the emulator minutes.


def check_values(seeds, device, note):
    rng = random.Random(f"{seeds[0]} setting")
    made = RandomGraph(seeds, most=rng.choice((200, 2000, 2000, 8000, 30000)))
    graph, args, target = made.graph, made.arguments(device), rng.choice(TARGETS)
    disabled, overrides = [name for name in SWITCHES if rng.random() < 0.08], {}
    disabled += ["atomics"] if rng.random() < 0.25 else []
    if rng.random() < 0.3:
        settings = Settings(**dict.fromkeys(disabled, False))
        for at, segment in enumerate(compile_graph(graph, made.layouts(), target, settings).segments):
            if segment.cuda_source:
                override = rng.choice([*segment.alternatives(), segment.schedule])
                overrides[at] = override | ({"backwards": rng.random() < 0.5} if "backwards" in override else {})
                overrides[at] |= {"lookahead": rng.randrange(3)} if "lookahead" in override else {}
        segments = compile_graph(graph, made.layouts(), target, replace(settings, overrides=overrides)).segments
        threads = sum(launch.grid * launch.block for s in segments if s.cuda_source for launch in s.launches)
        overrides = overrides if device == "cuda" or threads <= MOST_EMULATED_THREADS else {}
    note(f"{format_graph(graph)}\n{made.layouts()}\n{target}\ndisable={disabled} overrides={overrides}")
    expected, _ = evaluate(graph, args, device)
    executable, runs = Executable(graph, device, target=target, overrides=overrides), []
    with options(disable=",".join(disabled)):
        for reverse in (False, True) if device == "cpu" and not graph.updates else (rng.random() < 0.5,):
            with emulator.configured(reverse=reverse):
                runs.append(validate(graph, args, device, executable).outputs)
    check_memory(graph, args, runs[-1], expected)
    if "atomics" in disabled or all(node.attrs.get("ordered", True) for node in graph.nodes):
        assert all(same(*pair).all() for pair in zip(runs[0], runs[-1], strict=True)), "the thread order matters"


def check_memory(graph, args, outputs, expected):
    """Outputs share memory with the same tensors as in eager, and have its strides."""

    def owners(results):
        tensors = [*(arg for arg in args if isinstance(arg, torch.Tensor)), *results]
        addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        return [addresses.index(address) for address, tensor in zip(addresses, tensors, strict=True) if tensor.numel()]

    def strides(tensor):
        return [
            stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()
        ]

    # Where strides leave the order of two axes open, eager lets the arbitrary stride of an axis of size 1 decide it.
    is_open = any(may_overlap_itself(arg.shape, arg.stride()) for arg in args if isinstance(arg, torch.Tensor))
    is_open = is_open or any(node.op == "broadcast" and len(node.shape) > 2 for node in graph.nodes)
    if not (is_open and any(1 in node.shape and len(node.shape) > 2 for node in graph.nodes)):
        assert [strides(output) for output in outputs] == [strides(tensor) for tensor in expected]
    assert owners(outputs) == owners(expected)


def check_plan(seeds, note, *, compiles):
    rng = random.Random(f"{seeds[0]} setting")
    made = RandomGraph(seeds, most=rng.choice((10**6, 10**8, 10**8, 10**10)), sizes=LARGE_SIZES)
    target = rng.choice((H100, A100))
    note(f"{format_graph(made.graph)}\n{made.layouts()}\n{target}")
    for segment in compile_graph(made.graph, made.layouts(), target).segments:
        for launch in segment.launches if segment.cuda_source else ():
            assert 0 < launch.grid < 2**31 and launch.grid % launch.cluster == 0
            assert launch.block <= target.max_threads and launch.cluster <= target.max_cluster
            assert launch.shared_bytes <= target.shared_per_block
        if compiles and segment.cuda_source:
            assert len(nvrtc.compile_source(segment.cuda_source, target.arch).kernels) == len(segment.launches)


@pytest.mark.parametrize(("shard", "count"), shards("FUZZ_GRAPHS", 40))
def test_random_graphs_match_the_interpreter(shard, count, device):
    @shard_examples(shard, count)
    @given(step_seeds)
    def check(seeds):
        check_values(salted(shard, seeds), device, note)

    check()


@pytest.mark.parametrize(("shard", "count"), shards("FUZZ_PLANS", 100))
def test_large_random_graphs_have_a_valid_plan(shard, count):
    @shard_examples(shard, count)
    @given(step_seeds)
    def check(seeds):
        seeds = salted(shard, seeds)
        check_plan(seeds, note, compiles=random.Random(str(seeds)).random() < 0.1)

    check()
