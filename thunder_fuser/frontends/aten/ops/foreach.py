"""The `foreach` ops, as one elementwise op for each tensor. The compiler packs those into a few launches.

`_foreach_norm` stays with torch, which takes a few launches for any number of tensors.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ....composites import Traced
from ....composites.table import fits
from ....ir.infer import require
from .table import OpTranslation, aten, translates, translation_for

_NAMES = """
abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min copy cos cosh div erf erfc exp expm1 floor lerp lgamma
log log10 log1p log2 maximum minimum mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc
"""


def _for_each(single: OpTranslation, outs: Sequence[Traced], *args: Any, **kwargs: Any) -> list[Traced]:
    require(not any(isinstance(x, Traced) and x.ndim for x in args), "it takes its factors from one tensor")
    calls = [(out, *(x[at] if isinstance(x, Sequence) else x for x in args)) for at, out in enumerate(outs)]
    require(fits(single.function, calls[0], kwargs), "it has arguments that no kernel takes")
    return [single.function(*call, **kwargs) for call in calls]


for _name in _NAMES.split():
    translates(getattr(aten, f"_foreach_{_name}"), takes_numbers=True)(
        partial(_for_each, translation_for(getattr(aten, _name)))  # type: ignore[arg-type]
    )


@translates(aten._foreach_zero)
def _zero(outs: Sequence[Traced], tensors: Sequence[Traced]) -> list[Traced]:
    return [out.zeros_like() for out in outs]
