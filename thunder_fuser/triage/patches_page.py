"""The tables of docs/thunder-patches.md, from the registry.

python -m thunder_fuser.triage.patches_page > docs/thunder-patches.md
"""

from __future__ import annotations

from collections.abc import Iterable

from ..executor import REGISTRY
from ..frontends.thunder.patches.registry import Change

_PAGE = """\
# What we change in Thunder

<!-- Generated from the registry: python -m thunder_fuser.triage.patches_page > docs/thunder-patches.md -->

Where Thunder 0.2.6 has a fault and no hook to mend it by, we wrap one of its functions. All such patches are in one
registry, `frontends/thunder/patches/`. `thunder-fuser doctor` shows the state of each.

- **A function that does not list `fuser_ex` goes straight to Thunder's own code.** The registry applies that gate.
- **All are checked before any is installed:** Thunder's version, and a checksum of each function that a patch assumes.
  If an essential patch does not fit, none is installed. Thunder then works as it does without us, and compiling with
  `fuser_ex` raises a `FusionError` that names the difference. It also does so if other code has since taken an
  essential patch away.
- A patch marked optional only saves time or improves a message. If it does not fit, it is skipped with a warning.

For each patch, `tests/frontend/test_patches.py` has a program that is right with it and wrong without it. What we mend
through Thunder's own hooks is in [models](models.md#what-else-differs-from-plain-thunder).

## For functions that list `fuser_ex`

{gated}
## For a newer torch

Without these Thunder does not run at all, so they apply to every function, but only where the installed torch needs
them. They are in `_thunder_fuser_compat.py`; see [getting started](getting-started.md).

{ungated}"""


def _table(changes: Iterable[Change]) -> str:
    rows = ["| Name | Wraps, in `thunder` | Without it | It |", "|---|---|---|---|"]
    for change in changes:
        name = f"`{change.name}`" + ("" if change.essential else " (optional)")
        targets = ", ".join(f"`{target.removeprefix('thunder.')}`" for target in change.targets)
        rows.append(f"| {name} | {targets} | {change.fault} | {change.remedy} |")
    return "".join(f"{row}\n" for row in rows)


def markdown() -> str:
    changes = list(REGISTRY.changes())
    return _PAGE.format(
        gated=_table(change for change in changes if change.is_gated),
        ungated=_table(change for change in changes if not change.is_gated),
    )


if __name__ == "__main__":
    print(markdown(), end="")
