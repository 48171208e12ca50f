"""Thunder's cures for a newer torch. They are made at import, so their tests run in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from _thunder_fuser_compat import CURES
from thunder_fuser import why_unfused
from thunder_fuser.diagnostics.versions import NEWEST_TESTED_TORCH

from .support import assert_matches_eager, fx, randn

ROOT = Path(__file__).parents[2]
# Without our executor, which would hide the lazy graph modules.
TRAIN = """
import thunder, torch
from thunder.dynamo import thunderfx

class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return g * 3

class Inherited(Tripled):
    pass

x = torch.ones(2, requires_grad=True)
thunder.jit(lambda x: Tripled.apply(x) + Inherited.apply(x))(x).sum().backward()
thunderfx(lambda x: x * x)(x).sum().backward()
assert x.grad.tolist() == [8, 8], x.grad
"""
FAULTS = {
    "named_tensor_methods": "has no attribute 'align_as'",
    "function_apply_key": "has no attribute '__func__'",
    "function_apply_call": "KeyError: None",
    "lazy_graph_modules": "thunderfx(lambda",
}


def python(script):
    """The entry point is off, so only the script installs the cures."""
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    return subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True)


def without(names):
    return (
        "import _thunder_fuser_compat as compat\n"
        f"compat.CURES = [cure for cure in compat.CURES if cure.name not in {names!r}]\n"
        "compat.install()\n"
    )


def test_thunder_trains_with_just_the_cures_that_this_torch_needs():
    done = python(without([]) + TRAIN + "print(*map(compat.state, compat.CURES), sep='\\n')")
    assert done.returncode == 0, done.stderr
    expected = ["installed" if cure.is_needed() else "not needed with this torch" for cure in CURES]
    assert done.stdout.splitlines() == expected


@pytest.mark.parametrize("cure", CURES, ids=lambda cure: cure.name)
def test_the_fault_shows_without_its_cure(cure, tmp_path):
    if not cure.is_needed():
        pytest.skip("this torch does not need it")
    script = tmp_path / "train.py"  # A file, so that the traceback quotes the line that failed.
    script.write_text(without([cure.name]) + TRAIN)
    done = python(f"import runpy; runpy.run_path({str(script)!r})")
    assert done.returncode == 1
    assert FAULTS[cure.name] in done.stderr


@pytest.mark.parametrize(("ahead", "count"), [pytest.param(0, 0, marks=pytest.mark.slow), (1, 1)])
def test_only_a_torch_newer_than_any_tested_gets_a_warning_and_only_one(ahead, count):
    major, minor = NEWEST_TESTED_TORCH
    version = f"{major}.{minor + ahead}.1.dev20270101+cu130"
    done = python(f"""
import warnings, thunder_fuser, torch
warnings.filterwarnings("always", "thunder_fuser")
torch.__version__ = type(torch.__version__)({version!r})
import thunder
for size in (2, 3):
    x = torch.ones(size)
    assert torch.equal(thunder.jit(torch.clone, executors=[thunder_fuser.fuser_ex])(x), x)
""")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(f"tested with torch up to {major}.{minor}, and this is torch {version}") == count


@pytest.mark.parametrize("name", ["T", "mT", "H", "mH"])
def test_thunderfx_cuts_at_no_transpose(name, device):
    """A newer Dynamo records these attributes as ATen ops."""

    def layer(x):
        return getattr(x.sin(), name) * x

    def fn(x):
        return checkpoint(layer, layer(x), use_reentrant=False) + torch.ops.aten.numpy_T(x)

    assert not why_unfused(assert_matches_eager(fn, randn(device, 8, 8), wrap=fx))
