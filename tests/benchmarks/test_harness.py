import itertools
import json
import math
import threading
import time

import pytest
import torch

from benchmarks import __main__ as kernels
from benchmarks import jobs, models, report
from benchmarks.gpu_lock import GpuLock
from benchmarks.job_definitions import JOBS
from benchmarks.model_steps import MODELS, breakdown, build, make
from benchmarks.pool import Pool
from benchmarks.rows import TABLES, worst_error
from benchmarks.runners import foreign_kernels, run_pass
from benchmarks.targets import PEERS, targets
from benchmarks.timing import Event, split_at, summarize

from .jobs import Hangs, Job


def overlap(a, b):
    return a[0] < b[1] and b[0] < a[1]


def test_a_job_is_timed_alone_and_survives_the_faults_of_others():
    jobs = [Job("dies"), Job(), Job("raises"), *(Job() for _ in range(4))]
    Pool(2, {}, lambda job, stage: None).run(jobs)
    assert "exit code 7" in jobs[0].record["failed"]
    assert "ValueError: planted" in jobs[2].record["failed"]
    sound = [job.record for job in (jobs[1], *jobs[3:])]
    assert all(record["same_process"] and "failed" not in record for record in sound)
    for a, b in itertools.permutations(sound, 2):
        assert not any(overlap(a["timed"], b[span]) for span in ("timed", "compile", "locked"))
        assert not overlap(a["locked"], b["locked"])


def test_a_job_that_hangs_is_given_up():
    job = Hangs()
    Pool(1, {}, lambda job, stage: None, compile_limit=1).run([job])
    assert job.record == {"failed": "it took too long"}


def test_waiting_for_the_card_is_no_compile_time(tmp_path):
    ours, theirs = GpuLock(), GpuLock()
    ours.path = theirs.path = tmp_path / "lock"
    taken = threading.Event()

    def hold():
        with theirs.held():
            taken.set()
            time.sleep(1)

    threading.Thread(target=hold).start()
    taken.wait()
    assert ours.seconds_of(ours.held()(lambda: None)) < ours.waited


def test_events_become_a_median_for_each_kernel():
    flush = Event("flush", 90)
    events = [Event("earlier", 5), flush, flush]
    for first, second in ((10, 1), (30, 2), (11, 3)):
        events += [flush, Event("a", first), Event("b", second)]
    events += [flush, Event("b", 1)]
    assert summarize(split_at("flush", events)) == {"us": 14, "kernels": [["a", 11], ["b", 2]]}


def test_kernels_are_told_apart():
    segments = [{"bytes": 100, "launches": [["reduction_sum", 4, 32], ["reduction_sum_finish", 1, 32]]}]
    names = ["reduction_sum", "Memcpy DtoD", "reduction_sum_finish", "nvjet_128x256"]
    assert foreign_kernels(names, segments) == ["Memcpy DtoD", "nvjet_128x256"]
    found = breakdown([Event(name, 4 - at) for at, name in enumerate(names)], segments)
    assert [(entry["kind"], entry.get("bytes")) for entry in found] == [
        ("ours", 100),
        ("other", None),
        ("ours", 0),
        ("library", None),
    ]


def test_a_nan_or_a_wrong_shape_is_the_worst_error():
    exact = [torch.ones(4, dtype=torch.float64)] * 2
    assert worst_error([torch.ones(4), torch.full((4,), 1.5)], exact) == 0.5
    assert worst_error([torch.ones(4), torch.full((4,), math.nan)], exact) == math.inf
    assert worst_error([torch.ones(4), torch.ones(1)], exact) == math.inf


def test_float8_and_integer_results_have_an_error():
    exact = [torch.ones(4, dtype=torch.float64)]
    assert worst_error([torch.full((4,), 1.5).to(torch.float8_e4m3fn)], exact) == 0.5
    assert worst_error([torch.full((4,), 2)], exact) == 1


def test_every_workload_and_model_runs_in_eager():
    for table in TABLES.values():
        for workload in table.values():
            outputs = run_pass(workload.fn, [arg.make("cpu") for arg in workload.shrunk_args()], None)
            assert all(output.float().isfinite().all() for output in outputs)
            assert run_pass(workload.fn, [arg.empty("meta") for arg in workload.args], None)
    for name in MODELS:
        model, batch = make(name, "cpu")
        assert model(**batch).loss.isfinite()


