import gzip
import io
import itertools
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thunder_fuser.cli import main
from thunder_fuser.diagnostics.script_text import BEGIN, END, SECOND_LINE
from thunder_fuser.triage import extract

from .support import script

FIRST, LAST = script("fusion0", 8), script("fusion1", 16, "cos")
LOG = f"starting\n\n{FIRST}step 1: loss 2.5\n\n{LAST}Segmentation fault\n"


def prefixed(text, prefix):
    return "".join(prefix(number) + line for number, line in enumerate(text.splitlines(keepends=True)))


def found_in(log):
    return list(extract.scan(io.BytesIO(log if isinstance(log, bytes) else log.encode())))


PREFIXES = {
    "none": lambda n: "",
    "torchrun": lambda n: "[default0]:",
    "rank": lambda n: "[rank3]: ",
    "slurm": lambda n: " 12: ",
    "mpirun": lambda n: "[1,0]<stdout>:",
    "ray": lambda n: "\x1b[36m(Worker pid=4711, ip=10.0.0.5)\x1b[0m ",
    "compose": lambda n: "train-1  │ ",
    "actions": lambda n: f"2025-03-0{1 + n // 50}T10:59:{n % 60:02}.{n * 7919}Z ",
    "syslog": lambda n: f"Mar  9 10:{n % 60:02}:07 node1 python[99]: ",
    "elapsed": lambda n: f"[{n * 2.37:7.2f}] ",
    "numbered": lambda n: f"{n + 1:6}\t",
    "seconds and counter": lambda n: f"{n * 3.3:.1f}s {n + 90} ",
    "quoted": lambda n: "> > ",
    "indented": lambda n: "    ",
    "pytest": lambda n: "E       ",
    "commented": lambda n: "# ",
    "logging": lambda n: f"2025-03-09 10:59:{n // 9:02},{n // 3:03} INFO ",
    "glog": lambda n: f"I0309 10:59:{n // 9:02}.{n // 3:06} 77 ",
    "epoch": lambda n: f"{1741517940 + n // 9}.{n // 3} ",
    "minutes": lambda n: f"[{n // 9:02}:{n // 3:02}] ",
    "time and rank": lambda n: f"10:00:{n % 60:02} [rank1]: ",
}
ENCODINGS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "doubled cr": lambda text: text.replace("\n", "\r\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without bom": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "not utf-8": lambda text: b"caf\xe9 \xff\xfe\n" + text.encode() + b"\x80\xc3",
    "coloured": lambda text: "".join(f"\x1b[1;31m{line}\x1b[0m\x1b[K\n" for line in text.splitlines()).encode(),
    "trimmed": lambda text: "\n".join(line.rstrip() for line in text.splitlines()).encode(),
    "padded": lambda text: "\n".join(line.ljust(200) for line in text.splitlines()).encode(),
    "hard spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "fenced": lambda text: f"It crashes:\n```python\n{text}```\n".encode(),
}


@pytest.mark.parametrize("prefix", PREFIXES)
def test_logs_as_they_arrive(prefix, monkeypatch):
    for (name, encode), chunk in itertools.product(ENCODINGS.items(), (2**20, 7)):
        monkeypatch.setattr(extract, "_CHUNK", chunk)
        for log in (LOG, FIRST + LAST):
            found = found_in(encode(prefixed(log, PREFIXES[prefix])))
            assert [(repro.text, repro.note) for repro in found] == [(FIRST, None), (LAST, None)], name


WRITERS = ["[rank{}]: ", "{}: ", "2025-01-01T10:00:0{0}.5Z [default{0}]:", "10.0.0.{}: ", "10.20.3{}.40:29500 "]
WRITERS += ["ip-10-0-0-{}: ", "job.1.{}: ", "job.{}.0: ", "node1:1{} ", "4711.0.{}: ", "[0,1,{}] ", "10.0.0.1:2{} "]


