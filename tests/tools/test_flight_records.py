"""What a flight record holds, and how one that is old, damaged or forged is treated."""

import ast
import json
import os
import random
import struct
import time
import timeit
import zlib
from dataclasses import replace

import pytest
import torch

from tests.fuzz.graphs import RandomGraph
from thunder_fuser import options
from thunder_fuser.cli import main
from thunder_fuser.diagnostics import call_data
from thunder_fuser.diagnostics.arguments import Input, describe_all
from thunder_fuser.diagnostics.call_spec import CallSpec
from thunder_fuser.diagnostics.script import render
from thunder_fuser.fusion import Fusion
from thunder_fuser.runtime.flight import layout, recorder, records
from thunder_fuser.scheduling.target import H100
from thunder_fuser.triage import last

from .support import SAMPLES, graph_of, loaded


@pytest.fixture(autouse=True)
def own_recorder(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "folder", lambda: tmp_path / "flight")
    monkeypatch.setattr(recorder, "_recorder", recorder._Recorder())
    yield
    recorder._recorder._remove()


def called(device, op="sin", x=None, **settings):
    x = torch.ones(8, device=device) if x is None else x
    fusion = Fusion(f"{op}_fusion", graph_of(lambda g, x: g.apply(op, x), x), x.device, **settings)
    fusion(x)
    return fusion


def dead_copy(name="dead"):
    """No process holds a lock on a copy."""
    path = records.folder() / f"{name}{layout.SUFFIX}"
    path.write_bytes(recorder._recorder._path.read_bytes())
    path.chmod(0o600)
    return path


def printed(capsys, status=0):
    assert main(["last"]) == status
    return capsys.readouterr()


def test_the_repro_is_the_one_that_the_fusion_gives(device, capsys):
    fusion = called(device, x=torch.ones(6, 9, device=device)[1:, 2::2], source_lines=[("a/b.py", 3, "x.sin()")])
    dead_copy()
    assert printed(capsys).out == fusion.repro()


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.repro")), ids=lambda path: path.stem)
def test_every_released_repro_survives_as_data(path):
    assert_survives(loaded(path.read_text(), path))


def test_fuzz_random_graphs_survive_as_data():
    for seed in range(100):
        made = RandomGraph(random.Random(seed).sample(range(10**6), 12), most=200)
        args = describe_all(made.graph, made.arguments("cpu"), read=False)
        assert_survives(CallSpec(made.graph, args=args, target=H100))


def assert_survives(call):
    args = [replace(arg, values=None) if isinstance(arg, Input) else arg for arg in call.args]
    call = replace(call, args=args, saved_inputs=None)
    again = call_data.decode(call_data.encode(call_data.TitledCall(call, "title", ["comment"])))
    assert render(again.call, again.title, again.comments) == render(call, "title", ["comment"])


def test_it_holds_no_tensor_data(device):
    x, index = torch.full((8,), 0.7654321, device=device), torch.tensor([5, 7], device=device)
    Fusion("lookup", graph_of(lambda g, x, index: g.take(x, index, axis=0), x, index), x.device)(x, index)
    first = records.read(dead_copy())
    x.fill_(2), index.fill_(1)
    Fusion("lookup", graph_of(lambda g, x, index: g.take(x, index, axis=0), x, index), x.device)(x, index)
    second = records.read(dead_copy("second"))
    assert first.description(first.calls[-1]) == second.description(second.calls[-1])
    assert not any(word for call in second.calls for word in call.words)


def test_the_descriptions_are_bounded_and_a_fusion_that_still_runs_is_described_again(device, monkeypatch, capsys):
    monkeypatch.setattr(recorder, "HALF_BYTES", 4096)
    x, early = torch.ones(8, device=device), called(device, "cos")
    for _ in range(40):
        called(device)
    early(x)
    assert dead_copy().stat().st_size <= layout.RING_END + 2 * 4096
    assert "g.cos(" in printed(capsys).out


