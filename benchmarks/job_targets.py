"""The targets for whole jobs, and the check of each job's outcome against eager's."""

import math
import statistics

from .job_definitions import JOBS
from .verdicts import by_name_and_runner, for_all_rows, ratio_of, target_for

OURS = ("fuser", "backend", "backend_graphs")
_MANY_LENGTHS = "llama_200_lengths"  # Thunder would trace each of them.
_WITH_GRAPHS = {"llama_decode": 0.8, "t5": 0.95, "qwen3_moe": 0.95}
_UNPADDED = ("llama", "llama_loss_only", "gpt2", "bert", "llama_16_layers", "qwen3_moe")
_CHECKED = (*OURS, "inductor_no_mask")  # That peer runs a changed model.
# Of the 2-norm. They allow for bfloat16, and for dropout masks that differ from eager's.
_TOLERANCES = {"loss": 0.01, "gradient norm": 0.05, "logits": 0.05, "update": 0.01}


def runners_for(name):
    with_graphs = ("graphs", "backend_graphs") if name in _WITH_GRAPHS else ()
    peers = ("inductor", "inductor_no_mask") if name in _UNPADDED else ("inductor",)
    return ("eager", *peers, "backend", *(() if name == _MANY_LENGTHS else ("fuser",)), *with_graphs)


def _difference(ours, eagers):
    for key, expected in eagers.items():
        error = math.dist(ours[key], expected) / math.hypot(*expected)
        if not error <= _TOLERANCES[key]:
            return f"its {key} differs from eager's by {error:.1%}"
    return None


def disagreements(records):
    """For each checked run that has an eager one beside it: how it differs from that, or None."""
    eager = {record["name"]: record.get("outcome") for record in records if record["runner"] == "eager"}
    return {
        f"{record['name']} {record['runner']}": _difference(record["outcome"], eager[record["name"]])
        for record in records
        if record["runner"] in _CHECKED and "outcome" in record and eager.get(record["name"])
    }


def job_targets(records):
    runs = by_name_and_runner(records)

    def figure(name, runner, key):
        return runs.get((name, runner), {}).get(key)

    def over_jobs(measure, runner, key, goal, *, worst=False, peer="inductor"):
        names = [name for name in JOBS if {runner, peer} <= set(runners_for(name))]
        ratios = {name: ratio_of(figure(name, runner, key), figure(name, peer, key)) for name in names}
        ratios = {name: ratio for name, ratio in ratios.items() if ratio}
        found = (max if worst else statistics.geometric_mean)(ratios.values()) if ratios else None
        note = f" ({max(ratios, key=ratios.get)})" if worst and ratios else ""
        note += f" (only {len(ratios)} of {len(names)} jobs)" if len(ratios) < len(names) else ""
        measure = f"jobs, {'thunderfx' if runner == 'fuser' else runner}: {measure} over torch.compile's"
        measure += f" without the mask, {len(names)} unpadded jobs" if peer == "inductor_no_mask" else ""
        return target_for(measure, "at most", goal, found, note=note, complete=len(ratios) == len(names))

    if not records:
        return
    for runner, mean, worst in (("backend", 0.8, 1.0), ("fuser", 0.9, 1.15)):
        yield over_jobs("step", runner, "step_ms", mean)
        yield over_jobs("worst step", runner, "step_ms", worst, worst=True)
        yield over_jobs("worst peak memory", runner, "peak_gib", 1.02, worst=True)
    yield over_jobs("step", "backend", "step_ms", 1.0, peer="inductor_no_mask")
    yield over_jobs("three cold passes", "backend", "cold_s", 0.5)
    for name, goal in _WITH_GRAPHS.items():
        ratio = ratio_of(figure(name, "backend_graphs", "step_ms"), figure(name, "graphs", "step_ms"))
        yield target_for(f"{name}, CUDA graphs: step over torch.compile's", "at most", goal, ratio)
    peak = figure("llama_loss_only", "backend", "peak_gib")
    yield target_for("llama_loss_only: peak memory", "at most", 5.0, peak, "{:.2f} GiB")
    ratio = ratio_of(*(figure(name, "backend", "step_ms") for name in ("llama_loss_only", "llama")))
    yield target_for("llama_loss_only: step over llama's", "at most", 1.05, ratio)
    yield from _many_lengths(*(runs.get((_MANY_LENGTHS, runner), {}) for runner in ("backend", "inductor")))
    verdicts = {name: how is None for name, how in disagreements(records).items()}
    is_complete = len(verdicts) == sum(record["runner"] in _CHECKED for record in records)
    yield for_all_rows("jobs: the outcome agrees with eager's", verdicts, is_complete)


def _many_lengths(ours, theirs):
    for measure, key, goal in (("three cold passes", "cold_s", 0.5), ("time outside the libraries", "other_ms", 0.75)):
        ratio = ratio_of(ours.get(key), theirs.get(key))
        yield target_for(f"{_MANY_LENGTHS}: {measure} over torch.compile's", "at most", goal, ratio)
    late = sum(4 * position >= ours["steps"] for position in ours["compiling"]) if "compiling" in ours else None
    yield target_for(f"{_MANY_LENGTHS}: lengths past the first quarter that compile anything", "at most", 5, late, "{}")
