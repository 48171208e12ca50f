"""The public surface is what docs/api.md lists, and no more."""

import re
from pathlib import Path

import pytest
import torch

import thunder_fuser
from thunder_fuser import repro
from thunder_fuser.cli import main
from thunder_fuser.debug_options import BACKEND_MODES
from thunder_fuser.scheduling.schedulers import SCHEDULERS

from ..frontend.support import jit

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/api.md").read_text()


def first_column(header):
    table = PAGE[PAGE.index(f"| {header} |") :].partition("\n\n")[0]
    return re.findall(r"^\| `([\w.]+)", table, re.MULTILINE)


def test_the_page_lists_every_public_name():
    listed = first_column("Name in `thunder_fuser`")
    assert sorted(listed) == dir(thunder_fuser) == sorted([*thunder_fuser.__all__, "__version__"])
    assert all(hasattr(thunder_fuser, name) for name in listed)
    assert [name for name in repro.__all__ if f"`{name}`" not in PAGE] == []


def test_a_fusion_has_what_the_page_lists(device):
    jitted = jit(torch.sin)
    jitted(torch.ones(4, device=device))
    (fusion,) = thunder_fuser.fusions(jitted)
    listed = first_column("Of a fusion")
    assert len(listed) == 5
    for name in listed:
        assert hasattr(fusion.segments[0] if name.startswith("segment.") else fusion, name.removeprefix("segment."))


def test_the_page_lists_every_scheduler_and_mode():
    assert [name for name in (*SCHEDULERS, *BACKEND_MODES) if f"`{name}`" not in PAGE] == []


def test_the_docs_list_every_command(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    commands = set(re.findall(r"^ {4}(\w+) ", capsys.readouterr().out, re.MULTILINE))
    table = (ROOT / "docs/reporting-a-crash.md").read_text().partition("| Command | What it does |")[2]
    assert commands == set(re.findall(r"^\| `(\w+)", table, re.MULTILINE)) != set()


def test_the_package_and_its_metadata_have_one_version():
    assert f'\nversion = "{thunder_fuser.__version__}"\n' in (ROOT / "pyproject.toml").read_text()