def row(name, ours, error=1e-3, foreign=()):
    cells = {
        "eager": {"us": 400, "error": 1e-3},
        "inductor": {"us": 200, "first_call_s": 1.0},
        "liger": {"us": 120},
        "fuser": {"us": ours, "error": error, "first_call_s": 0.5, "foreign": foreign, "kernels": [["k", ours]]},
    }
    return {"part": "yardstick", "name": name, "mode": "infer", "copy_us": 90, "runners": cells}


def verdicts(records):
    return [(target.figure, target.met) for target in targets(records)]


def test_targets_get_their_figures():
    assert verdicts([row("a", 80), row("b", 125, error=2e-3, foreign=["Memcpy"])]) == [
        ("90.0%", False),
        ("1.20x", True),
        ("2.00x", True),
        ("0.96x (b infer; 1 under the goal)", False),
        ("1 of 2 (not b infer)", False),
        ("1 of 2 (not b infer)", False),
        ("0.50x (0.50 s, 1.00 s)", True),
    ]


def test_the_frontier_has_targets_for_both_ways_in_and_outlives_a_failing_peer():
    rows = [row("a", 100, foreign=["sort"]) | {"part": "frontier"}, row("b", 225) | {"part": "frontier"}]
    rows[1]["runners"]["inductor"] = {"failed": "planted"}
    for each in rows:
        each["runners"]["backend"] = {"us": 250, "error": 2e-3}
    assert [met for _, met in verdicts(rows)] == [True] * 4 + [False] * 4
    assert [figure for figure, _ in verdicts(rows)][:2] == ["60.0%", "2.00x (the peer fails on b infer)"]
    assert "b infer inductor FAILED: planted" in report.summary(rows)
    assert not any("FAILED" in line for line in report.faults(rows, ignored=PEERS))
    assert sum(len(workload.modes) for workload in TABLES["frontier"].values()) == 29


def test_a_run_that_was_cut_off_meets_no_target_over_all_rows():
    found = verdicts([row("a", 80), {"part": "yardstick", "name": "b", "mode": "infer"}])
    assert found[0] == ("112.5% (only 1 of 2 rows)", None)
    assert not any(met for _, met in found[:6])


def test_model_targets():
    steps = {"eager": (30, 9, 8), "inductor": (20, 5, 4), "fuser": (18, 4.5, 4)}
    records = [
        {"part": "models", "name": name, "runner": runner, "step_ms": step, "other_ms": other, "peak_gib": peak}
        for name in ("gpt2", "vit")
        for runner, (step, other, peak) in steps.items()
    ]
    assert [figure for figure, _ in verdicts(records)] == ["0.90x", "0.90x", "1.00x", "0.90x", "0.60x", "1.00x"]
    assert [met for _, met in verdicts(records)] == [True, False, True, True, True, True]


@pytest.mark.slow
def test_a_run_becomes_tables_and_a_chart(tmp_path, capsys, device):
    results, chart = tmp_path / "kernels.json", tmp_path / "chart.svg"
    options = ["--parts=yardstick,cache", "--only=rms_norm", "--runners=fuser", "--workers=1", f"--json={results}"]
    assert kernels.main(options + ["--cpu"] * (device == "cpu")) == 0
    cache, *rows = json.loads(results.read_text())["records"]
    assert cache["compilations"]["cold"] > cache["compilations"]["warm"] == 0
    assert [row["mode"] for row in rows] == ["train", "infer"]
    for ours in (row["runners"]["fuser"] for row in rows):
        assert ours["us"] > 0 and 0 < ours["error"] < 0.01 and ours["segments"] and not ours.get("foreign")
    capsys.readouterr()
    report.main([str(results), f"--chart={chart}"])
    assert "| rms_norm | train |" in capsys.readouterr().out
    assert "rms_norm" in chart.read_text()


@pytest.mark.slow
def test_a_model_step_is_timed(tmp_path, capsys, device):
    results = tmp_path / "models.json"
    options = ["--only=gpt2", "--runners=fuser", f"--json={results}"]
    assert models.main(options + ["--cpu"] * (device == "cpu")) == 0
    (step,) = json.loads(results.read_text())["records"]
    assert 0 < step["host_forward_ms"] < step["host_ms"] <= step["step_ms"]
    assert step["segments"] and step["kernels"]
    report.main([str(results), "--details"])
    assert "gpt2 fuser, on the host" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("option", "message"),
    [("--runners=triton", "'triton' is not one of"), ("--only=nothing", "no workload"), ("--workers=0", "above 0")],
)
def test_bad_options_are_named(option, message, capsys):
    with pytest.raises(SystemExit):
        kernels.main(["--cpu", option])
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_job_is_checked_against_eager_and_counts_the_lengths_that_compile(tmp_path, capsys):
    options = ["--cpu", "--only=llama_200_lengths", "--runners=eager,backend", f"--json={tmp_path / 'run.json'}"]
    assert jobs.main(options) == 0
    record, _ = json.loads((tmp_path / "run.json").read_text())["records"]
    printed = capsys.readouterr().out
    assert record["compiling"] == [0, 1] and "compile anything | at most 5 | 0 | met" in printed
    assert "agrees with eager's | every row | 1 of 1 | met" in printed


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_every_job_runs_in_eager(name):
    if name in ("resnet50", "swin"):
        pytest.importorskip("timm")
    job = JOBS[name](lambda function: function, True)
    job.steps[0]()
    assert all(0 < math.hypot(*values) < math.inf for values in job.outcome().values())


