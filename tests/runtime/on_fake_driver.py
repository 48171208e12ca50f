"""Run by test_driver.py, in a process whose libcuda.so.1 is fake_driver.cpp."""

import ctypes
import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from thunder_fuser import source
from thunder_fuser.codegen.kernel_plan import Buffer, ByAddress, ByValue, Constant, Launch
from thunder_fuser.debug_options import current, options
from thunder_fuser.runtime import devices, kernels, plan_cache, planner
from thunder_fuser.runtime.cuda import cards, driver, nvrtc
from thunder_fuser.runtime.errors import FusionError
from thunder_fuser.runtime.executable import Executable
from thunder_fuser.scheduling.arguments import ArgumentLayout
from thunder_fuser.scheduling.target import H100

from ..compiler import patterns
from ..compiler.support import graph_of
from .support import B200, pretend_card

CUBIN = b"\x7fELF\0"
ADDRESS, STREAM = 0x7F12_3456_7800, 0x5555_1234_5670
fake = ctypes.CDLL("libcuda.so.1")
fake.fake_last_launch.restype = ctypes.POINTER(ctypes.c_double)


def bound(module, shared=0, name="k", cluster=1):
    real, whole = Buffer("a", (), (), torch.float16), Buffer("b", (), (), torch.int8)
    parameters = (ByAddress(real, True), Constant(-7, torch.int32), ByValue(real), ByValue(whole))
    return module.bind(Launch(name, 2**31 - 1, 128, shared, cluster, parameters))


def launched(kernel, number=0.5):
    kernel(STREAM, ADDRESS, number, -3)
    return fake.fake_last_launch()[:8]


def switch(name, value):
    ctypes.c_int.in_dll(fake, name).value = value


def context():
    found = ctypes.c_void_p()
    fake.cuCtxGetCurrent(ctypes.byref(found))
    return found.value


def test_version():
    assert driver.version() == "13.2"


def test_a_launch_arrives_whole():
    assert launched(bound(driver.Module(CUBIN, 0))) == [2**31 - 1, 128, 0, STREAM, ADDRESS, -7, 0.5, -3]


def test_the_shared_memory_limit_only_grows():
    module = driver.Module(CUBIN, 0)
    kernels = {size: bound(module, size) for size in (1024, 200_000, 60_000)}
    assert [launched(kernel)[2] for kernel in kernels.values()] == list(kernels)


def test_another_device_leaves_the_context_as_it_was():
    driver.Module(CUBIN, 0)
    assert launched(bound(driver.Module(CUBIN, 1)))[6] == 0.5
    assert context() == 100


def test_threads_with_no_context_keep_their_own_parameters():
    kernel = bound(driver.Module(CUBIN, 0))
    with ThreadPoolExecutor(4) as pool:
        seen = pool.map(lambda number: ({launched(kernel, number)[6] for _ in range(2000)}, context()), range(4))
    assert list(seen) == [({number}, 100) for number in range(4)]


def test_loading_under_capture():
    switch("fake_capturing", 1)
    assert launched(bound(driver.Module(CUBIN, 0)))[6] == 0.5
    assert fake.fake_capture_mode() == 0


@pytest.mark.parametrize(
    "name",
    ["ModuleLoadData", "ModuleGetFunction", "FuncSetAttribute", "OccupancyMaxPotentialClusterSize", "LaunchKernel"],
)
def test_out_of_memory_is_torchs_error_after_one_more_try(name, monkeypatch):
    def load_and_launch():
        module = driver.Module(CUBIN, 0)
        module.largest_cluster(Launch("k", 8, 32, 0, 1, ()))
        return launched(bound(module, shared=100_000), len(name))

    emptied = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(name))
    (ctypes.c_char * 64).in_dll(fake, "fake_short_of_memory").value = f"cu{name}".encode()
    switch("fake_failures", 3)
    with pytest.raises(torch.OutOfMemoryError):
        load_and_launch()
    assert load_and_launch()[6] == len(name) and len(emptied) == 2


def test_each_failure_is_named():
    with pytest.raises(FusionError, match=r"cuModuleLoadData failed with CUDA_ERROR_INVALID_IMAGE.*Update the"):
        driver.Module(b"junk", 0)
    with pytest.raises(FusionError, match="cuModuleGetFunction failed with CUDA_ERROR_NOT_FOUND: a fake fault"):
        bound(driver.Module(CUBIN, 0), name="absent")
    switch("fake_launch_status", 700)
    with pytest.raises(FusionError, match=r"launch of k .*CUDA_ERROR_ILLEGAL_ADDRESS.*earlier work"):
        launched(bound(driver.Module(CUBIN, 0)))
    switch("fake_launch_status", 0)


def test_a_forked_child_is_told_to_spawn():
    driver.start()
    if not (child := os.fork()):
        try:
            driver.Module(CUBIN, 0)
        except FusionError as error:
            os._exit(0 if "'spawn'" in str(error) else 2)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.fixture
def install(monkeypatch, tmp_path):
    """A function that makes a card the present one, with the driver's answer for its largest cluster."""
    monkeypatch.setenv("THUNDER_FUSER_CACHE_DIR", str(tmp_path))

    def install(card, largest_cluster=8):
        pretend_card(monkeypatch, card)
        switch("fake_largest_cluster", largest_cluster)
        cards._cluster_limit.cache_clear()
        plan_cache.clear()

    return install


def planned(build, *shapes, device="cuda:0", **keywords):
    """A plan with its kernels compiled and loaded. Shapes with one axis of 8192 are float32 statistics."""
    args = [torch.empty(s, dtype=torch.float32 if s == (8192,) else torch.bfloat16, device="meta") for s in shapes]
    layouts = tuple(ArgumentLayout(arg.stride()) for arg in args)
    return Executable(graph_of(build, args), device, **keywords)._shared_plan(layouts, args, current())


