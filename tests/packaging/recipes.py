"""Runs a section of docs/recipes.md, compiled and in eager. `python recipes.py RANK FOLDER` is one of two ranks."""

import re
import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from thunder_fuser import fusions, why_unfused

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
SECTIONS = {
    title: re.findall(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    for title, text in re.findall(r"^## (.+?)\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL)
}
BACKENDS = dict(zip(("backend", "thunder"), SECTIONS.pop("Choose a backend"), strict=True))
(SETUP,) = SECTIONS.pop("A model and data")


def run(code, names, folder):
    script = folder / f"block_{len(list(folder.iterdir()))}.py"  # Dynamo and the repros read the source.
    script.write_text(code)
    return runpy.run_path(str(script), names)


def snapshot(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def effects(names, before):
    """What the recipe has left: each parameter's change and gradient, and any generated tokens and logits."""

    def whole(x):
        return (x.full_tensor() if isinstance(x, DTensor) else x).detach().cpu()

    found = {}
    if output := names.get("output"):
        found |= {"tokens": whole(output.sequences), "logits": whole(torch.stack(output.logits))}
    for name, parameter in names["model"].named_parameters():
        found[f"{name} changed by"] = whole(parameter) - before[name].cpu()
        if parameter.grad is not None:
            found[f"{name}.grad"] = whole(parameter.grad)
    return found


def run_recipe(title, way_in, folder, rank=0):
    torch.manual_seed(0)
    torch.compiler.reset()
    names = run(BACKENDS[way_in] + SETUP, {}, folder)
    names["batch"] = names["batch"].roll(rank)  # Each rank has data of its own.
    names["model"].generation_config.update(return_dict_in_generate=True, output_logits=True)
    before = snapshot(names["model"])
    names = run("".join(SECTIONS[title]), names, folder)
    return names, effects(names, before)


def assert_same_effects(actual, expected):
    assert actual.keys() == expected.keys() and any(x.any() for x in expected.values())
    for name, theirs in expected.items():
        allowed = 1e-3 * theirs.norm() if theirs.is_floating_point() else 0
        assert (actual[name] - theirs).double().norm() <= allowed, name


def check(title, way_in, compiled, folder, rank=0):
    """`compiled` is the recipe's name for what it compiles."""
    with torch.compiler.set_stance("force_eager"):
        _, expected = run_recipe(title, way_in, folder, rank)
    names, actual = run_recipe(title, way_in, folder, rank)
    assert_same_effects(actual, expected)
    subject = names["backend" if way_in == "thunder" else compiled]
    assert any(segment.cuda_source for fusion in fusions(subject) for segment in fusion.segments), "nothing was fused"
    assert not any("Inductor" in reason for reason in why_unfused(subject)), why_unfused(subject)


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    (scripts := folder / f"rank_{rank}").mkdir()
    check(*(folder / "recipe").read_text().splitlines(), scripts, rank)
    dist.destroy_process_group()
