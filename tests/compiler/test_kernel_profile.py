"""ENABLE=kernel_profile counts cycles in the right phase, and changes no result."""

import dataclasses
import re

import pytest
import torch

from thunder_fuser import options
from thunder_fuser.runtime import planner

from .support import compile_for, run
from .test_map_tables import averages
from .test_scheduler_paths import PATHS

QUICK = ["map with a tail", "tile", "outer variance, split", "norm backward, short rows"]
# A delay of pure arithmetic, which a compiler could move across a marker, and one that waits for the clock.
DELAYS = """
DEVICE float slowed(float x) {
  float y = x;
  #pragma unroll 1
  for (int i = 0; i < 20000; ++i) y = y * 0.5f + x;
  return y == 12345.f ? y : x;
}
DEVICE void pause() { for (const unsigned start = read_clock(); read_clock() - start < 300000;) {} }
"""


def reports(output):
    """For each launch, the mean cycles of each phase."""
    tables = output.split("kernel_profile ===\n")[1:]
    rows = (re.findall(r"^(\S.*?) +([\d,]+) +[\d,]+ +\d+%", table, re.MULTILINE) for table in tables)
    return [{name: int(cycles.replace(",", "")) for name, cycles in found} for found in rows]


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in PATHS])
def test_every_kind_of_kernel_reports_its_phases(name, device, capsys):
    path = PATHS[name]
    with options(enable="kernel_profile"):
        kernel_plan, _ = run(path.build, path.args(device), device, target=path.target)
    found = reports(capsys.readouterr().out)
    assert len(found) == path.launches
    assert "pass 1" in found[0] and all({"stores", "other"} <= set(phases) for phases in found)
    assert all(cycles > 0 for phases in found for cycles in phases.values())
    assert device == "cuda" or compile_for(kernel_plan, 90)


def test_the_parts_of_a_table_are_added_up(device, capsys):
    with options(enable="kernel_profile"):
        kernel_plan, _ = run(averages, [-0.5, *(torch.randn(600, device=device) for _ in range(100))], device)
    (phases,) = reports(capsys.readouterr().out)
    assert kernel_plan.segments[0].launches[0].is_table and list(phases) == ["loads", "pass 1", "stores", "other"]


def test_off_it_leaves_no_trace(device, capsys):
    path = PATHS["norm backward, short rows"]
    kernel_plan, _ = run(path.build, path.args(device), device)
    assert not re.search("clock|lap|cycles|wait_for_value", kernel_plan.segments[0].cuda_source)
    assert not capsys.readouterr().out


def normalized(g, x):
    return g.mul(g.atan(x), g.broadcast_along(g.sum(g.erf(x), axes=[1]), x, [1]))


@pytest.mark.parametrize(
    ("phase", "pattern", "replacement"),
    [
        ("loads", r"= (load<[^;]*);", r"= (pause(), \1);"),
        ("pass 1", r"erff?\(([^()]*)\)", r"erff(slowed(\1))"),
        ("barrier after pass 1", r"(reduce_row<[^;]*);", r"(pause(), \1);"),
        ("pass 2", r"atanf?\(([^()]*)\)", r"atanf(slowed(\1))"),
        ("stores", r"(store<[^;]*);", r"(pause(), \1);"),
    ],
)
def test_a_planted_delay_shows_in_its_phase(phase, pattern, replacement, device, monkeypatch, capsys):
    compile_graph = planner.compile_graph

    def with_delay(*args):
        plan = compile_graph(*args)
        (segment,) = plan.segments
        include, rest = segment.cuda_source.split("\n", 1)
        rest, count = re.subn(pattern, replacement, rest)
        assert count
        return dataclasses.replace(plan, segments=(dataclasses.replace(segment, cuda_source=include + DELAYS + rest),))

    monkeypatch.setattr(planner, "compile_graph", with_delay)
    with options(enable="kernel_profile"):
        run(normalized, [torch.randn(2, 512, device=device)], device, overrides={0: {"row_threads": 64}})
    (found,) = reports(capsys.readouterr().out)
    assert list(found) == ["loads", "pass 1", "barrier after pass 1", "pass 2", "stores", "other"]
    if device == "cpu" and not phase.startswith("barrier"):  # The emulator runs the other threads during a barrier.
        del found["barrier after pass 1"]
    assert found[phase] > 0.8 * sum(found.values()), found
