"""The table of options, for the terminal and as docs/options.md."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..debug_options import COMPILER_OPTIONS, DEBUG, DEBUG_OPTIONS, DISABLE, DUMP, ENABLE, VARIABLES
from . import display

_SUMMARIES = {
    DEBUG: "All are off by default. The variable takes them as in `print_repros,save_repros=DIR`. It also holds for "
    "code that is already compiled, and a function that names a folder keeps it. For a folder with a comma in its "
    'name, pass a dict: `options(debug={"save_repros": folder})`.',
    DUMP: "Each name shows something, and changes nothing that runs. `launch_params` and `perf` print at each call. "
    "The others print once for each fusion and set of strides, even if its kernels come from the cache.",
    ENABLE: "Each name turns something on.",
    DISABLE: "Each name turns something off.",
}

_INTRODUCTION = """\
# Options

<!-- Generated from thunder_fuser/debug_options.py: thunder-fuser options --markdown > docs/options.md -->

What concerns one compiled function is an entry of `thunder.DebugOptions`. Import `thunder_fuser` before you make one.
`THUNDER_FUSER_DEBUG` turns those entries on for all compiled code. What concerns the compiler is in three more
comma-separated variables. `thunder_fuser.options` adds to all four for the length of a `with` block, in all threads.

```python
import thunder
import thunder_fuser

fast = thunder.jit(fn, executors=[thunder_fuser.fuser_ex], debug_options=thunder.DebugOptions(print_repros=True))
with thunder_fuser.options(dump="segments,cuda_kernel", disable="vectorize", debug="check_nans"):
    fast(x)
```

Spaces, letter case and empty items do not matter. An unknown name is an error that suggests the nearest one.
Whatever changes a kernel is part of the cache key. `emulator` and `matmul` decide what is claimed, so they must be in
force when Thunder traces the function. `thunder-fuser options` prints these tables.
"""


def _sections() -> Iterator[tuple[str, str, Mapping[str, str]]]:
    entries = {name: entry.help for name, entry in DEBUG_OPTIONS.items()}
    yield f"thunder.DebugOptions and {DEBUG}", _SUMMARIES[DEBUG], entries
    for variable, names in COMPILER_OPTIONS.items():
        yield variable, _SUMMARIES[variable], names
    yield "Other variables", "Each holds one value.", VARIABLES


def markdown() -> str:
    parts = [_INTRODUCTION]
    for title, summary, names in _sections():
        rows = "".join(f"| `{name}` | {meaning} |\n" for name, meaning in names.items())
        parts.append(f"## {title}\n\n{summary}\n\n| Name | Meaning |\n|---|---|\n{rows}")
    return "\n".join(parts)


def show() -> None:
    for title, summary, names in _sections():
        display.heading(title)
        display.say(summary)
        display.table([(name, meaning.replace("`", "")) for name, meaning in names.items()])
