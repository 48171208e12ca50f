"""Follows docs/extending.md, with the page's own examples."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from thunder_fuser import FusionError, fusions
from thunder_fuser.composites import COMPOSITES
from thunder_fuser.scheduling import schedulers

from ..frontend.support import assert_matches_eager
from .test_docs import ROOT, examples

PAGE = (ROOT / "docs/extending.md").read_text()

WITH_A_NEW_OP = """
import sys
from thunder_fuser.ir import ops
ops.OPS.update(eval("{" + sys.argv[1] + "}", vars(ops)))

import torch, thunder_fuser
from tests.backend.support import backend
from tests.frontend.support import assert_matches_eager, launches, randn
from tests.fuzz.test_ops import test_binary_ops
from tests.opinfos.supported_ops import page

device = sys.argv[2]
with thunder_fuser.options(enable="emulator"):
    a, b = randn(device, 4, 1, dtype=torch.bfloat16, grad=False), randn(device, 8, grad=False)
    compiled = assert_matches_eager(lambda a, b: torch.hypot(a, b * 2) + 1, a, b)
    assert launches(compiled) == 1 and not thunder_fuser.why_unfused(compiled)
    assert_matches_eager(lambda a, b: a.hypot(b * 2), randn(device, 4, 1), randn(device, 8))
    compiled = assert_matches_eager(torch.hypot, randn(device, 4, 1), randn(device, 8), wrap=backend)
    assert "hypot" in {node.op for node in thunder_fuser.fusions(compiled)[0].graph.nodes}
    test_binary_ops(torch.float32, device)
assert "`hypot`" in page()
"""


def test_one_entry_adds_an_op(device):
    (entry,) = re.findall(r'^ +("\w+": .+),$', PAGE, re.MULTILINE)
    command = [sys.executable, "-c", WITH_A_NEW_OP, entry, str(device)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


WITH_A_NEW_COMPOSITE = """
import dataclasses, sys, torch
from thunder_fuser.composites import COMPOSITES

entry, differentiated = COMPOSITES[torch.logaddexp], []

def watched(a, b):
    result, backward = entry.define(a, b)
    return result, lambda g: differentiated.append(g) or backward(g)

COMPOSITES[torch.logaddexp] = dataclasses.replace(entry, define=watched)

from thunder_fuser import fusions, why_unfused
from tests.backend.support import backend
from tests.frontend.support import assert_matches_eager, fx, jit, launches, randn

def fn(a, b):
    return torch.logaddexp(a, b * 2) + b.logaddexp(a)

for wrap in (jit, fx, backend):
    differentiated.clear()
    compiled = assert_matches_eager(fn, randn(sys.argv[1], 4, 1), randn(sys.argv[1], 8), wrap=wrap)
    assert len(fusions(compiled)) == 2 and launches(compiled) and not why_unfused(compiled), wrap
    assert len(differentiated) >= 2, wrap
"""


def test_one_entry_adds_a_composite_with_its_gradient(device, tmp_path):
    """Torch's decomposition would be fused too, so the script also watches that the entry's gradient is traced."""
    assert torch.logaddexp not in COMPOSITES, "the page needs another example"
    (entry,) = re.findall(r"^```python\n([^`]*^@composite[^`]*)```", PAGE, re.MULTILINE)
    package = shutil.copytree(ROOT / "thunder_fuser", tmp_path / "thunder_fuser")
    with (package / "composites/arithmetic.py").open("a") as file:
        file.write(entry)
    command = [sys.executable, "-c", WITH_A_NEW_COMPOSITE, str(device)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join((str(tmp_path), str(ROOT), *sys.path))}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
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
