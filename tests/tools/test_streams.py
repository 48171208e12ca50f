"""Commands and jobs whose standard streams are closed, broken, full or ASCII."""

import errno
import os
import subprocess
import sys

import pytest
import torch

from thunder_fuser.diagnostics import debug_call
from thunder_fuser.diagnostics.script_text import is_unedited

from .support import loaded, plant_in_subprocesses, repros_in, script
from .test_fusion import fused

REPRO = script()
EDITED = REPRO.replace("x.sin()", "caf\u00e9.sin()  # \u6f22")
ASCII = {
    "locale": {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
    "streams": {"PYTHONIOENCODING": "ascii"},
}
COMMAND = "-m", "thunder_fuser"
BROKEN_PIPE = "a pipe with no reader"
# Each way to lose the output, with a command's status and its message.
NO_OUTPUT = {">&-": (2, "standard output is closed"), ">/dev/full": (2, "No space left"), BROKEN_PIPE: (141, "")}


@pytest.fixture(autouse=True)
def in_a_folder_with_a_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    (tmp_path / "plain.log").write_text(REPRO)
    (tmp_path / "edited.log").write_text(EDITED, encoding="utf-8")


def python(*args, redirect="", **environment):
    """The status, the output and the messages of Python, run by a shell with this redirection."""
    reader, writer = os.pipe()
    os.close(reader)
    redirect, stdout = ("", writer) if redirect == BROKEN_PIPE else (redirect, subprocess.PIPE)
    command = ["sh", "-c", f'exec "$@" {redirect}', "sh", sys.executable, *args]
    done = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, env=os.environ | environment, timeout=300)
    os.close(writer)
    return done.returncode, done.stdout, done.stderr.decode(errors="replace")


QUICK = ["extract plain.log", "--help"]
SLOW = ["extract plain.log --all out", "options", "run plain.log", "explain plain.log", "doctor"]


@pytest.mark.parametrize("redirect", NO_OUTPUT)
@pytest.mark.parametrize("command", [*QUICK, *(pytest.param(command, marks=pytest.mark.slow) for command in SLOW)])
def test_a_command_that_cannot_write_has_no_verdict_and_no_traceback(command, redirect):
    status, _, messages = python(*COMMAND, *command.split(), redirect=redirect)
    expected, cause = NO_OUTPUT[redirect]
    assert status == expected and cause in messages and len(messages.splitlines()) == bool(cause)


def test_a_closed_input_matters_only_if_it_is_read():
    status, output, messages = python(*COMMAND, "extract", "-", redirect="<&-")
    assert (status, output) == (2, b"") and messages.startswith("thunder-fuser: standard input is closed")
    assert python(*COMMAND, "extract", "plain.log", redirect="<&-") == (0, REPRO.encode(), "")


@pytest.mark.parametrize("redirect", ["2>&-", "2>/dev/full"])
def test_lost_messages_change_neither_the_output_nor_the_status(redirect):
    assert python(*COMMAND, "extract", "edited.log", redirect=redirect) == (0, EDITED.encode(), "")
    assert python(*COMMAND, "extract", "absent.log", redirect=redirect) == (2, b"", "")
    assert python(*COMMAND, "extract", "--absent", redirect=redirect) == (2, b"", "")


@pytest.mark.slow
@pytest.mark.parametrize("redirect", ["2>&-", "2>/dev/full"])
def test_lost_messages_do_not_change_a_verdict(redirect, tmp_path, monkeypatch):
    plant_in_subprocesses(monkeypatch, "wrong_result")
    (tmp_path / "erf.py").write_text(script(op="erf"))
    status, output, _ = python(*COMMAND, "run", "erf.py", redirect=redirect)
    assert status == 1 and b"Result: MISMATCH" in output


@pytest.mark.parametrize("setting", ASCII)
def test_extract_writes_the_same_bytes_under_ascii(setting):
    assert python(*COMMAND, "extract", "edited.log", **ASCII[setting])[:2] == (0, EDITED.encode())
    status, listed, _ = python(*COMMAND, "extract", "edited.log", "--all", "d\u00e9j\u00e0".encode(), **ASCII[setting])
    with open(listed.strip(), "rb") as written:
        assert status == 0 and written.read() == EDITED.encode()


SHOWING = """if True:
    import os, sys
    from thunder_fuser.runtime import streams
    {}
    for size in (10, 100_000, 10):
        streams.show("x" * size)
    sys.exit(7)
"""


@pytest.mark.parametrize(
    ("redirect", "preamble", "warnings"),
    [
        (BROKEN_PIPE, "", 1),
        (">&- 2>&-", "", 0),
        pytest.param(">&-", "", 1, marks=pytest.mark.slow),
        pytest.param(">/dev/full", "", 1, marks=pytest.mark.slow),
        pytest.param(">/dev/full 2>&1", "", 0, marks=pytest.mark.slow),
        pytest.param("", "sys.stdout.close()", 1, marks=pytest.mark.slow),
        pytest.param("", "os.close(1)", 1, marks=pytest.mark.slow),
    ],
)
def test_a_job_that_cannot_print_warns_once_and_keeps_its_status(redirect, preamble, warnings):
    status, _, messages = python("-W", "error", "-c", SHOWING.format(preamble), redirect=redirect)
    assert (status, len(messages.splitlines()), messages.count("cannot be printed")) == (7, warnings, warnings)


def test_a_job_still_learns_that_its_own_output_is_lost():
    job = SHOWING.format("").replace("sys.exit(7)", "print('loss', flush=True)")
    assert "BrokenPipeError" in python("-c", job, redirect=BROKEN_PIPE)[2]


JOB = """import sys, thunder, torch
from thunder_fuser import fuser_ex

def step(x):
    return x.sin() * 2  # Caf\u00e9

x = torch.ones(8, device="{}")
fast = thunder.jit(step, executors=[fuser_ex], debug_options=thunder.DebugOptions(print_repros=True))
for _ in range(2):
    torch.testing.assert_close(fast(x), step(x))
sys.exit(7)
"""


@pytest.fixture
def job(device, tmp_path, monkeypatch):
    """A training script in a folder with an accent, which `cuda_to_file` prints."""
    (folder := tmp_path / "r\u00e9seau").mkdir()
    (folder / "job.py").write_text(JOB.format(device), encoding="utf-8")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("THUNDER_FUSER_DUMP", "cuda_to_file,launch_params")
    return folder / "job.py"


@pytest.mark.slow
def test_a_job_outlives_a_full_disk(job):
    status, _, messages = python(job, redirect=">/dev/full")
    assert status == 7 and messages.count("cannot be printed") == 1


@pytest.mark.slow
@pytest.mark.parametrize("setting", ASCII)
def test_a_repro_printed_under_ascii_extracts_and_runs(setting, job):
    status, log, messages = python(job, **ASCII[setting])
    assert status == 7 and "cannot be printed" not in messages and b"cuda_to_file ===" in log
    text = repros_in(log.decode("ascii"))[-1]
    assert is_unedited(text) and "Caf\\xe9" in text
    loaded(text).check()


def test_a_full_disk_stops_the_saving_of_repros_and_not_the_job(device, tmp_path, monkeypatch, capsys):
    def full(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(debug_call, "atomically", full)
    x = torch.ones(8, device=device)
    negate = fused(lambda g, x: g.neg(x), x, save_repros=tmp_path)
    assert [negate(x)[0].sum() for _ in range(2)] == [-8, -8]
    assert capsys.readouterr().err.count("save_repros cannot write") == 1
