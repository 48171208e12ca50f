"""Builds shared libraries with the host's C++ compiler, and loads them."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from .. import disk_cache
from ..errors import FusionError, SetupError

_COMMON_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-strict-aliasing", "-ffp-contract=off", "-w")
_CANDIDATES = ("g++", "c++")


def command() -> tuple[str, ...]:
    """The compiler that `CXX` names, or else the first usual one on the path."""
    try:
        named = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise SetupError(f"CXX is not a command: {error}") from None
    for program in named[:1] or _CANDIDATES:
        if path := shutil.which(program):
            return (os.path.abspath(path), *named[1:])
    missing = f"CXX names {named[0]!r}, which was not found" if named else "neither g++ nor c++ is on the path"
    raise SetupError(
        f"the emulator needs a C++ compiler, and {missing}. Install g++ 11 or newer (`apt install g++`), or set CXX."
    )


def build(files: Mapping[str, str], flags: Sequence[str], *, cached: bool) -> bytes:
    """The library made from the `.cpp` files among `files`; the others are headers."""
    compiler = command()
    key = disk_cache.key_of("host", _identity(compiler), _COMMON_FLAGS, flags, files)
    if cached and (library := disk_cache.read(key)) is not None:
        return library
    try:
        with tempfile.TemporaryDirectory(prefix="thunder_fuser_") as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text, encoding="utf-8")
            sources = [name for name in files if name.endswith(".cpp")]
            result = _run([*compiler, *_COMMON_FLAGS, *sources, *flags, "-o", "library.so"], folder)
            if result.returncode:
                _check_works(compiler, folder)
                raise FusionError(f"the emulator's C++ compiler failed to compile a kernel:\n{result.stdout[:4000]}")
            library = Path(folder, "library.so").read_bytes()
    except OSError as error:
        raise SetupError(f"the emulator could not run its C++ compiler: {error}. Check CXX and TMPDIR.") from error
    if cached:
        disk_cache.write(key, library)
    return library


def load(library: bytes, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    """Loads from a private temporary file, so that nobody can change the code after the cache has verified it."""
    try:
        with tempfile.NamedTemporaryFile(prefix="thunder_fuser_", suffix=".so") as file:
            file.write(library)
            file.flush()
            return ctypes.CDLL(file.name, mode)
    except OSError as error:
        if "undefined symbol" in str(error):  # This is the fault of the source, and not of the installation.
            raise FusionError(f"the emulator could not load a library: {error}") from error
        raise SetupError(
            f"the emulator could not load a library: {error}. TMPDIR must be writable and allow execution."
        ) from error


def _check_works(compiler: Sequence[str], folder: str) -> None:
    """Raises SetupError if the compiler cannot build even an empty library, so that the kernel is not blamed."""
    Path(folder, "probe.cpp").write_text("#include <cmath>\n")
    if (result := _run([*compiler, *_COMMON_FLAGS, "probe.cpp", "-o", "probe.so"], folder)).returncode:
        raise SetupError(
            f"the emulator's C++ compiler failed to compile even an empty library. Install g++ 11 or newer, or set "
            f"CXX to something other than {shlex.join(compiler)}.\n{result.stdout[:4000]}".rstrip()
        )


@functools.cache
def _identity(compiler: tuple[str, ...]) -> tuple[str, ...]:
    status = os.stat(compiler[0])
    return (*compiler, f"{status.st_size} {status.st_mtime_ns}", platform.machine())


def _run(arguments: Sequence[str], folder: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        arguments,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
