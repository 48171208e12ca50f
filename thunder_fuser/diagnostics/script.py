"""Prints a call as a repro script."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields

from ..ir.printer import format_graph, literal
from ..scheduling.target import Target
from .arguments import CpuScalar, Input
from .call_spec import FORMAT, CallSpec
from .script_text import enclose, inert


def render(call: CallSpec, title: str, comments: Sequence[str]) -> str:
    """The text of the script. It looks for saved inputs beside itself, under its own name with the suffix .npz."""
    kinds = {type(arg).__name__ for arg in call.args if isinstance(arg, Input | CpuScalar)}
    names = sorted({"GraphBuilder", "Repro", "Target", *kinds})
    settings = [
        f"{name}={value!r}"
        for name, value in (
            ("device", call.device),
            ("enable", sorted(call.enable)),
            ("disable", sorted(call.disable)),
            ("overrides", {position: dict(override) for position, override in sorted(call.overrides.items())}),
            ("check_nans", call.check_nans),
        )
        if value
    ]
    if call.saved_inputs:
        settings.append('saved_inputs=Path(__file__).with_suffix(".npz")')
    body = [
        *(f"# {comment}" for comment in comments),
        *(["from pathlib import Path"] if call.saved_inputs else []),
        "import torch",
        f"from thunder_fuser.repro import {', '.join(names)}",
        "",
        *format_graph(call.graph).splitlines(),
        "",
        "repro = Repro(",
        "    graph,",
        f"    format={FORMAT},",
        "    args=[",
        *(f"        {literal(arg)}," for arg in call.args),
        "    ],",
        *_target_lines(call.target),
        *(f"    {setting}," for setting in settings),
        ")",
        "",
        "def test_repro():",
        "    repro.check()",
        "",
        'if __name__ == "__main__":',
        "    repro.main()",
    ]
    return enclose(title, map(inert, body))


def _target_lines(target: Target) -> list[str]:
    name, *numbers = (
        f"{entry.name}={value!r}" for entry in fields(target) if (value := getattr(target, entry.name)) != entry.default
    )
    first, rest = ", ".join([name, *numbers[:2]]), ", ".join(numbers[2:])
    return [f"    target=Target({first},", f"                  {rest}),"]
