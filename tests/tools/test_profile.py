"""`thunder_fuser.profile()`, and our fusions in torch's profiler."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import DeviceType

import thunder_fuser
from thunder_fuser import fusions


def layers(x, w):
    for _ in range(3):
        hidden = F.gelu(x @ w)
        x = F.softmax(hidden.sort(1)[0], -1)
    return x


def of_kind(profile, kind):
    return [row for row in profile.rows if row.kind == kind]


def warmed_step(way, device, rows=12, width=16):
    compiled = way(layers)
    args = [torch.randn(shape, device=device, requires_grad=True) for shape in ((rows, width), (width, width))]

    def step():
        compiled(*args).square().sum().backward()

    step(), step()
    return compiled, step


def test_a_step_is_told_by_kernel_library_call_and_reason(way, device):
    compiled, step = warmed_step(way, device)
    with thunder_fuser.profile() as profile:
        step(), step()
    kernels = of_kind(profile, "kernel")
    launches = [launch for f in fusions(compiled) for s in f.segments if s.cuda_source for launch in s.launches]
    assert sum(row.calls for row in kernels) == 2 * len(launches) and len(kernels) < len(launches)
    assert {row.name for row in kernels} == {launch.kernel for launch in launches}
    gelus = [row for row in kernels if any(line.endswith("hidden = F.gelu(x @ w)") for line in row.details)]
    assert sum(row.calls for row in gelus) >= 12 and all(row.seconds > 0 for row in kernels)
    assert all((row.copy_share is None) == (device == "cpu") for row in gelus)
    assert {row.name: row.calls for row in of_kind(profile, "library")}["aten::sort"] == 6
    assert any("sort" in row.name for row in of_kind(profile, "unfused"))
    assert sum(row.share for row in profile.rows) == pytest.approx(1, abs=0.02) and not of_kind(profile, "compilation")


def test_a_pause_of_the_host_shows_as_idle_time(way, device):
    _, step = warmed_step(way, device)
    with thunder_fuser.profile() as profile:
        step(), time.sleep(0.5), step()
    (idle,) = of_kind(profile, "idle")
    assert 0.49 < idle.seconds < profile.seconds


def test_each_compilation_has_its_cause(way, device):
    compiled = way(lambda x: x.sin() * 3)
    calls = torch.ones(4, 6, device=device), torch.ones(6, 4, device=device).t(), torch.ones(5, 6, device=device)
    causes = []
    for x in calls:
        with thunder_fuser.profile() as profile:
            compiled(x)
        rows = of_kind(profile, "compilation")
        assert all(0 < row.seconds <= profile.seconds for row in rows) and rows[-1].name == "kernels of Fusion0"
        causes.append(" ".join(row.details[0] for row in rows))
    assert "first call" in causes[0] and "stride" in causes[1] and "size" in causes[2], causes


def test_the_table_has_bars_only_on_a_terminal(device, monkeypatch):
    x = torch.ones(4, device=device)
    compiled = torch.compile(lambda x: x.msort().cos(), backend="thunder_fuser")
    with thunder_fuser.profile() as profile:
        assert "has not ended" in str(profile)
        compiled(x)
    piped = str(profile)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "\N{FULL BLOCK}" * 8 in str(profile) and piped.isascii() and "#" not in piped
    assert all(row.name in piped for row in profile.rows) and "x.msort().cos()" in piped


def test_an_error_ends_the_profile_and_a_second_one_is_refused():
    with pytest.raises(RuntimeError, match="already running"), thunder_fuser.profile(), thunder_fuser.profile():
        pass
    with thunder_fuser.profile() as profile:
        pass
    assert [row.kind for row in profile.rows] == ["idle"]


def test_fusions_show_by_name_in_torchs_profiler(way, device):
    compiled, step = warmed_step(way, device)
    with torch.profiler.profile() as profiler:
        step()
    names = {event.name for event in profiler.events() if event.name.startswith("thunder_fuser::")}
    assert {name.partition("::")[2].partition(",")[0] for name in names} == {f.name for f in fusions(compiled)}
    assert "thunder_fuser::Fusion0, forward" in names and any(name.endswith("backward") for name in names)


@pytest.mark.gpu
@pytest.mark.slow
def test_the_times_agree_with_torchs_profiler(way):
    """It needs the card to itself."""
    compiled, step = warmed_step(way, "cuda", rows=2**17, width=256)
    with thunder_fuser.profile() as profile:
        step(), step(), step()
    with torch.profiler.profile() as profiler:
        step(), step(), step()
        torch.cuda.synchronize()
    print(profile)
    names = {launch.kernel for f in fusions(compiled) for s in f.segments if s.cuda_source for launch in s.launches}
    events = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    for kind in ("kernel", "library"):
        theirs = sum(e.time_range.elapsed_us() for e in events if (e.name in names) == (kind == "kernel")) / 1e6
        ours = sum(row.seconds for row in of_kind(profile, kind))
        print(kind, ours, theirs)
        assert ours == pytest.approx(theirs, rel=0.05)
    assert 0.7 < of_kind(profile, "kernel")[0].copy_share < 1.15


def test_calls_in_another_thread_are_said_to_be_left_out(device):
    compiled, x = torch.compile(lambda x: x.sin(), backend="thunder_fuser"), torch.ones(8, device=device)
    compiled(x)
    with thunder_fuser.profile() as profile, ThreadPoolExecutor(1) as pool:
        pool.submit(compiled, x).result()
    assert "It leaves out 1 calls of fusions in other threads" in str(profile)
