"""Another process finds a plan on disk, but only if it would have made the same one."""

import dataclasses
import os
import pickle
import sys
import time
from types import ModuleType

import pytest
import torch

from thunder_fuser import options, source
from thunder_fuser.debug_options import COMPILER_OPTIONS, DUMP
from thunder_fuser.ir import OPS
from thunder_fuser.runtime import disk_cache, plan_cache, timing
from thunder_fuser.runtime.executable import Executable
from thunder_fuser.scheduling import schedulers, target
from thunder_fuser.scheduling.target import TINY

from .test_plan_cache import scaled


@pytest.fixture
def x(device):
    return torch.randn(8, 8, device=device)


def doubled(x, graph=None, **keywords):
    return Executable(graph or scaled(), x.device, **keywords)(x)[0]


def stored_plans():
    return sorted(disk_cache.folder().glob("*-[0-9]*"))


def test_a_stored_plan_is_not_made_again(restart, scheduled, x):
    doubled(x)
    restart()
    assert torch.equal(doubled(x), 2 * x) and len(scheduled) == 1


def with_options(x, **chosen):
    with options(**chosen):
        return doubled(x)


def with_other_tuning(x, patch):
    tuning_for = target.tuning_for

    def other(arch):
        tuning = tuning_for(arch)
        name = next(name for name, value in vars(tuning.reduction).items() if type(value) is int)
        reduction = dataclasses.replace(tuning.reduction, **{name: 2 * getattr(tuning.reduction, name)})
        return dataclasses.replace(tuning, reduction=reduction)

    patch.setattr(target, "tuning_for", other)
    return doubled(x)


CHANGES = {
    "source": lambda x, patch: patch.setattr(source, "digest", lambda: "another") or doubled(x),
    "patched compiler": lambda x, _: plan_cache.clear() or doubled(x),
    "torch": lambda x, patch: patch.setattr(torch, "__version__", "2.0.0") or doubled(x),
    "build of torch": lambda x, patch: patch.setattr(torch.version, "git_version", "0") or doubled(x),
    "option": lambda x, _: with_options(x, disable="expr_simplify"),
    "no disk cache": lambda x, _: with_options(x, disable="disk_cache"),
    "card": lambda x, _: doubled(x, target=TINY),
    "tuning": with_other_tuning,
    "override": lambda x, _: doubled(x, overrides={0: {}}),
    "strides": lambda x, _: doubled(x.t().contiguous().t()),
    "alignment": lambda x, _: doubled(x.new_empty(65)[1:].view(8, 8).copy_(x)),
    "constant": lambda x, _: doubled(x, scaled(4.0)) / 2,
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_planning_reads_is_in_the_key(change, restart, scheduled, x, monkeypatch):
    doubled(x)
    restart()
    assert torch.equal(CHANGES[change](x, monkeypatch), 2 * x) and len(scheduled) == 2


def test_an_op_with_another_meaning_gets_no_stale_plan(restart, x, monkeypatch):
    doubled(x)
    restart()
    monkeypatch.setitem(OPS, "mul", dataclasses.replace(OPS["mul"], cuda="({0} + {1})"))
    assert torch.equal(doubled(x), x + 2)


def test_a_scheduler_from_elsewhere_keeps_plans_off_the_disk(restart, x, monkeypatch):
    ours = schedulers.SCHEDULERS["pointwise"]
    monkeypatch.setitem(schedulers.SCHEDULERS, "pointwise", lambda *args: ours(*args))
    assert torch.equal(doubled(x), 2 * x) and not stored_plans()


DAMAGES = {
    "cut short": lambda path, _: path.write_bytes(path.read_bytes()[:-9]),
    "edited": lambda path, _: path.write_bytes(path.read_bytes().replace(b"in0", b"in1")),
    "of another key": lambda path, other: path.write_bytes(other.read_bytes()),
    "writable by others": lambda path, _: path.chmod(0o666),
    "a pickle": lambda path, _: disk_cache.write(path.name, pickle.dumps(print)),
    "no plan": lambda path, _: disk_cache.write(path.name, b'[[], ["tuple"]]'),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_bad_entry_is_a_miss_and_is_replaced(damage, restart, scheduled, x):
    doubled(x)
    (path,) = stored_plans()
    doubled(x, scaled(4.0))
    (other,) = set(stored_plans()) - {path}
    DAMAGES[damage](path, other)
    for _ in range(2):
        restart()
        assert torch.equal(doubled(x), 2 * x) and len(scheduled) == 3


def test_a_stored_plan_has_the_same_dumps(restart, x, capfd):
    names = COMPILER_OPTIONS[DUMP].keys() - {"cuda_to_file", "perf", "sass"}
    with_options(x, dump=names)
    fresh, before = capfd.readouterr(), [path.stat().st_ino for path in stored_plans()]
    restart()
    with_options(x, dump=names)
    assert [path.stat().st_ino for path in stored_plans()] == before != []
    assert capfd.readouterr() == fresh and "__global__" in fresh.out


def test_a_plan_that_was_not_tuned_does_not_pass_for_one_that_was(restart, scheduled, x, monkeypatch):
    timed = []
    monkeypatch.setattr(timing.Bench, "time", lambda *_: timed.append(0) or 1.0)
    monkeypatch.setattr("thunder_fuser.runtime.autotune.MAX_CANDIDATES", 1)
    with monkeypatch.context() as patch:
        patch.setattr("thunder_fuser.runtime.torch_calls.is_capturing", lambda device: True)
        with_options(x, enable="autotune")
    assert not stored_plans() and not timed
    restart()
    with_options(x, enable="autotune")
    counts = len(scheduled), len(timed)
    restart()
    assert torch.equal(with_options(x, enable="autotune"), 2 * x)
    assert (len(scheduled), len(timed)) == counts and timed


@pytest.fixture
def imported(monkeypatch, tmp_path):
    """A function that starts a process with `tmp_path` as the package, and returns the digest of its source."""
    monkeypatch.setattr(source, "FOLDER", tmp_path)
    monkeypatch.setattr(source, "_is_patched", False)

    def forget():
        source._files.cache_clear()
        source._digest_if_unchanged.cache_clear()

    def start():
        forget()
        monkeypatch.setattr(source, "_IMPORTED_AT_NS", time.time_ns())
        time.sleep(0.02)  # A file system's clock is coarse.
        return source.digest()

    yield start
    forget()


def test_the_digest_covers_each_source_file(imported, tmp_path):
    digests = [imported()]
    (tmp_path / "prelude").mkdir()
    for name, text in (("a.py", "x = 1"), ("a.py", "x = 2"), ("prelude/b.cuh", "1"), ("prelude/b.cuh", "2")):
        (tmp_path / name).write_text(text)
        os.utime(tmp_path / name, (0, 0))
        digests.append(imported())
    assert digests[0] is None and len(set(digests)) == 5 and imported() == digests[-1]


def test_a_process_that_may_run_two_versions_has_no_digest(imported, tmp_path, monkeypatch):
    (tmp_path / "a.py").write_text("x = 1")
    assert imported()
    (tmp_path / "a.py").write_text("x = 2")
    monkeypatch.setitem(sys.modules, "imported_later", ModuleType("imported_later"))
    assert source.digest() is None