def job_run(name, runner, step, loss=10.0):
    figures = {"step_ms": step, "cold_s": 2 * step, "peak_gib": 4.0, "outcome": {"loss": [loss]}}
    return {"part": "jobs", "name": name, "runner": runner} | figures


def test_job_targets():
    steps = {"gpt2": {"eager": 9, "inductor": 8, "backend": 2}, "bert": {"eager": 9, "inductor": 4, "backend": 5}}
    records = [job_run(name, runner, step) for name, runs in steps.items() for runner, step in runs.items()]
    found = {target.measure: (target.figure, target.met) for target in targets(records)}
    assert found["jobs, backend: step over torch.compile's"] == ("0.56x (only 2 of 15 jobs)", None)
    assert found["jobs, backend: worst step over torch.compile's"] == ("1.25x (bert) (only 2 of 15 jobs)", False)
    assert found["jobs, thunderfx: step over torch.compile's"] == ("not measured", None)
    assert not report.faults(records) and "| 4.0, 5.0, - |" in report.summary(records)


def test_a_gain_is_split_by_its_cause_and_drawn(tmp_path, capsys):
    def profiled(runner, attention, matmul, other):
        kernels = breakdown([Event("flash_fprop", attention), Event("nvjet_64x64", matmul), Event("silu", other)], ())
        busy = attention + matmul + other
        return job_run("gpt2", runner, busy) | {"kernels": kernels, "busy_ms": busy, "other_ms": other}

    records = [profiled("inductor", 9, 5, 6), profiled("inductor_no_mask", 3, 5, 6), profiled("backend", 3, 5.5, 4)]
    (tmp_path / "run.json").write_text(
        json.dumps({"machine": {"device": "a card", "versions": {}}, "records": records})
    )
    report.main([str(tmp_path / "run.json"), f"--jobs-chart={tmp_path / 'jobs.svg'}"])
    printed = capsys.readouterr().out
    assert "| gpt2 | 7.5 | 6.0 | -0.5 | 2.0 | 0.89 |" in printed and "gpt2" in (tmp_path / "jobs.svg").read_text()
    assert "without the mask, 6 unpadded jobs | at most 1.00x | 0.89x (only 1 of 6 jobs) | unknown" in printed


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "qwen3_moe"])
def test_the_baseline_without_a_mask_traces_none_and_agrees_with_eager(name, monkeypatch):
    import transformers

    masks, compile_ = [], torch.compile

    def noting_masks(module, _):
        calls = module.graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention)
        masks.extend(call.kwargs["attn_mask"] for call in calls)
        return module

    def outcome(runner):
        torch.manual_seed(0)
        torch.compiler.reset()
        return JOBS[name](lambda model: build(runner, model), True).outcome()

    registered = transformers.AttentionMaskInterface._global_mapping
    monkeypatch.setitem(registered, "sdpa", registered["sdpa"])
    monkeypatch.setattr(torch, "compile", lambda model, mode: compile_(model, backend=noting_masks))
    expected, _ = outcome("eager"), outcome("inductor")
    torch.testing.assert_close(outcome("inductor_no_mask"), expected)
    assert [mask is None for mask in masks] == [False, True]


@pytest.mark.parametrize(("runner", "loss"), [("backend", 10.2), ("backend", math.nan), ("inductor_no_mask", 10.2)])
def test_a_job_whose_loss_is_not_eagers_is_a_fault(runner, loss):
    records = [job_run("gpt2", "eager", 9), job_run("gpt2", runner, 2, loss)]
    (fault,) = report.faults(records, ignored=PEERS)
    assert fault.startswith(f"gpt2 {runner} is INACCURATE: its loss") and verdicts(records)[-1][1] is False
