"""A target with the figure that a run gives for it, and whether that meets it."""

import operator
from typing import NamedTuple

_COMPARISONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


class Target(NamedTuple):
    measure: str
    goal: str
    figure: str
    met: bool | None  # None if the run does not show it.


def target_for(measure, comparison, goal, figure, form="{:.2f}x", note="", complete=True):
    wanted = f"{comparison} {form.format(goal)}"
    if figure is None:
        return Target(measure, wanted, "not measured", None)
    met = _COMPARISONS[comparison](figure, goal)
    return Target(measure, wanted, form.format(figure) + note, met if complete or not met else None)


def for_all_rows(measure, verdicts, complete):
    if not verdicts:
        return Target(measure, "every row", "not measured", None)
    missed = [name for name, verdict in verdicts.items() if not verdict]
    figure = f"{len(verdicts) - len(missed)} of {len(verdicts)}" + (f" (not {', '.join(missed[:4])})" if missed else "")
    return Target(measure, "every row", figure, not missed and (complete or None))


def ratio_of(ours, theirs):
    return ours / theirs if ours and theirs else None


def by_name_and_runner(records):
    return {(record["name"], record["runner"]): record for record in records}
