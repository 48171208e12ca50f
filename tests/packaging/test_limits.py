"""docs/limits.md gives the numbers that the code has."""

import re
from pathlib import Path

import pytest

from thunder_fuser.frontends.aten import compiled_graph, graph_store
from thunder_fuser.ir import simplify
from thunder_fuser.ir.graph import MAX_TOP_K, STORABLE
from thunder_fuser.program import products
from thunder_fuser.runtime import autotune, disk_cache, executable, plan_cache
from thunder_fuser.runtime.cuda import cards
from thunder_fuser.scheduling.segments import packing, segmenter, units

PAGE = (Path(__file__).parents[2] / "docs/limits.md").read_text()
LIMITS = {
    "Card": f"NVIDIA, sm_{cards.OLDEST_ARCH}",
    "Dtypes": ", ".join(f"`{str(dtype).removeprefix('torch.')}`" for dtype in STORABLE),
    "`topk`": f"k up to {MAX_TOP_K},",
    "Linear layers": f"Up to {products._MAX_ROWS} rows, with at least {products._MIN_INNER} inputs "
    f"and {products._MIN_OUTPUTS}",
    "Terms": units.MAX_TERMS,
    "Tensors that are read": units.MAX_LOADS,
    "Values that are stored": segmenter.MAX_UNITS,
    "Nested reshapes": units.MAX_RESHAPES,
    "Pieces of one": simplify.MAX_CAT_PIECES,
    "Parameters": packing.MAX_PACKED_PARAMETERS,
    "Plans": executable._MAX_PLANS,
    "Shared plans": plan_cache.MAX_PLANS,
    "Translations of one graph,": compiled_graph._MAX_SPECIALIZATIONS,
    "Translations of one graph in": graph_store.MAX_TRANSLATIONS,
    "Disk cache": f"{disk_cache.MAX_BYTES // 2**20} MiB,",
    "Schedules that": autotune.MAX_CANDIDATES,
}


@pytest.mark.parametrize("row", LIMITS)
def test_the_page_has_the_limit_of_the_code(row):
    (stated,) = re.findall(rf"^\| {row}[^|]*\| ([^|]*)", PAGE, re.MULTILINE)
    assert stated.startswith(f"{LIMITS[row]} ")
