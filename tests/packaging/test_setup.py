"""The set-up commands, short of installing anything."""

import os
import runpy
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def clone(tmp_path):
    clone = tmp_path / "a clone"
    shutil.copytree(ROOT / "scripts", clone / "scripts")
    for name in ("pyproject.toml", "_thunder_fuser_compat.py"):
        shutil.copy(ROOT / name, clone)
    return clone


def run(command, **variables):
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", "PIP_CONFIG_FILE": os.devnull, "PYTHON": sys.executable}
    environment = os.environ | offline | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_a_python_that_has_the_dependencies_is_used_as_it_is(clone):
    (clone / "tests").mkdir()
    (clone / "tests/test_one.py").write_text("def test_one():\n    pass\n")
    done = run([clone / "scripts/test", "-n0", "-k", "one or two"])
    assert done.returncode == 0, done.stderr
    assert "1 passed" in done.stdout
    assert not (clone / ".venv").exists()


def test_a_failed_installation_says_why_and_does_not_pass_for_done(clone):
    project = clone / "pyproject.toml"
    project.write_text(project.read_text().replace("lightning-thunder==", "lightning-thunder==0."))
    done = run([clone / "scripts/demo"], PYTHONPATH="")
    assert done.returncode == 1
    assert "Is there a network?" in done.stderr
    assert not list(clone.glob(".venv/installed-*"))


def test_the_newest_torch_gets_an_environment_of_its_own(clone):
    done = run([clone / "scripts/test", "--newest"], PYTHONPATH="")
    assert "Installing torch and the other dependencies in .venv-newest" in done.stderr
    assert (clone / ".venv-newest/bin/python").exists() and not (clone / ".venv").exists()


@pytest.mark.parametrize(
    ("version", "extras", "will_do"), [("2.8.0", [], False), ("2.9.0", ["test"], True), ("9.0.0", [], True)]
)
def test_any_torch_from_the_oldest_on_will_do(version, extras, will_do, monkeypatch):
    installed = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: version if name == "torch" else installed(name))
    has_dependencies = runpy.run_path(str(ROOT / "scripts/environment.py"))["has_dependencies"]
    assert bool(has_dependencies(extras, (ROOT / "pyproject.toml").read_text())) == will_do
