"""A repro that cannot be run has not failed: the status is 2, and there is nothing to minify."""

import pytest
import torch

from thunder_fuser.cli import main
from thunder_fuser.diagnostics import replay
from thunder_fuser.runtime.cuda import driver, nvrtc
from thunder_fuser.runtime.emulator import host_compiler
from thunder_fuser.runtime.errors import FusionError, SetupError

from .support import SAMPLES, loaded, script

# Recorded on the CPU, so it runs in the emulator on any machine.
TEXT = (SAMPLES / "format1_saved_inputs.repro").read_text()
DATA = (SAMPLES / "format1_saved_inputs.npz").read_bytes()


@pytest.mark.parametrize(
    ("command", "text", "data", "cause"),
    [
        ("run", TEXT, None, "r.npz is missing"),
        ("run", TEXT, DATA[:-30], "r.npz is damaged"),
        ("run", TEXT.replace("format=1", "format=99"), DATA, "has format 99"),
        ("run", TEXT, DATA, "needs a C++ compiler"),
        ("minify -o small.py", TEXT, DATA, "needs a C++ compiler"),
    ],
    ids=["no data", "cut data", "later format", "no compiler", "minify with no compiler"],
)
def test_the_status_is_2(command, text, data, cause, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    if "compiler" in cause:
        monkeypatch.setenv("CXX", "nope++")
    (tmp_path / "r.py").write_text(text)
    if data:
        (tmp_path / "r.npz").write_bytes(data)
    assert main([*command.split(), "r.py"]) == 2
    out, err = capfd.readouterr()
    assert cause in err and "Traceback" not in err and "Result" not in out and not list(tmp_path.glob("small*"))


@pytest.mark.parametrize("compiler", ["false", "g++ --no-such-flag", "'g++"])
def test_a_compiler_that_builds_nothing_is_not_the_kernels_fault(compiler, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(SetupError, match="CXX"):
        host_compiler.build({"k.cpp": "int k;"}, (), cached=False)


@pytest.mark.parametrize("source", ["not C++", "extern int absent; int *k = &absent;"])
def test_a_kernel_that_does_not_compile_or_link_is_at_fault(source):
    with pytest.raises(FusionError) as raised:
        host_compiler.load(host_compiler.build({"k.cpp": source}, (), cached=False))
    assert not isinstance(raised.value, SetupError)


@pytest.mark.parametrize(("version", "cause"), [(None, "NVRTC"), ("13.0", "no driver")])
def test_a_gpu_without_nvrtc_or_a_driver(version, cause, monkeypatch):
    def start():
        raise FusionError("no driver")

    monkeypatch.setattr(replay, "_emulation_reason", lambda _: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(nvrtc, "version", lambda: version)
    monkeypatch.setattr(driver, "start", start)
    with pytest.raises(SetupError, match=cause):
        loaded(script()).check()


def test_a_repro_recorded_on_the_cpu_stays_in_the_emulator_beside_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    recorded = loaded(TEXT, "r.py")
    with replay.in_force(recorded):
        assert replay.build(recorded)[1].type == "cpu"
    assert "since it was recorded there" in capsys.readouterr().out
