"""The path to a GPU, as far as it can be followed without one; and the messages when a part of it is missing."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from thunder_fuser.codegen.kernel_plan import ByAddress, Launch
from thunder_fuser.runtime import devices, launcher, torch_calls
from thunder_fuser.runtime.cuda import cards, driver, nvrtc
from thunder_fuser.runtime.emulator import host_compiler
from thunder_fuser.runtime.errors import FusionError
from thunder_fuser.scheduling.target import H100

from .support import HELPERS, adding, buffer_like, kernel, launch, pretend_card, segment

HERE = Path(__file__).parent
without_driver = pytest.mark.skipif(driver.version() is not None, reason="needs a machine with no NVIDIA driver")


@without_driver
def test_against_a_fake_driver(tmp_path):
    build = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", HERE / "fake_driver.cpp", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run([*host_compiler.command(), *build], check=True)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", HERE / "on_fake_driver.py"],
        env={**os.environ, "LD_LIBRARY_PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_launcher_enters_its_device_and_takes_that_stream(monkeypatch):
    active, seen = [0], []

    @contextlib.contextmanager
    def entered(index):
        active.append(index)
        yield
        active.pop()

    x = torch.ones(4)
    monkeypatch.setattr(torch.cuda, "device", entered)
    monkeypatch.setattr(torch_calls, "device_getter", lambda: lambda: active[-1])
    monkeypatch.setattr(torch_calls, "stream_getter", lambda: lambda index: 70 + index)
    monkeypatch.setattr(torch_calls, "allocator", lambda device: lambda *sizes: seen.append(active[-1]) or x)
    out = buffer_like("out", x)
    work = segment("", [Launch("k", 1, 1, 0, 1, (ByAddress(out, True),))], [out])
    run = launcher.build_segment_launcher(work, [lambda *values: seen.append(values)], torch.device("cuda", 1))
    assert run(({}, {}))[out] is x
    assert seen == [1, (71, x.data_ptr())] and active == [0]


def test_the_private_functions_of_torch_are_there():
    paths = ["_dynamo.guards.TensorGuards", "_dynamo.guards._empty_strided_cpu", "_DisableTorchDispatch"]
    if torch.version.cuda:
        paths += ["_dynamo.guards._empty_strided_cuda", "_cuda_getCurrentRawStream", "_cuda_getDevice"]
    assert [path for path in paths if torch_calls._private(path) is None] == []
    known = torch_calls.TensorMatcher()
    known.learn(torch.ones(2, 3))
    assert known.match(torch.zeros(2, 3)) and not known.match(torch.zeros(3, 2).t())


@without_driver
def test_a_missing_driver():
    with pytest.raises(FusionError, match=r"driver is missing.*Install"):
        adding("cuda:0")(None, None)


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(driver, "start", lambda: None)
    monkeypatch.setattr(cards, "_cluster_limit", lambda card, index: 8)
    return pretend_card(monkeypatch, H100)


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_a_card_is_described_from_properties_that_torch_has(card):
    assert devices.describe("cuda:0") == H100
    assert [name for name in vars(card) if not hasattr(torch._C._CudaDeviceProperties, name)] == []


def test_a_card_that_is_too_old(card):
    card.name, card.major, card.minor = "Tesla T4", 7, 5
    with pytest.raises(FusionError, match=r"Tesla T4 is too old: it is sm_75.*needs sm_80.*newer card"):
        devices.describe("cuda:0")


def test_a_card_that_is_too_new():
    with pytest.raises(FusionError, match=r"cannot compile for sm_990\. Install"):
        nvrtc.compile_source("", 990)


KNOWN_TO_NVRTC_12_8 = [75, 80, 86, 87, 89, 90, 100, 101, 120]


@pytest.mark.parametrize(("card", "binary"), [(103, 100), (121, 120), (101, 101), (89, 89), (88, 86), (110, None)])
def test_a_card_that_nvrtc_does_not_know_gets_code_that_runs_on_it(card, binary, monkeypatch):
    monkeypatch.setattr(nvrtc, "_supported_archs", lambda: KNOWN_TO_NVRTC_12_8)
    monkeypatch.setattr(nvrtc, "_compile", lambda source, file_name, flags: flags)
    if binary:
        assert f"--gpu-architecture=sm_{binary}" in nvrtc.compile_source("", card)
    else:
        with pytest.raises(FusionError, match=f"cannot compile for sm_{card}"):
            nvrtc.compile_source("", card)


def test_a_missing_nvrtc(monkeypatch, tmp_path):
    monkeypatch.setattr(nvrtc, "_library", nvrtc._library.__wrapped__)
    monkeypatch.setattr(nvrtc, "_candidates", lambda majors: [tmp_path / "libnvrtc.so.13"])
    assert nvrtc.version() is None
    with pytest.raises(FusionError, match=r"NVRTC .* was not found.*pip install"):
        nvrtc.compile_source("", 90)


@pytest.mark.parametrize("compiler", ["", "no-such-compiler"])
def test_a_missing_host_compiler(compiler, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(FusionError, match=r"needs a C\+\+ compiler.*Install g\+\+"):
        launch(HELPERS + kernel("never_built", ""), "never_built", torch.ones(4))


def test_a_compile_error_shows_the_compilers_words(device):
    source = HELPERS + kernel("k", "no_such_function();")
    with pytest.raises(FusionError, match=r"(?s)failed to compile.*no_such_function"):
        launch(source, "k", torch.ones(4, device=device))
    with pytest.raises(FusionError, match=r"(?s)NVRTC failed to compile.*no_such_function"):
        nvrtc.compile_source(source, 90)


def test_out_of_memory_is_torchs_own_error_and_the_next_call_works(device):
    source, x = HELPERS + kernel("k", "put(out0 + threadIdx.x, 1);"), torch.zeros(64, device=device)
    with pytest.raises(RuntimeError, match=r"out of memory|allocate memory") as caught:
        launch(source, "k", x, shape=(2**50,))
    assert type(caught.value) is (torch.OutOfMemoryError if device == "cuda" else RuntimeError)
    assert launch(source, "k", x).all()
