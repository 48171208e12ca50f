"""The caches save work when they are sound, and cost only work when they are not."""

import errno
import gc
import os
import signal
import stat
import threading
import time
import warnings

import pytest
import torch

from thunder_fuser.codegen.kernel_plan import ByAddress, KernelPlan, Launch
from thunder_fuser.debug_options import options
from thunder_fuser.runtime import disk_cache, emulator, kernels, prelude
from thunder_fuser.runtime.cuda import nvrtc
from thunder_fuser.runtime.emulator import host_compiler

from .support import HELPERS, buffer_like, kernel, launch, plan_of, segment


def filling(value):
    return HELPERS + kernel("fill", f"put(out0 + threadIdx.x, {value});")


@pytest.fixture
def compiles(monkeypatch, tmp_path, device):
    """The thread of each compilation, in a process that starts with both caches empty."""
    launch(filling(0), "fill", torch.ones(64, device=device))  # Builds the emulator's own library.
    threads = []
    for module, name in ((nvrtc, "_compile"), (host_compiler, "_run")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, real=real: threads.append(threading.get_ident()) or real(*args))
    monkeypatch.setattr(kernels, "_modules", type(kernels._modules)())
    monkeypatch.setenv("THUNDER_FUSER_CACHE_DIR", str(tmp_path / "cache"))
    return threads


@pytest.fixture
def fill(device):
    def run(value=1, *, as_new_process=True):
        if as_new_process:
            kernels._modules.clear()
        assert launch(filling(value), "fill", torch.zeros(64, device=device)).tolist() == [value] * 64

    return run


def entries():
    return sorted(disk_cache.folder().iterdir())


def test_memory_and_then_disk_spare_the_compiler(compiles, fill):
    fill()
    fill()
    entries()[0].unlink()
    fill(as_new_process=False)
    assert len(compiles) == 1 and entries() == []


def test_with_no_disk_cache_or_no_reuse(compiles, fill):
    with options(disable="disk_cache"):
        fill()
        fill(as_new_process=False)
    assert len(compiles) == 1 and not disk_cache.folder().exists()
    fill()
    with options(disable="kernel_reuse"):
        fill(as_new_process=False)
    assert len(compiles) == 3


def test_the_key_holds_all_that_decides_the_code(compiles, monkeypatch):
    def build(source=filling(1), arch=90, flags=()):  # noqa: B008
        return nvrtc.compile_source(source, arch, flags, cached=True)

    assert build() == build() and len(compiles) == 1
    build(source=filling(2))
    build(arch=80)
    build(flags=["--fmad=false"])
    changed = {name: text + "\n" for name, text in prelude.headers().items()}
    monkeypatch.setattr(prelude, "headers", lambda: changed)
    build()
    major, minor = nvrtc._version()
    monkeypatch.setattr(nvrtc, "_version", lambda: (major, minor - 1 if minor else 1))
    build()
    assert len(compiles) == len(entries()) == 6


DAMAGE = {
    "emptied": lambda own, other: b"",
    "cut short": lambda own, other: own[:-1],
    "one bit": lambda own, other: own[:500] + bytes([own[500] ^ 1]) + own[501:],
    "another version": lambda own, other: own.replace(b"cache 1", b"cache 0", 1),
    "another kernel": lambda own, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(damage, compiles, fill):
    fill(1)
    (own,) = entries()
    fill(2)
    (other,) = set(entries()) - {own}
    own.write_bytes(DAMAGE[damage](own.read_bytes(), other.read_bytes()))
    fill(1)
    fill(1)
    assert len(compiles) == 3


@pytest.mark.parametrize("fault", ["read-only", "full", "a file", "shared"])
def test_a_folder_that_cannot_be_used_costs_one_warning(fault, compiles, fill, monkeypatch):
    def refuse(*args, **keywords):
        raise OSError(errno.ENOSPC if fault == "full" else errno.EROFS, fault)

    if fault == "a file":
        disk_cache.folder().parent.touch()
    elif fault == "shared":
        disk_cache.folder().mkdir(parents=True)
        disk_cache.folder().chmod(0o777)
    else:  # Permissions would not stop a test that runs as root.
        monkeypatch.setattr(os, "fdopen" if fault == "full" else "replace", refuse)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fill(1)
        fill(2)
    assert ["THUNDER_FUSER_CACHE_DIR" in str(warning.message) for warning in caught] == [True]
    assert fault == "a file" or entries() == []


def test_the_cache_is_private(compiles, monkeypatch):
    before = os.umask(0)
    try:
        disk_cache.write("key", b"code")
    finally:
        os.umask(before)
    (entry,) = entries()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (entry.parent, entry)] == [0o700, 0o600]
    assert disk_cache.read("key") == b"code"
    for path in (entry, entry.parent):
        mode = path.stat().st_mode
        path.chmod(mode | stat.S_IWOTH)
        assert disk_cache.read("key") is None
        path.chmod(mode)
    stranger = os.geteuid() + 1
    entry.parent.rename(entry.parent.with_name(f"user-{stranger}"))
    monkeypatch.setattr(os, "geteuid", lambda: stranger)
    assert entries() and disk_cache.read("key") is None


