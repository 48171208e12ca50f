"""Processes die with no option set, and `thunder-fuser last` tells of them."""

import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from thunder_fuser.cli import main
from thunder_fuser.runtime import disk_cache
from thunder_fuser.runtime.flight import records

from .support import loaded, plant_in_subprocesses, repros_in

JOB = [sys.executable, str(Path(__file__).with_name("dying.py"))]
COMMAND = f"{sys.executable} -m thunder_fuser"


@pytest.fixture(autouse=True)
def own_records(tmp_path, monkeypatch):
    """The folder of compiled code is shared, since the emulator takes seconds to build itself."""
    shared = disk_cache.make_private(disk_cache.folder())
    monkeypatch.setenv("THUNDER_FUSER_CACHE_DIR", str(tmp_path / "cache"))
    own = disk_cache.make_private(disk_cache.folder())
    for entry in shared.iterdir():
        os.link(entry, own / entry.name)
    monkeypatch.chdir(tmp_path)
    yield
    for entry in own.iterdir():
        os.replace(entry, shared / entry.name)


@pytest.fixture
def in_emulator(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("THUNDER_FUSER_ENABLE", "emulator")


def job(*arguments):
    return subprocess.run([*JOB, *arguments], capture_output=True, text=True, timeout=300)


def last(capfd, *arguments, status=0):
    capfd.readouterr()
    assert main(["last", *arguments]) == status, capfd.readouterr()
    return capfd.readouterr()


def last_piped_to_run():
    return subprocess.run(f"{COMMAND} last | {COMMAND} run", shell=True, capture_output=True, text=True)


@pytest.mark.parametrize("way", ["jit", "backend", pytest.param("thunderfx", marks=pytest.mark.slow)])
def test_a_segfault_leaves_the_repro_of_its_fusion(way, in_emulator, monkeypatch, capfd):
    # A g++ that is being started at the crash holds the record's lock for a moment longer.
    monkeypatch.setenv("THUNDER_FUSER_DISABLE", "parallel_compile")
    plant_in_subprocesses(monkeypatch, "segfault")
    assert job("five_fusions", way).returncode == -signal.SIGSEGV
    out, err = last(capfd)
    assert [out] == repros_in(out) and "g.erf(" in out and "x = x.erf() @ w" in out
    assert "(dying.py) was killed or crashed, inside a call of Fusion1, forward" in err
    if way == "jit":
        again = last_piped_to_run()
        assert again.returncode == 1 and "SIGNAL: SIGSEGV" in again.stdout


def test_a_crash_of_the_compiler_repeats(monkeypatch, capfd):
    plant_in_subprocesses(monkeypatch, "compiler_crash")
    assert job("calls", "sin", "erf", "cos").returncode == -signal.SIGSEGV
    out, err = last(capfd, "--run", status=1)
    assert "while compiling erf_fusion" in err and "1 of 2: sin_fusion, forward: PASS" in err
    assert "2 of 2: erf_fusion, forward: SIGNAL: SIGSEGV" in err and "g.erf(" in out


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core compiles nothing ahead of need")
def test_a_crash_of_the_compiler_ahead_of_need_repeats(monkeypatch, capfd):
    plant_in_subprocesses(monkeypatch, "compiler_crash")
    assert job("five_fusions", "backend").returncode == -signal.SIGSEGV
    out, err = last(capfd, "--run", status=1)
    assert "The first that fails is Fusion1, forward" in err and "g.erf(" in out
    assert "while compiling Fusion1" in err or "Other fusions were being compiled too" in err


@pytest.mark.parametrize("name", ["SIGKILL", pytest.param("abort", marks=pytest.mark.slow)])
def test_a_signal_leaves_the_last_calls_with_their_strides_and_numbers(name, capfd):
    assert job("signalled", name).returncode == -(signal.SIGABRT if name == "abort" else signal.SIGKILL)
    out, err = last(capfd)
    x, scale = (repro := loaded(out)).args
    assert (x.strides, scale) == ((16, 2), 4999.5) and "after a call of cos_fusion" in err
    repro.check()


def test_a_bad_index_is_known_to_need_its_data(device, capfd):
    assert job("bad_index").returncode == 1
    out, err = last(capfd)
    assert ("died of CUDA_ERROR_ASSERT" if device == "cuda" else "died of FusionError") in err
    assert "g.take(" in out and "The values of in1 are unknown" in err and "987654" not in out
    assert ("CUDA graph" in err) == (device == "cuda")
    tried = last(capfd, "--run")
    assert "All 2 pass on made-up data" in tried.err and tried.out == out


def test_a_fault_that_the_program_catches_keeps_its_record(capfd):
    assert job("handled_bad_index").returncode == 1
    assert "g.take(" in last(capfd).out


@pytest.mark.slow
def test_a_crash_comes_before_later_processes_that_may_have_ended_well(in_emulator, capfd):
    jobs = ("signalled", "SIGKILL"), ("pooled",), ("handled_bad_index",)
    assert [job(*each).returncode for each in jobs] == [-signal.SIGKILL, 0, 1]
    out, err = last(capfd)
    assert "g.cos(" in out and "exited after an error" in err


def test_a_call_in_a_range_has_its_own_sizes_and_strides(capfd):
    assert job("resized").returncode == -signal.SIGKILL
    repro = loaded(last(capfd).out)
    x, *numbers = repro.args
    assert (x.shape, x.strides, sorted(numbers)) == ((7, 37), (74, 1), [7, 37]) and repro.graph.template
    repro.check()


@pytest.mark.gpu
def test_an_illegal_address_in_the_second_of_five_fusions(monkeypatch, capfd):
    plant_in_subprocesses(monkeypatch, "segfault")
    assert "illegal" in job("late_fault").stderr
    out, err = last(capfd)
    assert "g.exp(" in out and "died of CUDA_ERROR_ILLEGAL_ADDRESS" in err and "may be an earlier call" in err
    out, err = last(capfd, "--run", status=1)
    assert "g.erf(" in out and "The first that fails is erf_fusion, forward. It was 3 calls before the last" in err


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["jit", "thunderfx", "backend"])
def test_an_illegal_address_through_each_way_in(way, monkeypatch, capfd):
    plant_in_subprocesses(monkeypatch, "segfault")
    assert job("five_fusions", way).returncode
    out, err = last(capfd, "--run", status=1)
    assert "x = x.erf() @ w" in out and "The first that fails is Fusion1" in err
    again = subprocess.run(f"{COMMAND} run", input=out, shell=True, capture_output=True, text=True)
    assert again.returncode == 1 and "illegal" in again.stdout.lower()


