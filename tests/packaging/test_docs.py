"""Runs the Python examples of the README and the docs. CONTRIBUTING.md has the rules for writing one."""

import re
import runpy
from pathlib import Path
from textwrap import dedent

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), ROOT / "benchmarks/README.md"]
BLOCK = re.compile(r"^( *<!-- not run: .+ -->\n+)? *```python\n((?s:.*?))^ *```$", re.MULTILINE)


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


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page.read_text())], ids=name_of)
def test_examples_run(page, device, tmp_path, monkeypatch):
    run_examples(page, device, tmp_path, monkeypatch)


def test_only_a_marked_example_is_left_out():
    text = "<!-- not run: it waits -->\n```python\na\n```\n```sh\nb\n```\n\n  ```python\n  c\n\n  d\n  ```\n"
    assert examples(text) == ["c\n\nd\n"]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!\w+:)([^)#\s]+)[^)]*\)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
