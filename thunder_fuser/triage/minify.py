"""Shrinks a repro for as long as it fails in the same way."""

from __future__ import annotations

import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any

import torch

from ..diagnostics.make_inputs import make_arguments
from ..diagnostics.saved_inputs import load_tensors, save_tensors
from ..diagnostics.script import render
from ..diagnostics.script_text import BEGIN
from ..ir import GraphError
from ..runtime.atomic_files import atomically
from . import UsageError, edits, files, trials
from .edits import Case

_SHORTEST_TIMEOUT = 30.0
_MINIFIED = "Minified from"


class Search:
    """Tries edits, coarse ones first, and keeps each after which `still_fails` holds."""

    def __init__(self, case: Case, still_fails: Callable[[Case], bool], kept: Callable[[Case], None]) -> None:
        self.best, self._still_fails, self._kept = case, still_fails, kept
        self._seen = {_identity(case)}

    def run(self) -> Case:
        before = None
        while before is not self.best:
            before = self.best
            self._attempt(edits.make_static)
            # These come early, since they make every later trial cheaper.
            self._shrink_sizes(edits.resize_symbol, lambda case: sorted(set(case.graph.sizes), reverse=True))
            self._shrink_sizes(edits.resize, edits.sizes)
            self._drop_results()
            self._drop_later_ops()
            self._in_chunks(lambda case: case.ops, edits.cut)
            self._in_chunks(lambda case: case.ops, edits.bypass)
            self._keep_one_node()
            self._in_chunks(lambda case: case.graph.inputs, edits.plain_layout)
            self._drop_settings()
        return self.best

    def _attempt(self, edit: Callable[..., Case], *how: Any) -> bool:
        try:
            case = edit(self.best, *how)
        except GraphError:
            return False
        # A fusion of no ops is never the cause, and a candidate that was seen is no progress.
        if not case.ops or (identity := _identity(case)) in self._seen:
            return False
        self._seen.add(identity)
        if not self._still_fails(case):
            return False
        self.best = case
        self._kept(case)
        return True

    def _in_chunks(self, items: Callable[[Case], Sequence[Any]], edit: Callable[[Case, Any], Case]) -> None:
        """Delta debugging: applies `edit` to all items, then to halves, quarters and so on."""
        size = len(items(self.best))
        while size:
            start = 0
            while chunk := items(self.best)[start : start + size]:
                count = len(items(self.best))
                if not self._attempt(edit, chunk) or len(items(self.best)) == count:
                    start += size
            size = min(size // 2, len(items(self.best)))

    def _drop_results(self) -> None:
        self._in_chunks(
            lambda case: case.results,
            lambda case, chunk: edits.keep_results(case, [result for result in case.results if result not in chunk]),
        )

    def _drop_later_ops(self) -> None:
        too_few = 0
        while (count := (too_few + len(self.best.ops)) // 2) > too_few:
            if not self._attempt(edits.keep_prefix, count):
                too_few = count
        self._drop_results()

    def _keep_one_node(self) -> None:
        for node in self.best.ops:
            if self._attempt(edits.keep_results, [node]):
                return

    def _shrink_sizes(self, resize: Callable[..., Case], sizes: Callable[[Case], list[int]]) -> None:
        while any(
            self._attempt(partial(resize, keep_strides=keep_strides), old, new)
            for old in sizes(self.best)
            for new in _shorter(old, edits.sizes(self.best))
            for keep_strides in (False, True)
        ):
            pass

    def _drop_settings(self) -> None:
        self._attempt(lambda case: Case(replace(case.repro, saved_inputs=None)))
        for empty in ({"overrides": dict[int, Any]()}, {"enable": ()}, {"disable": ()}):
            self._attempt(lambda case, change: Case(replace(case.repro, **change), case.data), empty)


def _shorter(size: int, others: Sequence[int]) -> Iterator[int]:
    """Lengths to try: a tiny one, then ones that keep its remainder by a vector or a warp, then half of it."""
    candidates = (1, 2, 8 + size % 8, 32 + size % 32, size // 16, size // 2, size // 2 | 1)
    # Two axes that get the same length could never be shortened apart again.
    return (new for new in dict.fromkeys(candidates) if 0 < new < size and (new <= 2 or new not in others))


def _identity(case: Case) -> str:
    return render(case.repro, "", ())


def minify(
    script: Path,
    output: Path,
    *,
    command: str | None = None,
    timeout: float = 300,
    progress: Callable[[str, bool], None] = lambda message, stays: None,
) -> str:
    """Writes ever smaller repros to `output`, so that an interrupted search loses nothing. Returns a summary.

    A candidate is kept if the shell command exits 0 on it or, without one, if it fails as `script` does.
    """
    repro = trials.load(script)
    _check_output(output, script, repro.saved_inputs)
    if command is not None and "{}" not in command:
        raise UsageError("the command of --while must hold {}, which stands for the candidate's file")
    original = Case(repro, load_tensors(Path(repro.saved_inputs), repro.args) if repro.saved_inputs else None)
    write = partial(_write, *_heading(trials.read_script(script), original))

    with ExitStack() as stack:
        candidate = Path(stack.enter_context(tempfile.TemporaryDirectory()), "candidate.py")
        write(original, candidate)
        if command is None:
            fails, failure = _same_failure(stack.enter_context(trials.forked_trials()), candidate, timeout)
        else:
            fails, failure = _command_holds(command, candidate, timeout)
        count = 1

        def still_fails(case: Case) -> bool:
            nonlocal count
            count += 1
            progress(f"trial {count}: {_size(case)}", False)
            write(case, candidate)
            return fails()

        def kept(case: Case) -> None:
            _check_output(output, script, repro.saved_inputs)  # The user may have edited it during the search.
            write(case, output)
            if repro.saved_inputs and case.data is None:
                output.with_suffix(".npz").unlink(missing_ok=True)
            progress(f"still fails with {_size(case)}", True)

        progress(f"looking for {failure}", True)
        kept(original)
        smallest = Search(original, still_fails, kept).run()
    return f"From {_size(original)}\nto {_size(smallest)}, in {count} trials: {output}"


def _check_output(output: Path, script: Path, data: Path | None) -> None:
    """Raises if writing `output` would replace the input, or anything but an unedited repro and its saved inputs."""
    place = files.destination(output)
    cause: str | None
    if str(output) == "-":
        cause = "the output is rewritten as the repro shrinks, so it cannot be standard output"
    elif output.suffix.lower() == ".npz":
        cause = f"{output} has the suffix of saved inputs"
    elif _same_file(place, script):
        cause = f"the output would overwrite {script}"
    elif not (cause := files.why_keep(output)) and data:
        shared = _same_file(place.with_suffix(".npz"), data)
        cause = f"the output's data would overwrite {data}" if shared else files.why_keep_data(output)
    if cause:
        raise UsageError(f"{cause}; name another file with -o")


def _same_file(first: Path, second: Path) -> bool:
    return os.path.exists(first) and os.path.exists(second) and first.samefile(second)


def _same_failure(
    trial: Callable[[Path, float], trials.Outcome], candidate: Path, timeout: float
) -> tuple[Callable[[], bool], str]:
    start = time.monotonic()
    failure = trial(candidate, timeout)
    if failure.kind == "pass":
        raise UsageError("the repro passes here, so there is no failure to keep. --while can name another condition.")
    if failure.kind != "hang":
        timeout = min(timeout, max(_SHORTEST_TIMEOUT, 10 * (time.monotonic() - start)))
    return lambda: trial(candidate, timeout).signature == failure.signature, str(failure).partition("\n")[0]


def _command_holds(command: str, candidate: Path, timeout: float) -> tuple[Callable[[], bool], str]:
    line = command.replace("{}", shlex.quote(os.fspath(candidate)))
    silent = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    status = partial(trials.wait_for, line, timeout, shell=True, **silent)
    if (first := status()) != 0:
        ending = f"runs over {timeout:g} seconds" if first is None else f"exits {first}"
        raise UsageError(f"the command of --while must exit 0 on the repro as it is, but it {ending}")
    return lambda: status() == 0, f"exit status 0 of {command}"


def _heading(text: str, original: Case) -> tuple[str, list[str]]:
    """The title and comments of the original, which say where the failure was seen."""
    lines = list(dropwhile(lambda line: not line.startswith(BEGIN), text.splitlines())) or [""]
    comments = [line[2:] for line in takewhile(lambda line: line.startswith("# "), lines[1:])]
    if not any(comment.startswith(_MINIFIED) for comment in comments):
        comments.append(f"{_MINIFIED} {_size(original)}")
    return lines[0].removeprefix(BEGIN).strip(": ") or "fusion", comments


def _write(title: str, comments: list[str], case: Case, path: Path) -> None:
    if case.data is not None:
        save_tensors(path.with_suffix(".npz"), make_arguments(case.repro.args, torch.device("cpu"), data=case.data))
    with atomically(path) as file:
        file.write(render(case.repro, title, comments).encode())


def _size(case: Case) -> str:
    largest = max((node.numel for node in case.graph.nodes), default=0)
    counts = (len(case.ops), "op"), (len(case.graph.inputs), "input"), (len(case.results), "result")
    listed = ", ".join(f"{count} {_plural(noun, count)}" for count, noun in counts)
    return f"{listed}, at most {largest:,} {_plural('element', largest)} a tensor"


def _plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"
