"""The Python examples that a release's docs showed run unchanged on every later release.

Each file of released_examples/ has the examples of one page, and is never edited. A new release adds its own files.
Of the recipes they hold only the choice of a backend, since the rest calls other libraries alone.
"""

import hashlib
from pathlib import Path

import pytest
import torch

from thunder_fuser import fusions

from ..frontend.support import assert_matches_eager
from .test_docs import PAGES, examples, run_examples
from .test_extending import register

FOLDER = Path(__file__).with_name("released_examples")
CHECKSUMS = {"0.1.0": "412359c6e503f22e", "0.2.0": "ceb2fcd7545fadf1"}
TODAYS = {code for page in PAGES for code in examples(page.read_text())}


def unless_still_in_the_docs(page):
    """A page's examples share a namespace, so if one of them has left the docs, all of them run."""
    is_unchanged = TODAYS.issuperset(examples(page.read_text()))
    skip = pytest.mark.skipif(is_unchanged, reason="today's docs have the same examples, and their tests run them")
    return pytest.param(page, marks=skip, id=page.stem)


def test_no_released_example_was_edited():
    texts = {}
    for page in sorted(FOLDER.glob("*.md")):
        texts.setdefault(page.name.partition("-")[0], []).append(page.name + page.read_text())
    found = {release: hashlib.sha256("".join(parts).encode()).hexdigest()[:16] for release, parts in texts.items()}
    assert found == CHECKSUMS


@pytest.mark.parametrize("page", [unless_still_in_the_docs(page) for page in sorted(FOLDER.glob("*.md"))])
def test_released_examples_run(page, device, tmp_path, monkeypatch):
    run_examples(page, device, tmp_path, monkeypatch)


@pytest.mark.parametrize("page", [unless_still_in_the_docs(page) for page in sorted(FOLDER.glob("*-extending.md"))])
def test_the_released_scheduler_still_schedules(page, device, monkeypatch):
    """Running that example only defines the function, so this test calls it."""
    register(*examples(page.read_text()), monkeypatch)
    compiled = assert_matches_eager(lambda a: a * 2 + 1, torch.rand(8, 9, device=device))
    assert [segment.scheduler for segment in fusions(compiled)[0].segments] == ["small"]
