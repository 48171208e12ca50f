"""Each recipe of docs/recipes.md, as the page has it, gives eager's results through both ways in, and is fused."""

import pytest
import torch

from ..ranks import run_two_ranks
from . import recipes

# For each section, its name for what it compiles.
ONE_PROCESS = {
    "Hugging Face's Trainer": "model",
    "Lightning": "model",
    "`generate`": "model",
    "An optimizer step": "update",
    "A loss in chunks": "loss_of",
}
TWO_RANKS = {"DDP": "wrapped", "FSDP2": "model"}
QUICK = {("Hugging Face's Trainer", "backend"), ("Lightning", "thunder"), ("An optimizer step", "backend")}


def cases(titles):
    pairs = [(title, way_in) for title in titles for way_in in recipes.BACKENDS]
    return [pytest.param(*pair, marks=[] if pair in QUICK else [pytest.mark.slow]) for pair in pairs]


def test_every_recipe_is_run():
    assert recipes.SECTIONS.keys() == ONE_PROCESS.keys() | TWO_RANKS.keys()


@pytest.mark.parametrize(("title", "way_in"), cases(ONE_PROCESS))
def test_a_recipe_matches_eager(title, way_in, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipes.check(title, way_in, ONE_PROCESS[title], tmp_path)


@pytest.mark.parametrize(("title", "way_in"), cases(TWO_RANKS))
def test_a_recipe_for_two_ranks_matches_eager(title, way_in, tmp_path):
    (tmp_path / "recipe").write_text("\n".join((title, way_in, TWO_RANKS[title])))
    run_two_ranks(recipes.__file__, tmp_path)


@pytest.mark.parametrize("wrong", [{"grad": torch.full((4,), 1.01)}, {"tokens": torch.tensor([7, 9])}])
def test_the_comparison_sees_a_small_error(wrong):
    expected = {"grad": torch.ones(4), "tokens": torch.tensor([7, 8])}
    with pytest.raises(AssertionError):
        recipes.assert_same_effects(expected | wrong, expected)
