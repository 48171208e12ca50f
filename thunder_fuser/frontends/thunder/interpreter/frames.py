"""Whose code the interpreter is running."""

from __future__ import annotations

import os
import sysconfig
from functools import cache

import thunder
import torch
from thunder.core.interpreter import InterpreterFrame, get_interpreterruntimectx

from ....program.statements import Source
from ....source import FOLDER

_COMPILERS = (os.path.join(thunder.__path__[0], ""), os.path.join(FOLDER, ""))
_TORCH = os.path.join(torch.__path__[0], "")
_STANDARD = (os.path.join(sysconfig.get_path("stdlib"), ""), "<frozen ")
_INTERPRETER = ("thunder.core.interpreter", "thunder.core.jit_ext")


def is_compilers(file: str) -> bool:
    return file.startswith(_COMPILERS)


def is_torchs(file: str) -> bool:
    return file.startswith(_TORCH)


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


@cache
def is_users(file: str) -> bool:
    """A model from an installed package counts, since that is where the user has to look."""
    is_standard = file.startswith(_STANDARD) and not _is_installed(file)
    return not (is_standard or is_torchs(file) or is_compilers(file))


@cache
def is_library(file: str) -> bool:
    return _is_installed(file) or not is_users(file)


def innermost_file() -> str:
    stack = get_interpreterruntimectx().frame_stack
    return stack[-1].code.co_filename if stack else _COMPILERS[0]


def program_frame() -> InterpreterFrame | None:
    """The interpreter implements some instructions by Python of its own, which this skips."""
    return next((x for x in reversed(get_interpreterruntimectx().frame_stack) if x.module not in _INTERPRETER), None)


def is_library_code() -> bool:
    """Whether the code that is being interpreted is installed, and so is taken not to change."""
    return (frame := program_frame()) is None or is_library(frame.code.co_filename)


def users_line() -> Source | None:
    for frame in reversed(get_interpreterruntimectx().frame_stack):
        if is_users(frame.code.co_filename) and frame.positions and frame.positions.lineno:
            return frame.code.co_filename, frame.positions.lineno
    return None
