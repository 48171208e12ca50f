"""Runs the Python examples of the README and the docs, and checks what they cite. CONTRIBUTING.md has the rules."""

import ast
import re
import runpy
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from textwrap import dedent

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), ROOT / "benchmarks/README.md"]
BLOCK = re.compile(r"^( *<!-- not run: .+ -->\n+)? *```python\n((?s:.*?))^ *```$", re.MULTILINE)
RECIPES = ROOT / "docs/recipes.md"  # test_recipes.py runs each of its sections by itself.
SOURCE_FOLDERS = ("thunder_fuser", "tests", "benchmarks", "examples", "scripts", "docs")
NOT_OURS = {"train.py", "small.py", "FOLDER/report.md", "thunder_fuser_HASH.cu"}  # The reader has or makes these.


def examples(text):
    return [dedent(code) for opted_out, code in BLOCK.findall(text) if not opted_out]


def name_of(page):
    return str(page.relative_to(ROOT))


def fn(x):
    return (x * 2).softmax(-1)


def run_examples(page, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"fn": fn, "x": torch.randn(8, 64, device=device)}
    for number, code in enumerate(examples(page.read_text()), 1):
        if device == "cpu":
            code = re.sub(r"""(["'])cuda\1""", '"cpu"', code).replace(".cuda()", ".cpu()")
        script = tmp_path / f"example_{number}.py"
        script.write_text(code)
        names = runpy.run_path(str(script), names)
        if "def test_repro" in code:
            names["test_repro"]()


@pytest.mark.parametrize("page", [p for p in PAGES if p != RECIPES and examples(p.read_text())], ids=name_of)
def test_examples_run(page, device, tmp_path, monkeypatch):
    run_examples(page, device, tmp_path, monkeypatch)


def test_only_a_marked_example_is_left_out():
    text = "<!-- not run: it waits -->\n```python\na\n```\n```sh\nb\n```\n\n  ```python\n  c\n\n  d\n  ```\n"
    assert examples(text) == ["c\n\nd\n"]


def without_blocks(text):
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", without_blocks(page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(text, page):
    prose = re.sub(r"`[^`\n]*`", "", without_blocks(text))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def expanded(path):
    """As a shell expands `test_{a,b}.py`."""
    found = re.fullmatch(r"(.*)\{(.*)\}(.*)", path)
    return [found[1] + choice + found[3] for choice in found[2].split(",")] if found else [path]


def missing_tests(text):
    """Of those named as tests/PATH or tests/PATH::FUNCTION, also in commands."""
    for paths, function in re.findall(r"(?<![\w/])(tests/(?:[\w/.]|\{[\w,]+\})*\w)(?:::(\w+))?", text):
        for path in expanded(paths):
            if not (ROOT / path).exists():
                yield path
            elif function and function not in functions_of(ROOT / path):
                yield f"{path}::{function}"


def functions_of(path):
    return {node.name for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef)}


@cache
def source_paths():
    paths = [*ROOT.glob("*"), *(path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*"))]
    return [f"/{name_of(path)}{'/' if path.is_dir() else ''}" for path in paths if "__pycache__" not in path.parts]


def missing_paths(text):
    """Of the files and folders that stand alone in backticks. A page may give only the end of a path."""
    for path in re.findall(r"`(\w[\w/*.-]*(?:\.(?:py|cuh|cu|h|cpp|md)|/))`", without_blocks(text)):
        if path not in NOT_OURS and not any(fnmatchcase(known, f"*/{path}") for known in source_paths()):
            yield path


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    assert list(broken_links(page.read_text(), page)) == []


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=name_of)
def test_cited_tests_and_sources_exist(page):
    assert [*missing_tests(page.read_text()), *missing_paths(page.read_text())] == []


def test_a_stale_reference_is_found():
    links = "[a](gone.md) [b](api.md#gone) [c](#gone) [d](api.md#python) [e](#python)"
    assert list(broken_links(links, ROOT / "docs/api.md")) == ["gone.md", "api.md#gone", "#gone"]
    tests = "pytest tests/packaging/test_{api,gone}.py, `tests/ranks.py::gone` and tests/ranks.py::run_two_ranks."
    assert list(missing_tests(tests)) == ["tests/packaging/test_gone.py", "tests/ranks.py::gone"]
    paths = "`ir/gone.py` `gone/` `ir/ops.py` `codegen/` `codegen/lower_*.py` `r/ops.py`"
    assert list(missing_paths(paths)) == ["ir/gone.py", "gone/", "r/ops.py"]
