"""A long compilation shows on a terminal, and nowhere else."""

import os
import pty
import sys
import time
from contextlib import suppress

import pytest
import torch

from tests.frontend.support import jit
from thunder_fuser import options
from thunder_fuser.runtime import kernels, progress


@pytest.fixture
def written_while_compiling(device, monkeypatch):
    load = kernels.load
    monkeypatch.setattr(kernels, "load", lambda *args: time.sleep(0.5) or load(*args))
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.1)
    monkeypatch.setenv("TERM", "xterm")

    def written(way, ends):
        reader, writer = ends
        with open(writer, "w") as stream, monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stream)
            way(lambda x: x.sin())(torch.ones(2, device=device))
            os.set_blocking(reader, False)
            time.sleep(0.05)
            text = b""
            with suppress(BlockingIOError):
                text = os.read(reader, 2**16)
        os.close(reader)
        return text.decode()

    return written


def test_a_terminal_sees_the_step_and_then_a_clean_line(way, written_while_compiling):
    text = written_while_compiling(way, pty.openpty())
    assert "thunder_fuser is compiling" in text and "kernels of Fusion0" in text
    assert text.endswith("\x1b[K") and "\n" not in text


def test_it_is_silent_when_piped_turned_off_or_quick(written_while_compiling, monkeypatch):
    assert not written_while_compiling(jit, os.pipe())
    with options(disable="progress"):
        assert not written_while_compiling(jit, pty.openpty())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 600)
    with options(disable="fma"):
        assert not written_while_compiling(jit, pty.openpty())