@pytest.mark.parametrize("time", ["", "10:00:{:02} "])
@pytest.mark.parametrize("form", WRITERS)
def test_interleaved_ranks(form, time):
    texts = enumerate((FIRST, LAST, "loss\n" * 30))
    ranks = [prefixed(text, lambda n, r=r: time.format(n // 3) + form.format(r)) for r, text in texts]
    log = "".join(map("".join, itertools.zip_longest(*(rank.splitlines(True) for rank in ranks), fillvalue="")))
    assert [repro.text for repro in found_in(log)] == [FIRST, LAST]


@pytest.mark.parametrize("noise", ["done", "UserWarning: it's (odd", "# note", "  warnings.warn(", " 50%|███| 1/2"])
def test_foreign_lines_are_dropped(noise):
    lines = LAST.splitlines(keepends=True)
    for position in range(1, len(lines)):
        assert found_in("".join([*lines[:position], noise + "\n", *lines[position:]]))[0].text == LAST


def test_a_progress_bar_before_the_first_line():
    assert found_in("epoch 1:  50%|###  | 5/10" + LAST)[0].text == LAST


def test_an_edited_repro_is_kept_with_a_note_and_a_wrapped_one_is_not():
    (edited,) = found_in(LAST.replace("cos", "tan"))
    assert edited.text == LAST.replace("cos", "tan") and "edited" in edited.note
    (wrapped,) = found_in(LAST.replace("import Graph", "import\nGraph"))
    assert wrapped.text is None and "damaged" in wrapped.note


def test_a_log_cut_anywhere_gives_only_whole_repros():
    for length in range(len(LAST)):
        whole, broken = extract.last(io.BytesIO((FIRST + LAST[:length]).encode()))
        if END in LAST[:length]:
            assert whole.text.startswith(LAST[: LAST.index(END)])
        else:
            assert whole.text == FIRST and (broken is not None) == (length >= len(BEGIN))


class Endless(io.RawIOBase):
    def __init__(self, chunks):
        self.chunks = iter(chunks)

    def read(self, size=-1):
        return next(self.chunks, b"")


@pytest.mark.parametrize(
    "chunk", [b"x" * 2**20, (b"y" * 1023 + b"\n") * 1024, b"\r" * 2**20], ids=["one line", "lines", "returns"]
)
def test_memory_is_bounded_even_if_a_repro_never_ends(chunk, monkeypatch):
    monkeypatch.setattr(extract, "_MOST_HELD", 2**20)
    log = Endless([f"{BEGIN}\n".encode(), *itertools.repeat(chunk, 40), f"\n{LAST}".encode()])
    tracemalloc.start()
    try:
        whole, _ = extract.last(log)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert whole.text == LAST and peak < 20 * 2**20


@pytest.mark.slow
def test_a_gigabyte():
    chunk = prefixed(LOG * 500, PREFIXES["rank"]).encode()
    assert extract.last(Endless(itertools.repeat(chunk, 2**30 // len(chunk))))[0].text == LAST


@pytest.mark.parametrize("after", [0, 300, 5000])
def test_looking_at_the_end_first_finds_the_same(monkeypatch, after):
    monkeypatch.setattr(extract, "_TAIL", len(LAST) + 100)
    assert extract.last(io.BytesIO((LOG + "x" * after).encode()), seek=True)[0].text == LAST


@pytest.mark.parametrize("prefix", ["none", "rank", "numbered"])
def test_skimming_finds_the_same(monkeypatch, prefix):
    monkeypatch.setattr(extract, "_CHUNK_TAIL", 3 * len(LAST))
    log = prefixed(FIRST * 40 + LAST + FIRST[:300], PREFIXES[prefix]).encode()
    for chunk in range(7 * len(LAST), len(log) + 500, 331):
        monkeypatch.setattr(extract, "_CHUNK", chunk)
        whole, broken = extract.last(io.BytesIO(log))
        assert whole.text == LAST and broken.note == "is cut off"


FRAGMENTS = st.sampled_from([BEGIN, END, SECOND_LINE, ", checksum 00000000", "\n", "\r", "\x1b[", "\0", "Repro(", "1"])
JUNK = st.lists(FRAGMENTS.map(str.encode) | st.binary(max_size=8) | st.text(max_size=8).map(str.encode)).map(b"".join)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(JUNK, JUNK)
def test_fuzz_junk_around_a_repro(before, after):
    assert LAST in [repro.text for repro in found_in(before + b"\n" + LAST.encode() + after)]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.integers(0, len(LAST)), st.integers(0, 40), JUNK)
def test_fuzz_damage_never_passes_silently(position, length, junk):
    log = LAST.encode()
    for repro in found_in(log[:position] + junk + log[position + length :]):
        assert repro.note or repro.text.split() == LAST.split()


def test_command(tmp_path, capsys, monkeypatch):
    canary = tmp_path / "executed"
    hostile = FIRST.replace("import torch", f"open({str(canary)!r}, 'w')")
    (log := tmp_path / "train.log").write_text(hostile + LOG + FIRST[:200])
    assert main(["extract", str(log)]) == 0
    out, err = capsys.readouterr()
    assert out == LAST and "'fusion0, forward') is cut off" in err and not canary.exists()

    (zipped := tmp_path / "train.log.gz").write_bytes(gzip.compress(LOG.encode()))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(LOG.encode("utf-16"))))
    for source in (str(zipped), "-"):
        assert main(["extract", source]) == 0
        assert capsys.readouterr() == (LAST, "")

    log.write_text(LOG * 3 + script("fusion7", 8))
    assert main(["extract", str(log), "--all", str(tmp_path / "all")]) == 0
    assert {file.read_text() for file in (tmp_path / "all").glob("test_forward_*.py")} == {script("fusion7", 8), LAST}


def test_command_errors(tmp_path, capsys):
    (log := tmp_path / "empty.log").touch()
    assert main(["extract", str(log)]) == 1
    assert main(["extract", str(log), "--all", str(tmp_path / "all")]) == 1
    assert main(["extract", str(tmp_path / "missing.log")]) == 2
    assert main(["extract", str(tmp_path)]) == 2
    log.write_bytes(gzip.compress(LOG.encode())[:30])
    assert main(["extract", str(log)]) == 2
    out, err = capsys.readouterr()
    assert not out and "THUNDER_FUSER_DEBUG=print_repros" in err and "missing.log" in err and "damaged gzip" in err


@pytest.mark.parametrize("padding", [b"", b"\0" * 20000], ids=["plain", "padded"])
def test_gzip_members_through_a_pipe(padding):
    zipped = b"".join(gzip.compress(part.encode()) + padding for part in (LOG[:-200], LOG[-200:]))
    done = subprocess.run([sys.executable, "-m", "thunder_fuser", "extract", "-"], input=zipped, capture_output=True)
    assert (done.returncode, done.stdout.decode(), done.stderr) == (0, LAST, b"")


@pytest.mark.parametrize(
    "damage",
    [lambda data: data + b"junk", lambda data: data[:-9], lambda data: data[:-8] + bytes(8)],
    ids=["junk after it", "cut off", "wrong sum"],
)
def test_a_damaged_gzip_file_is_named_and_gives_what_precedes_the_damage(damage, tmp_path, capsys):
    (log := tmp_path / "train.gz").write_bytes(damage(gzip.compress(LOG.encode())))
    assert main(["extract", str(log)]) == 0
    out, err = capsys.readouterr()
    assert out == LAST and f"{log} is a damaged gzip file" in err
    assert main(["extract", str(log), "--all", str(tmp_path / "all")]) == 0
    assert {file.read_text() for file in (tmp_path / "all").iterdir()} == {FIRST, LAST}
    log.write_bytes(damage(gzip.compress(b"no repro\n")))
    assert main(["extract", str(log)]) == 2


def test_the_command_starts_without_torch():
    command = [sys.executable, "-X", "importtime", "-m", "thunder_fuser", "extract", "-"]
    done = subprocess.run(command, input=LOG, capture_output=True, text=True, check=True)
    assert done.stdout == LAST and "thunder_fuser.cli" in done.stderr and "torch" not in done.stderr
