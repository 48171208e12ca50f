"""Run by test_driver.py, in a process whose libcuda.so.1 is fake_driver.cpp."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from thunder_fuser.codegen.program import Buffer, ByValue, Constant, Launch, Pointer
from thunder_fuser.runtime import driver
from thunder_fuser.runtime.errors import FusionError

CUBIN = b"\x7fELF\0"
ADDRESS, STREAM = 0x7F12_3456_7800, 0x5555_1234_5670
fake = ctypes.CDLL("libcuda.so.1")
fake.fake_last_launch.restype = ctypes.POINTER(ctypes.c_double)


def bound(module, shared=0, name="k"):
    real, whole = Buffer("a", (), (), torch.float16), Buffer("b", (), (), torch.int8)
    parameters = (Pointer(real, True), Constant(-7, torch.int32), ByValue(real), ByValue(whole))
    return module.bind(Launch(name, 2**31 - 1, 128, shared, 1, parameters))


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


def test_out_of_memory_is_torchs_error_after_one_more_try():
    switch("fake_loads_to_fail", 3)
    with pytest.raises(torch.OutOfMemoryError):
        driver.Module(CUBIN, 0)
    assert launched(bound(driver.Module(CUBIN, 0)))[6] == 0.5


def test_each_failure_is_named():
    with pytest.raises(FusionError, match=r"cuModuleLoadData failed with CUDA_ERROR_INVALID_IMAGE.*Update the"):
        driver.Module(b"junk", 0)
    with pytest.raises(FusionError, match="cuModuleGetFunction failed with CUDA_ERROR_NOT_FOUND: a fake fault"):
        bound(driver.Module(CUBIN, 0), name="other")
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