@pytest.mark.parametrize(("answer", "limit"), [(16, 8), (8, 8), (7, 4), (2, 2), (1, 1), (0, 1)])
def test_the_driver_is_asked_once_for_the_largest_cluster(answer, limit, install):
    install(H100, answer)
    assert devices.describe("cuda:1") == dataclasses.replace(H100, cluster_limit=limit)
    switch("fake_largest_cluster", -1)
    assert devices.describe("cuda:1").max_cluster == limit


def test_a_plan_keeps_within_the_largest_cluster(install):
    install(H100, 4)
    assert planned(patterns.softmax(1), (64, 128256)).kernel_plan.segments[0].launches[0].cluster == 4


def test_each_device_has_its_own_plan(install):
    install(H100)
    first, second, again = (planned(patterns.bias_tanh, (64, 512), (512,), device=f"cuda:{n}") for n in (0, 1, 0))
    assert first is again and second.device == torch.device("cuda:1")


def test_a_driver_that_cannot_say_gets_no_clusters(install):
    install(H100, -1)
    with pytest.warns(UserWarning, match="no clusters.*CUDA_ERROR_NOT_SUPPORTED"):
        assert devices.describe("cuda:0").max_cluster == 1


@pytest.mark.parametrize(
    ("status", "cluster", "advised"), [(912, 8, True), (701, 8, True), (701, 1, False), (700, 8, False)]
)
def test_a_refused_cluster_names_the_way_out(status, cluster, advised):
    switch("fake_launch_status", status)
    with pytest.raises(FusionError) as caught:
        launched(bound(driver.Module(CUBIN, 0), cluster=cluster))
    switch("fake_launch_status", 0)
    assert ("THUNDER_FUSER_DISABLE=clusters" in str(caught.value)) == advised


def norm_backward(columns, **keywords):
    matrix = 8192, columns
    return planned(patterns.layer_norm_backward, matrix, matrix, (8192,), (8192,), (columns,), **keywords)


def resources(plan):
    (used,) = kernels.register_usage(plan.kernel_plan.segments, plan.device, plan.target, plan.options)
    return used


needs_blackwell = pytest.mark.skipif(B200.arch not in nvrtc._supported_archs(), reason="needs NVRTC 12.8")


@needs_blackwell
@pytest.mark.parametrize("columns", [384, 768])
def test_a_kernel_that_spills_is_rescheduled_with_blocks_that_are_all_resident(columns, install):
    install(B200)
    plan, default = norm_backward(columns), norm_backward(columns, overrides={0: {}})
    assert resources(default).spill_bytes and not resources(plan).spill_bytes
    (segment,) = plan.kernel_plan.segments
    launch, resident = segment.launches[0], segment.schedule["resident"]
    assert f"__launch_bounds__({launch.block}, {resident})" in segment.cuda_source
    assert launch.block * resident == 384 and launch.grid <= resident * B200.sms
    assert resident * launch.block * resources(plan).registers <= B200.registers_per_sm
    assert resident * (launch.shared_bytes + 1024) <= B200.shared_per_sm
    assert norm_backward(columns) is plan  # An equal fusion shares the remedy.
    # A repro records these overrides.
    assert norm_backward(columns, overrides=plan.overrides).kernel_plan.segments[0].cuda_source == segment.cuda_source


@needs_blackwell
def test_a_second_process_has_the_remedy_without_planning_or_nvrtc(install, monkeypatch):
    def in_a_new_process():
        install(B200)
        monkeypatch.setattr(source, "_is_patched", False)
        monkeypatch.setattr(kernels, "_modules", type(kernels._modules)())
        return norm_backward(384)

    first = in_a_new_process()
    monkeypatch.setattr(nvrtc, "_compile", lambda *_: pytest.fail("NVRTC ran"))
    monkeypatch.setattr(planner, "compile_graph", lambda *_: pytest.fail("a fusion was planned"))
    second = in_a_new_process()
    assert second is not first and second.overrides == first.overrides != {}
    assert not resources(second).spill_bytes


@needs_blackwell
def test_a_kernel_that_does_not_spill_is_compiled_once(install, monkeypatch):
    install(B200)
    devices.describe("cuda:0")
    sources, real = [], nvrtc._compile
    monkeypatch.setattr(nvrtc, "_compile", lambda source, *rest: sources.append(source) or real(source, *rest))
    with options(disable="disk_cache"):
        plan = planned(patterns.bias_tanh, (64, 512), (512,))
    assert plan.overrides == {} and sources == [plan.kernel_plan.segments[0].cuda_source]


@needs_blackwell
@pytest.mark.parametrize(
    ("card", "target", "spills_below", "bound"),
    [(B200, None, 40, 6), (B200, None, 48, 5), (B200, None, 255, None), (H100, None, 40, 6), (B200, H100, 40, None)],
)
def test_a_kernel_with_no_bound_gets_one_if_that_ends_its_spills(
    card, target, spills_below, bound, install, monkeypatch
):
    """ptxas is made up here, since which of these kernels spill changes with its version."""

    def report(segments, *_):
        limits = [65536 // 256 // segment.schedule.get("blocks_per_sm", 8) // 8 * 8 for segment in segments]
        return [nvrtc.RegisterUsage(limit, 32 * (limit < spills_below)) for limit in limits]

    install(card)
    monkeypatch.setattr(kernels, "register_usage", report)
    (segment,) = planned(lambda g, x: g.sum_exp(g.wide(x), axes=[1]), (4096, 32000), target=target).kernel_plan.segments
    assert (f"__launch_bounds__(256, {bound})" if bound else "__launch_bounds__(256)") in segment.cuda_source
