"""Follows docs/extending.md, with the page's own examples."""

import re
import subprocess
import sys

import pytest
import torch

from thunder_fuser import FusionError, fusions
from thunder_fuser.scheduling import schedulers

from ..frontend.support import assert_matches_eager
from .test_docs import ROOT, examples

PAGE = (ROOT / "docs/extending.md").read_text()

WITH_A_NEW_OP = """
import sys
from thunder_fuser.ir import ops
ops.OPS.update(eval("{" + sys.argv[1] + "}", vars(ops)))

import torch, thunder_fuser
from tests.frontend.support import assert_matches_eager, launches, randn
from tests.fuzz.test_ops import test_binary_ops
from tests.opinfos.supported_ops import page

device = sys.argv[2]
with thunder_fuser.options(enable="emulator"):
    a, b = randn(device, 4, 1, dtype=torch.bfloat16, grad=False), randn(device, 8, grad=False)
    compiled = assert_matches_eager(lambda a, b: torch.hypot(a, b * 2) + 1, a, b)
    assert launches(compiled) == 1 and not thunder_fuser.why_unfused(compiled)
    assert_matches_eager(lambda a, b: a.hypot(b * 2), randn(device, 4, 1), randn(device, 8))
    test_binary_ops(torch.float32, device)
assert "`hypot`" in page()
"""


def test_one_entry_adds_an_op(device):
    (entry,) = re.findall(r'^ +("\w+": .+),$', PAGE, re.MULTILINE)
    command = [sys.executable, "-c", WITH_A_NEW_OP, entry, str(device)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


WITH_A_NEW_COMPOSITE = """
import sys, torch
from thunder_fuser.composites import table, values
exec(sys.argv[1], {**vars(table), **vars(values)})

import thunder_fuser
from tests.frontend.support import assert_matches_eager, fx, jit, randn

device = sys.argv[2]
for wrap in (jit, fx):
    with thunder_fuser.options(enable="emulator"):
        args = randn(device, 4, 1), randn(device, 8)
        compiled = assert_matches_eager(lambda a, b: torch.logaddexp(a, b * 2) + 1, *args, wrap=wrap)
    assert len(thunder_fuser.fusions(compiled)) == 2 and not thunder_fuser.why_unfused(compiled)
    assert all("exp" in {node.op for node in fusion.graph.nodes} for fusion in thunder_fuser.fusions(compiled))
"""


def test_one_entry_adds_a_composite_with_its_gradient(device):
    (entry,) = re.findall(r"^(@composite.+?)^```", PAGE, re.MULTILINE | re.DOTALL)
    command = [sys.executable, "-c", WITH_A_NEW_COMPOSITE, entry, str(device)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def register(code, monkeypatch):
    exec(code, names := {})
    monkeypatch.setattr(schedulers, "SCHEDULERS", {"small": names["schedule"], **schedulers.SCHEDULERS})


def test_one_function_adds_a_scheduler(device, monkeypatch):
    register(*examples(PAGE), monkeypatch)
    compiled = assert_matches_eager(
        lambda a, b: (a * 2 + 1, b.sum(-1)), *(torch.rand(8, n, device=device) for n in (9, 5))
    )
    assert {segment.scheduler for segment in fusions(compiled)[0].segments} == {"small", "reduction"}


def test_a_schedule_that_does_not_suit_the_work_is_an_error(device, monkeypatch):
    (code,) = examples(PAGE)
    register(code.replace("not analysis.reductions()", "True"), monkeypatch)
    with pytest.raises(FusionError, match="cannot reduce"):
        assert_matches_eager(lambda a: a.sum(-1), torch.rand(8, 9, device=device))
