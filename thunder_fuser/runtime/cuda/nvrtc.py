"""Compiles CUDA source to a cubin. It needs no GPU.

The library is called directly: cuda-bindings would look for the NVRTC of its own major version, and only the one in
torch's wheel is sure to be there and to suit the driver.
"""

from __future__ import annotations

import ctypes
import functools
import json
import re
import sys
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .. import disk_cache, prelude
from ..errors import FusionError

DEFAULT_FILE_NAME = "kernel.cu"
_COMPILATION_FAILED = 6  # NVRTC_ERROR_COMPILATION
_TEGRA_ARCHS = {87, 101}  # These share no cubins with the other cards of their major version.


@dataclass(frozen=True)
class RegisterUsage:
    """What ptxas reports for one kernel."""

    registers: int
    spill_bytes: int  # The sum of spill stores and spill loads.


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: str
    log: str

    @property
    def kernels(self) -> dict[str, RegisterUsage]:
        found = {}
        for name, report in re.findall(r"entry function '(\w+)'(.*?Used \d+ registers)", self.log, re.DOTALL):
            spills = sum(map(int, re.findall(r"(\d+) bytes spill", report)))
            found[name] = RegisterUsage(int(report.split()[-2]), spills)
        return found


def version() -> str | None:
    """NVRTC's version, or None if it is not installed."""
    try:
        return "{}.{}".format(*_version())
    except FusionError:
        return None


def compile_source(
    source: str, arch: int, flags: Sequence[str] = (), *, file_name: str = DEFAULT_FILE_NAME, cached: bool = False
) -> Compiled:
    """Compiles for a card of `sm_{arch}`. Line information names `file_name`. `cached` uses the disk cache."""
    architecture = f"--gpu-architecture=sm_{_binary_arch(arch)}"
    flags = [architecture, "--std=c++17", "-default-device", "--ptxas-options=-v", *flags]
    if _version() >= (12, 4):
        flags.append("--minimal")  # It skips the declarations of textures and the like, which no kernel of ours uses.
    if _version() >= (12, 9):
        flags.append("--no-cache")  # NVRTC's own cache would start the driver, and ignore DISABLE=disk_cache.
    key = disk_cache.key_of("nvrtc", _version(), flags, prelude.headers(), file_name, source)
    if cached and (entry := disk_cache.read(key)) is not None:
        texts, _, cubin = entry.partition(b"\n")
        return Compiled(cubin, **json.loads(texts))
    compiled = _compile(source, file_name, flags)
    if cached:
        disk_cache.write(key, json.dumps({"ptx": compiled.ptx, "log": compiled.log}).encode() + b"\n" + compiled.cubin)
    return compiled


def _binary_arch(card: int) -> int:
    """The newest architecture that NVRTC knows and whose cubins run on the card.

    A cubin runs on later cards of the same major version, so code for sm_100 serves an sm_103.
    """
    compatible = [
        known
        for known in _supported_archs()
        if known == card or (known < card and known // 10 == card // 10 and not {known, card} & _TEGRA_ARCHS)
    ]
    if not compatible:
        raise FusionError(
            f"NVRTC {version()} cannot compile for sm_{card}. Install a build of torch whose CUDA supports this card."
        )
    return max(compatible)


def _compile(source: str, file_name: str, flags: Sequence[str]) -> Compiled:
    headers = prelude.headers()
    if file_name != DEFAULT_FILE_NAME:  # Then line information should name the prelude's files on disk too.
        headers, flags = {}, [*flags, f"--include-path={prelude.FOLDER}"]
    program = c_void_p()
    included = (len(headers), _strings([*headers.values()]), _strings([*headers]))
    _call("CreateProgram", byref(program), source.encode(), file_name.encode(errors="replace"), *included)
    try:
        status = _library().nvrtcCompileProgram(program, len(flags), _strings(flags))
        log = _text(_fetch(program, "ProgramLog"))
        if status:
            cause = "" if status == _COMPILATION_FAILED else f" ({_describe(status)})"
            raise FusionError(f"NVRTC failed to compile a kernel{cause}:\n{log[:4000]}")
        return Compiled(_fetch(program, "CUBIN"), _text(_fetch(program, "PTX")), log)
    finally:
        _call("DestroyProgram", byref(program))


def _fetch(program: c_void_p, what: str) -> bytes:
    size = c_size_t()
    _call(f"Get{what}Size", program, byref(size))
    content = ctypes.create_string_buffer(size.value)
    _call(f"Get{what}", program, content)
    return content.raw


def _text(content: bytes) -> str:
    return content.replace(b"\0", b"").decode(errors="replace")


def _strings(texts: Sequence[str]) -> Any:
    return (c_char_p * len(texts))(*(text.encode(errors="surrogateescape") for text in texts)) if texts else None


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), f"nvrtc{name}")(*args):
        raise FusionError(f"nvrtc{name} failed: {_describe(status)}")


def _describe(status: int) -> str:
    return _library().nvrtcGetErrorString(status).decode()


def _version() -> tuple[int, int]:
    major, minor = c_int(), c_int()
    _call("Version", byref(major), byref(minor))
    return major.value, minor.value


def _supported_archs() -> list[int]:
    count = c_int()
    _call("GetNumSupportedArchs", byref(count))
    archs = (c_int * count.value)()
    _call("GetSupportedArchs", archs)
    return list(archs)


def _candidates(majors: Sequence[str]) -> Iterator[Path]:
    """Where NVRTC may be: in NVIDIA's wheels, or else on the system's search path."""
    for major in majors:
        name = f"libnvrtc.so.{major}"
        for root in (Path(torch.__file__).parent.parent, *map(Path, sys.path)):
            paths = (root / "nvidia" / folder / "lib" / name for folder in (f"cu{major}", "cuda_nvrtc"))
            yield from filter(Path.is_file, paths)
        yield Path(name)


@functools.cache
def _library() -> ctypes.CDLL:
    majors = [torch.version.cuda.split(".")[0]] if torch.version.cuda else ["13", "12"]
    for path in _candidates(majors):
        try:
            if path.is_file():  # NVRTC opens its builtins by bare name, which finds them only if already loaded.
                for builtins in path.parent.glob(f"libnvrtc-builtins.so.{path.suffix[1:]}.*"):
                    ctypes.CDLL(str(builtins))
            library = ctypes.CDLL(str(path))
        except OSError:
            continue
        library.nvrtcGetErrorString.restype = c_char_p
        return library
    package = "nvidia-cuda-nvrtc-cu12" if majors[0] == "12" else f"'nvidia-cuda-nvrtc=={majors[0]}.*'"
    raise FusionError(
        f"NVRTC (libnvrtc.so.{majors[0]}) was not found. It comes with a CUDA build of torch; "
        f"install one, or run `pip install {package}`."
    )
