"""Runs repros in other processes, and says how each ended."""

from __future__ import annotations

import ast
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..debug_options import DUMP, ENABLE
from ..diagnostics.script_text import BEGIN
from ..repro import Input, Repro
from ..runtime.cuda.toolkit import find_tool
from . import UsageError, files

_WORKER = [sys.executable, str(Path(__file__).with_name("worker.py"))]
_SANITIZER_STATUS = 86
# What changes in a message as a repro shrinks: paths, addresses, numbers, and the names of kernels and values.
_INCIDENTAL = re.compile(r"\S*/\S*|\S*\d\S*")


@dataclass(frozen=True)
class Outcome:
    kind: str  # pass, mismatch, exception, signal, hang or sanitizer.
    detail: str = ""

    @property
    def signature(self) -> tuple[str, str]:
        """Equal for two runs that failed in the same way."""
        if self.kind != "exception":
            return self.kind, self.detail if self.kind == "signal" else ""
        # A compiler's first complaint tells one compile error from another, which the first line would not.
        complaint = re.search(r"\berror(?: #\S+)?: (.*)", self.detail)
        cause = complaint[1] if complaint else self.detail.partition("\n")[0]
        return self.detail.partition(":")[0], " ".join(_INCIDENTAL.sub("", cause).split())

    def __str__(self) -> str:
        return self.kind.upper() + (f": {self.detail}" if self.detail else "")


def read_script(path: Path) -> str:
    """The text of a file that must be one repro, and not the log around one."""
    text = path.read_bytes().decode("utf-8-sig", errors="replace")
    extract = f"thunder-fuser extract {files.quoted(path)}"
    last = f"{extract} > {files.unused('repro', '.py')}"
    # Parsing alone would not catch this, since a log of nothing but repros is valid Python.
    if (count := max(text.count(BEGIN), len(re.findall(r"^repro = Repro\(", text, re.MULTILINE)))) > 1:
        every = f"{extract} --all {files.unused('repros')}"
        raise UsageError(f"{path} holds {count} repros. Take out the last one, or all of them:\n  {last}\n  {every}")
    advice = f"If it is a log or a message, take the repro out first: {last}"
    try:
        ast.parse(text)
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{path} is not a Python script ({error}). {advice}") from None
    if "Repro(" not in text:
        raise UsageError(f"{path} holds no repro. {advice}")
    return text


def load(path: Path) -> Repro:
    """Runs the script as a module, which describes the fusion but neither compiles nor launches it."""
    read_script(path)
    try:
        repro = runpy.run_path(str(path.resolve()), run_name="repro").get("repro")
    except Exception as error:
        raise UsageError(f"{path} does not load: {type(error).__name__}: {error}") from None
    if not isinstance(repro, Repro):
        raise UsageError(f"{path} leaves no Repro in the variable `repro`")
    for position, (node, arg) in enumerate(zip(repro.graph.inputs, repro.args, strict=True)):
        described = (tuple(arg.shape), len(arg.strides), arg.dtype) if isinstance(arg, Input) else None
        if node.op == "input" and described != (node.shape, len(node.shape), node.dtype):
            expected = f"{node.dtype} of shape {node.shape}, with a stride for each axis"
            raise UsageError(f"in {path}, `args` has {arg} for in{position}, which is {expected}")
    return repro


def run(script: Path, timeout: float, *, sanitizer: str | None = None, bench: bool = False) -> Outcome:
    """Runs `script` in a new process that shares our output. `sanitizer` is a tool of compute-sanitizer."""
    if "repro.main()" not in read_script(script):  # It would exit 0 having checked nothing.
        raise UsageError(f"{script} never calls repro.main(), so it would check nothing. Is its end cut off?")
    wrapper, environment = _sanitized(sanitizer) if sanitizer else ([], {})
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [*wrapper, *_WORKER, "once", str(script.resolve()), str(result)]
        if bench:
            command.append("bench")
        status = wait_for(command, timeout, env=os.environ | environment)
        if sanitizer and status == _SANITIZER_STATUS:
            return Outcome("sanitizer", f"{sanitizer} found the errors above")
        return _outcome(status, result, timeout)


def _sanitized(tool: str) -> tuple[list[str], dict[str, str]]:
    if not torch.cuda.is_available():
        raise UsageError("--sanitize needs a GPU. Without it the repro runs in the emulator, which checks bounds too.")
    if (program := find_tool("compute-sanitizer")) is None:
        raise UsageError("compute-sanitizer was not found. It comes with the CUDA toolkit; put it on PATH.")
    environment = {
        ENABLE: os.environ.get(ENABLE, "") + ",kernel_lineinfo",
        DUMP: os.environ.get(DUMP, "") + ",cuda_to_file",
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",  # The sanitizer misses overruns within a block of torch's pool.
    }
    flags = ["--tool", tool, "--error-exitcode", str(_SANITIZER_STATUS), "--print-limit", "10"]
    return [program, *flags, "--report-api-errors", "no"], environment


def wait_for(command: str | Sequence[str], timeout: float, **settings: Any) -> int | None:
    """The command's exit status, or None if it ran out of time and was killed with its children."""
    with subprocess.Popen(command, start_new_session=True, **settings) as process:
        try:
            return process.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def _outcome(status: int | None, result: Path, timeout: float) -> Outcome:
    if status is None:
        return Outcome("hang", f"no result after {timeout:g} seconds; if it is only slow, raise --timeout")
    if status < 0:
        return Outcome("signal", next((known.name for known in signal.Signals if known == -status), str(-status)))
    if not result.exists():
        return Outcome("exception", f"Exit: the process ended with status {status} before it had a result")
    outcome = Outcome(**json.loads(result.read_text()))
    if outcome.kind == "broken pipe":  # The worker shares our output, so our pipe is broken too.
        raise BrokenPipeError(outcome.detail)
    if outcome.kind == "unable":  # The repro could not be run, so it has neither passed nor failed.
        raise UsageError(outcome.detail)
    return outcome


@contextmanager
def forked_trials() -> Iterator[Callable[[Path, float], Outcome]]:
    """Yields a function like `run`, but silent and quick: torch is imported once, and each trial is a fork."""
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryDirectory() as folder,
        open(Path(folder, "log"), "w+", errors="replace") as log,
        subprocess.Popen([*_WORKER, "serve"], stdin=pipe, stdout=pipe, stderr=log, text=True) as server,
    ):

        def trial(script: Path, timeout: float) -> Outcome:
            assert server.stdin is not None and server.stdout is not None
            result = Path(folder, "result.json")
            result.unlink(missing_ok=True)
            request = {"script": str(script.resolve()), "result": str(result), "timeout": timeout}
            print(json.dumps(request), file=server.stdin, flush=True)
            if not (reply := server.stdout.readline()):
                log.seek(0)
                raise UsageError(f"the process that starts the trials has died:\n{log.read()[-2000:]}")
            return _outcome(json.loads(reply), result, timeout)

        try:
            yield trial
        finally:
            server.terminate()