def test_old_records_go_and_then_those_that_do_not_fit(device, monkeypatch):
    called(device)
    live, paths = recorder._recorder._path, [dead_copy(f"dead{age}") for age in range(4)]
    for age, path in enumerate([*paths, live]):
        os.utime(path, (time.time() - age,) * 2)
    monkeypatch.setattr(records, "MAX_BYTES", 2 * live.stat().st_size)
    records.prune()
    assert set(records.paths()) == {live, *paths[:2]}
    monkeypatch.setattr(records, "MAX_AGE_SECONDS", -10)
    records.prune()
    assert records.paths() == [live]


def test_a_torn_call_costs_one_warning_and_the_call_before_it_is_shown(device, capsys):
    called(device, "cos"), called(device, "sin")
    path = dead_copy()
    data = bytearray(path.read_bytes())
    for call in records.read(path).calls[-2:]:
        struct.pack_into("<Q", data, layout.HEADER_BYTES + call.number % layout.SLOTS * layout.SLOT_BYTES, 1)
    path.write_bytes(data)
    out, err = printed(capsys)
    assert "g.cos(" in out and err.count("partly recorded") == 1


def test_no_damage_gives_a_traceback_or_another_repro(device, capsys):
    scripts = {"", *(called(device, op).repro() for op in ("cos", "sin"))}
    path, rng = dead_copy(), random.Random(0)
    whole = path.read_bytes()
    used = [at for at, byte in enumerate(whole) if byte]
    for trial in range(150):
        data = bytearray(whole[: rng.choice(used)] if trial % 3 == 0 else whole)
        for at in rng.sample(used, 2):
            data[at : at + 1] = rng.randbytes(at < len(data))
        path.write_bytes(data)
        status = main(["last"])
        out, err = capsys.readouterr()
        assert out in scripts and status == (0 if out else 1)
        assert sum("damaged" in line or "partly" in line for line in err.splitlines()) <= 1


def paths_of_leaves(data, path=()):
    if isinstance(data, dict | list):
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from paths_of_leaves(value, (*path, key))
    else:
        yield path


@pytest.mark.parametrize("text", ["\nplanted()\n", "'); planted(); ('", "x=planted()", "\rplanted()#"])
def test_no_text_in_a_record_becomes_code(text, device):
    def graph(g, x):
        return g.cast(g.sum(x, axes=[0]), dtype=torch.float16)

    x = torch.ones(8, device=device)
    with options(disable="vectorize"):
        Fusion("sum", graph_of(graph, x), x.device, source_lines=[("a.py", 1, "x")])(x)
    record = records.read(dead_copy())
    honest, scripts = zlib.decompress(record.description(record.calls[-1])), 0
    forgeries = [honest.replace(b'"axes"', json.dumps(text).encode())]
    forgeries.append(honest.replace(b'"overrides": []', b'"overrides": [[0, {%s: 1}]]' % json.dumps(text).encode()))
    for *parents, key in paths_of_leaves(json.loads(honest)):
        holder = data = json.loads(honest)
        for parent in parents:
            holder = holder[parent]
        holder[key] = text
        forgeries.append(json.dumps(data).encode())
    for forged in forgeries:
        recorder.call_site(zlib.compress(forged), layout.Stage.LAUNCHING)()
        for call in last.recent_calls(records.read(dead_copy()), lambda _: None):
            assert "planted" not in {getattr(node, "id", None) for node in ast.walk(ast.parse(call.script))}
            scripts += "planted" in call.script
    assert scripts


def test_a_record_that_others_could_have_written_is_not_read(device, capsys):
    called(device)
    dead_copy().chmod(0o666)
    (records.folder() / f"link{layout.SUFFIX}").symlink_to(dead_copy("elsewhere").rename(records.folder() / "file"))
    assert not printed(capsys, status=1).out


@pytest.mark.slow
def test_it_adds_at_most_a_microsecond_to_a_launch(device):
    x = torch.ones(8, device=device)
    recorded = called(device)._executable._recent[0][1]
    with options(disable="flight_recorder"):
        bare = called(device)._executable._recent[0][1]
    times = [[timeit.timeit(lambda f=f: f((x,)), number=100) / 100 for f in (recorded, bare)] for _ in range(300)]
    with_it, without = map(min, zip(*times, strict=True))
    print(f"{with_it * 1e6:.2f} us with the recorder, and {without * 1e6:.2f} us without")
    assert with_it - without <= 1e-6