def test_an_entry_is_text_and_machine_code(compiles):
    compiled = nvrtc.compile_source(filling(1), 90, cached=True)
    payload = disk_cache.read(entries()[0].name)
    assert payload.startswith(b'{"ptx": ') and payload.endswith(b'"}\n' + compiled.cubin)


def test_the_size_is_bounded_and_what_is_used_stays(compiles, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 200_000)
    disk_cache.write("favourite", bytes(10_000))
    abandoned, in_progress = (disk_cache.folder() / f"{name}.unfinished" for name in "ab")
    abandoned.touch()
    in_progress.touch()
    os.utime(abandoned, (0, 0))
    for number in range(60):
        disk_cache.write(f"key{number}", bytes(10_000))
        os.utime(disk_cache.folder() / f"key{number}", (number, number))
        assert disk_cache.read("favourite") is not None
        assert sum(path.stat().st_size for path in entries()) <= 200_000
    assert disk_cache.read("key0") is None and disk_cache.read("key59") is not None
    assert in_progress.exists() and not abandoned.exists()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_eight_processes_share_a_cache_while_some_die_in_mid_write(compiles):
    payloads = {f"key{number}": bytes([number]) * 300_000 for number in range(5)}

    def work(rank):
        def die_halfway(descriptor, mode):
            os.write(descriptor, bytes(100_000))
            os.kill(os.getpid(), signal.SIGKILL)

        for step in range(40):
            if rank < 3 and step == 10 * rank:
                os.fdopen = die_halfway
            key = f"key{(step + rank) % 5}"
            assert disk_cache.read(key) in (None, payloads[key])
            disk_cache.write(key, payloads[key])
            assert disk_cache.read(key) == payloads[key]

    children = []
    for rank in range(8):
        if not (child := os.fork()):
            try:
                work(rank)
                os._exit(0)
            finally:
                os._exit(1)
        children.append(child)
    codes = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    assert codes == [-signal.SIGKILL] * 3 + [0] * 5
    assert {key: disk_cache.read(key) for key in payloads} == payloads
    assert sum(path.suffix == ".unfinished" for path in entries()) == 3


@pytest.mark.parametrize("disabled", ["", "parallel_compile"])
def test_segments_compile_in_parallel_and_equal_ones_once(disabled, compiles, device, monkeypatch):
    monkeypatch.setattr(kernels, "_usable_cores", lambda: 2)
    real = disk_cache.read
    monkeypatch.setattr(disk_cache, "read", lambda key: time.sleep(0.02) or real(key))
    x, values = torch.zeros(64, device=device), [1, 2, 1]
    in0, *outputs = (buffer_like(f"t{position}", x) for position in range(4))
    segments = [
        segment(filling(value), [Launch("fill", 1, 64, 0, 1, (ByAddress(in0, False), ByAddress(out, True)))], [out])
        for value, out in zip(values, outputs, strict=True)
    ]
    with options(disable=disabled):
        results = plan_of(KernelPlan((in0,), tuple(segments), tuple(outputs)), [x]).run([x])
    assert [result.unique().item() for result in results] == values
    assert len(compiles) == 2 and len(set(compiles)) == (1 if disabled else 2)


def test_the_emulator_unloads_what_nothing_uses(compiles, monkeypatch):
    monkeypatch.setattr(kernels, "_MAX_REMEMBERED", 2)
    emulator.module._machine(cached=False)

    def mapped():
        with open("/proc/self/maps") as maps:
            return len({line.split()[5] for line in maps if "/thunder_fuser_" in line})

    gc.collect()
    before = mapped()
    for value in range(3, 9):
        assert launch(filling(value), "fill", torch.zeros(64)).tolist() == [value] * 64
    gc.collect()
    assert before < mapped() <= before + 2
