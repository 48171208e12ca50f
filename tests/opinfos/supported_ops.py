"""Writes docs/supported-ops.md from the executor's own tables: python -m tests.opinfos.supported_ops"""

import textwrap
from pathlib import Path

import torch
from thunder.core import prims
from thunder.core.symbol import Symbol

from thunder_fuser.frontends.thunder import claims
from thunder_fuser.frontends.thunder.bindings import BOUND_COMPOSITES, OWN_SYMBOLS
from thunder_fuser.frontends.thunder.prims import TRANSLATIONS
from thunder_fuser.frontends.thunder.tracing.rewrites import REWRITES
from thunder_fuser.frontends.thunder.tracing.torch_functions import DISTRUSTED
from thunder_fuser.ir import OPS, GraphBuilder, GraphError, Kind
from thunder_fuser.ir.graph import DTYPES, FLOAT8S, FLOATS, INTEGERS

PAGE = Path(__file__).parents[2] / "docs" / "supported-ops.md"
PRIMS = {symbol.id: symbol for symbol in vars(prims).values() if isinstance(symbol, Symbol)}
NO_WORK = (
    "ASSERT",
    "CHECK",
    "COMMENT",
    "CONSTRUCT",
    "DEL",
    "GET_GRAD",
    "PACK",
    "PRINT",
    "PUT_GRAD",
    "PYTHON",
    "RETURN",
)
NO_WORK += ("SHAPE", "SINK", "PY_", "UNPACK", "UPDATE_ALIASES")
GROUPS = {
    "Views": "broadcast_in_dim reshape shallow_copy slice squeeze stride_order transpose",
    "Reductions": "amax amin argmax argmin prod std sum var var_mean",
    "Indirect loads": "embedding gather take take_along_axis",
    "Random numbers": "randn uniform",
    "With `THUNDER_FUSER_ENABLE=matmul`, by ATen": "linear matmul",
}
FAMILIES = {"bool": DTYPES[:1], "integers": INTEGERS, "floats": FLOATS}


def listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def names_of(ids):
    return [PRIMS[id].name for id in ids if id in PRIMS]


def dtypes_of(op):
    """In words, the dtypes for which the op's type rule takes some number of operands."""

    def takes(dtype, arity):
        g = GraphBuilder()
        try:
            return bool(g.apply(op, *[g.input((2,), dtype)] * arity))
        except GraphError:
            return False

    taken = {dtype for dtype in DTYPES if any(takes(dtype, arity) for arity in (1, 2, 3))}
    words = [word for word, family in FAMILIES.items() if taken.issuperset(family)]
    rest = taken.difference(*(FAMILIES[word] for word in words))
    return ", ".join([*words, *(str(dtype).removeprefix("torch.") for dtype in DTYPES if dtype in rest)])


def page():
    groups = {title: {prims.PrimIDs[name.upper()] for name in names.split()} for title, names in GROUPS.items()}
    assert TRANSLATIONS.keys() >= set().union(*groups.values())
    by_dtypes, others = {}, []
    of_aten = (name for name, op in OPS.items() if op.kind is Kind.ELEMENTWISE and hasattr(torch.ops.aten, name))
    for name in {*names_of(set(TRANSLATIONS).difference(*groups.values())), *of_aten}:
        if name in OPS and name != "where" and (dtypes := dtypes_of(name)):
            by_dtypes.setdefault(dtypes, []).append(name)
        else:
            others.append(name)
    rows = [(f"Elementwise on {dtypes}", names) for dtypes, names in sorted(by_dtypes.items())]
    rows += [(title, names_of(ids)) for title, ids in groups.items()] + [("Others", others)]
    unfused = {id for id in PRIMS if isinstance(id, prims.PrimIDs) and not id.name.startswith(NO_WORK)}
    unfused -= {*TRANSLATIONS}
    own = {symbol.id for symbol in OWN_SYMBOLS.values()}
    composites = {str(id).rpartition(".")[2].strip("_") for id in BOUND_COMPOSITES if id not in own}
    composites |= {function.__name__ for function in OWN_SYMBOLS} - {"with_item"}
    paragraphs = [
        "# Supported ops",
        "<!-- Generated: python -m tests.opinfos.supported_ops -->",
        "A PyTorch op is fused when it is a composite below, when Thunder decomposes it into the prims below, or when "
        "[torch's own definition](models.md#how-a-torch-call-is-traced) of it and of its gradient has only ATen ops "
        "that we translate. Any other op stays with torch, and `thunder_fuser.why_unfused(compiled)` says why. "
        "[Limits](limits.md) has the bounds on sizes.",
        f"The dtypes are {', '.join(f'`{str(dtype)[6:]}`' for dtype in DTYPES)}. "
        f"{' and '.join(f'`{str(dtype)[6:]}`' for dtype in FLOAT8S)} are cast and moved, and have no arithmetic.",
        "## Fused prims",
        "\n".join(["| Kind | Prims |", "|---|---|", *(f"| {title} | {listed(names)} |" for title, names in rows)]),
        "## Composites, with a forward and a gradient of our own",
        listed(composites),
        "## Ops that are traced as others",
        "These are common, and Thunder lacks them or gets the values or the strides of some calls wrong.",
        listed({function.__name__.replace("special_", "special.") for function in REWRITES}),
        "## Ops whose form in Thunder is never used",
        "Where no composite takes the call, these get torch's definition, as do all that Thunder only lists by name.",
        listed({function.__name__ for function in DISTRUSTED}),
        "So does a call whose form in Thunder holds one of the following, in the cases that the reason names. "
        "Attention, and `to` with a `memory_format`, are run whole by torch.",
        "\n".join(
            [
                "| Op | Why |",
                "|---|---|",
                *(f"| `{op}` | {why} |" for op, (why, _) in sorted(claims._KEPT_WHOLE.items())),
            ]
        ),
        "## Prims that stay with torch",
        "A call that a composite takes is never decomposed into these.",
        listed(names_of(unfused)),
    ]
    return "\n\n".join(text if text.startswith("|") else textwrap.fill(text, 120) for text in paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
