"""Streams, threads, graphs and devices: what only a real driver can confirm."""

import os
import threading
import timeit

import pytest
import torch

from thunder_fuser.debug_options import options
from thunder_fuser.runtime import devices
from thunder_fuser.runtime.cuda import cards, driver, nvrtc
from thunder_fuser.runtime.errors import FusionError
from thunder_fuser.scheduling.target import H100

from .support import HELPERS, accumulating, adding, kernel, launch

pytestmark = pytest.mark.gpu


@pytest.fixture
def x():
    return torch.randn(8, 8, device="cuda")


def test_versions_and_card():
    assert nvrtc.version().split(".")[0] == torch.version.cuda.split(".")[0] and float(driver.version()) >= 12
    card = devices.describe("cuda")
    assert divmod(card.arch, 10) == torch.cuda.get_device_capability()
    assert 48 * 1024 < card.shared_per_block <= card.shared_per_sm


@pytest.mark.filterwarnings("error:thunder_fuser will use no clusters")
def test_the_largest_cluster_is_asked_for_and_can_be_launched(x):
    cards._cluster_limit.cache_clear()
    card = devices.describe("cuda")
    if card.arch < 90:
        pytest.skip("needs clusters")
    if card.name == H100.name:
        assert card == H100
    blocks = card.max_cluster
    body = "if (threadIdx.x == 0) put(out0 + blockIdx.x, blockIdx.x);"
    source = HELPERS + kernel("k", body, attributes=f"__cluster_dims__({blocks}, 1, 1)")
    sizes = {"grid": blocks, "cluster": blocks, "block": 1024, "shared": card.shared_per_block}
    assert launch(source, "k", x, shape=(blocks,), **sizes).tolist() == list(range(blocks))


def test_all_the_shared_memory_of_a_block(x):
    size = devices.describe("cuda").shared_per_block
    body = f"""float* last = (float*)(shared_memory() + {size}) - 64;
        last[threadIdx.x] = get(in0 + threadIdx.x); sync_block(); put(out0 + threadIdx.x, last[63 - threadIdx.x]);"""
    assert torch.equal(launch(HELPERS + kernel("k", body), "k", x, shared=size), x.flip(0, 1))


def test_a_launch_waits_for_the_current_stream_alone(x):
    add, side = adding("cuda"), torch.cuda.Stream()
    add(x, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        x.fill_(3)
        (result,) = add(x, x)
    side.synchronize()
    assert result.unique().tolist() == [6]


@pytest.mark.parametrize("warm", [True, False])
def test_a_thread_that_has_no_context(warm, x):
    accumulate, y, expected = accumulating("cuda:0"), torch.ones_like(x), x + 1
    if warm:
        accumulate(x.clone(), y)
    with options(disable="" if warm else "kernel_reuse"):
        thread = threading.Thread(target=accumulate, args=[x, y])
        thread.start()
        thread.join()
    assert torch.equal(x, expected)


@pytest.mark.parametrize("warm", [True, False])
def test_graph_capture(warm, x):
    add, graph = adding("cuda"), torch.cuda.CUDAGraph()
    if warm:
        add(x, x)
    else:
        cards._cluster_limit.cache_clear()
    first_call = {"disable": "kernel_reuse", "enable": "autotune", "dump": "perf"}
    with options(**({} if warm else first_call)), torch.cuda.graph(graph):
        (result,) = add(*add(x, x), x)
    for value in (1, 2):
        x.fill_(value)
        graph.replay()
        assert result.unique().tolist() == [3 * value]


def test_a_shared_plan_serves_a_captured_graph_and_another_stream(x):
    captured, direct, graph, side = adding("cuda"), adding("cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    y = x + 1
    direct(y, y)
    with torch.cuda.graph(graph):
        (replayed,) = captured(x, x)
    with torch.cuda.stream(side):
        (result,) = direct(y, y)
    graph.replay()
    torch.cuda.synchronize()
    assert captured.last_plan is direct.last_plan
    assert torch.equal(replayed, x + x) and torch.equal(result, y + y)


def test_a_device_other_than_the_current_one(x):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    far = x.to("cuda:1")
    (result,) = adding("cuda:1")(far, far)
    assert result.device == far.device and torch.equal(result, far + far) and torch.cuda.current_device() == 0


def test_a_cpu_tensor_is_refused(x):
    with pytest.raises(FusionError, match="argument 1 is on cpu"):
        adding("cuda")(x, x.cpu())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_told_to_spawn(x):
    add = adding("cuda")
    add(x, x)
    if not (child := os.fork()):
        try:
            add(x, x)
        except FusionError as error:
            os._exit(0 if "'spawn'" in str(error) else 2)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.slow
def test_host_time_of_a_call(x):
    add, y = adding("cuda"), x.clone()
    ours, eager = (min(timeit.repeat(call, number=500, repeat=20)) / 500 for call in (lambda: add(x, y), lambda: x + y))
    print(f"host time: {ours * 1e6:.2f} microseconds, and {eager * 1e6:.2f} in eager")
    assert ours <= 1.3 * eager