def test_of_two_ranks_the_one_that_failed_first_is_chosen(in_emulator, tmp_path, monkeypatch, capfd):
    plant_in_subprocesses(monkeypatch, "segfault")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [subprocess.Popen([*JOB, "rank", str(rank), tmp_path]) for rank in range(2)]
    assert [process.wait(300) for process in ranks] == [1, -signal.SIGSEGV]
    out, err = last(capfd)
    assert "rank 1 of 2" in out and "g.erf(" in out
    assert f"picks one of these:\n  process {ranks[0].pid}, rank 0 (dying.py) died of" in err
    assert "g.cos(" in last(capfd, "--rank", "0").out
    assert len(last(capfd, "--list").out.splitlines()) == 2


def test_a_live_process_is_read_on_request_and_leaves_nothing_at_a_clean_exit(tmp_path, capfd):
    with subprocess.Popen([*JOB, "hanging"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "waiting\n"
        out, err = last(capfd, status=1)
        assert not out and "no process has died" in err and f"process {process.pid} (dying.py) is alive" in err
        assert "g.cos(" in last(capfd, "--pid", str(process.pid)).out
        first, second = map(Path, last(capfd, "--pid", str(process.pid), "--all", "calls").out.splitlines())
        assert first.name < second.name and "g.sin(" in first.read_text() and "g.cos(" in second.read_text()
        (path,) = records.paths()
        assert (stat.S_IMODE(path.stat().st_mode), stat.S_IMODE(path.parent.stat().st_mode)) == (0o600, 0o700)
    assert process.returncode == 0 and not list(records.folder().iterdir())
    assert "A clean exit leaves none" in last(capfd, status=1).err


def test_a_forked_child_has_a_record_of_its_own(in_emulator, capfd):
    done = job("forking")
    assert done.returncode == -signal.SIGKILL and not done.stderr and len(records.paths()) == 2
    assert loaded(last(capfd, "--pid", done.stdout.strip()).out).args[1] == 7.5
    written = last(capfd, "--all", "parent").out.splitlines()
    assert [loaded(Path(path).read_text()).args[1] for path in written] == [1.0, 2.0]


def test_threads_share_one_record(capfd):
    assert not job("threads").stderr
    (record,) = map(records.read, records.paths())
    assert [call.number for call in record.calls] == list(range(1, 5 * 301 + 1))
    assert not record.is_torn and all(call.has_returned for call in record.calls)
    assert len(last(capfd, "--all", "calls").out.splitlines()) == 5


@pytest.mark.parametrize("cause", ["full", pytest.param("no folder", marks=pytest.mark.slow)])
def test_a_folder_that_cannot_be_written_costs_one_warning(cause):
    if cause == "no folder":  # Permissions would not stop root.
        records.folder().touch()
    done = job("unwritable", cause)
    assert done.stdout == "right\n" and len(done.stderr.splitlines()) == 1 and "flight record" in done.stderr
    assert not records.paths()


def test_turned_off_it_writes_nothing(monkeypatch):
    monkeypatch.setenv("THUNDER_FUSER_DISABLE", "flight_recorder")
    assert job("signalled", "SIGKILL").returncode == -signal.SIGKILL
    assert not records.folder().exists()
