"""The builder, `Storage`, the printer and the dump."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from thunder_fuser.diagnostics.program_dump import ProgramDump
from thunder_fuser.ir import OPS, GraphError
from thunder_fuser.program import ProgramBuilder, Scalar, Value, passes
from thunder_fuser.program.printer import format_program
from thunder_fuser.program.storage import Storage
from thunder_fuser.program.verifier import ProgramError

from .support import CPU, call, start, start_backward, tensor, write


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda b, x: b.apply("sine", x), "no op named 'sine'"),
        (lambda b, x: b.add(x, tensor((3,))), "^add: "),
        (lambda b, x: b.add(x, tensor(dtype=torch.float64)), "^add: "),
        (lambda b, x: b.sum(x), "^sum: .*axes"),
        (lambda b, x: b.add(1.0, 2.0), "no operand tells the number's dtype"),
        (lambda b, x: b.add(x, "one"), "'one' is not a number"),
        (lambda b, x: b.full(Scalar(0.0, x.dtype), shape=(4,)), "^full: no operand tells the device"),
        (lambda b, x: write(b, tensor((3,)), x), "does not fit"),
    ],
)
def test_the_builder_refuses_a_malformed_op_and_adds_nothing(build, complaint):
    b, x = start((4, 4))
    with pytest.raises(GraphError, match=complaint):
        build(b, x)
    assert b.statements == []


def test_the_builder_has_a_method_for_each_op_and_no_other():
    assert set(OPS).isdisjoint({*dir(ProgramBuilder), *vars(ProgramBuilder())})
    assert not hasattr(ProgramBuilder(), "sine")


def test_a_result_is_on_the_accelerator_if_any_operand_is():
    b, number, x = start((), tensor(device=torch.device("meta")))
    assert (b.add(number, x).device, b.exp(number).device) == (x.device, CPU)


@pytest.mark.parametrize(
    ("target", "differentiable", "is_fusible"),
    [
        (tensor(), True, True),
        (tensor(requires_grad=True), False, True),
        (tensor(requires_grad=True), True, False),
        (tensor(fusible=False), False, False),
    ],
)
def test_which_writes_are_left_to_torch(target, differentiable, is_fusible):
    b, source, target = start((4, 4), target)
    b.write(source, target, differentiable=differentiable)
    assert b.statements[0].fusible == is_fusible


def test_storage_follows_names_views_calls_and_overlap():
    b, x, twin, other = start((4, 4), (4, 4), (4, 4))
    renamed, new = b.alias(twin), b.exp(x)
    view = b.permute(renamed, order=(1, 0))
    written = write(b, new, view)
    of_call = call(b, "view_as", new, other, aliases=((0, 1),))
    program = b.build([], overlapping=[(x, twin)])
    storage, values = Storage(program), (twin, renamed, view, written, new, of_call)
    assert list(map(storage.first_name, values)) == [twin, twin, view, view, new, of_call]
    assert list(map(storage.root, values)) == [x, x, x, x, new, other]
    assert storage.written == {x} and storage.is_written(renamed) and not storage.is_written(new)
    assert Storage(passes.form_regions(program)).written == {x}
    call(b, "sort_", of_call, writes=(0,))
    assert Storage(b.build([])).written == {twin, other}


def sample(file="/models/net.py"):
    b, x, number = start(tensor((2, 3), torch.bfloat16), Value())
    b.source = file, 7
    y = b.mul(b.add(x, -0.0), Scalar(number, x.dtype))
    b.source = None
    call(b, "sort_", y, writes=(0,), attrs={"dim": 0})
    return b.build([y], [b.sum(start_backward(b, y), axes=[1])])


def test_the_printed_form():
    assert format_program(passes.run_passes(sample())).splitlines() == [
        "forward(in0: bfloat16[2, 3], in1: object):",
        "  t1 = region(in0, in1):",
        "    t0: bfloat16[2, 3] = add(in0, -0.0)  # 'net.py' line 7",
        "    t1: bfloat16[2, 3] = mul(t0, in1)  # 'net.py' line 7",
        "  t2: bfloat16[2, 3] = call sort_(t1, dim=0)  # writes t1; apart from t1",
        "  return t1",
        "backward(grad0: bfloat16[2, 3]):",
        "  # saved: nothing",
        "  t3 = region(grad0):",
        "    t3: bfloat16[2] = sum(grad0, axes=(1,))",
        "  return t3",
    ]


def test_the_dump_shows_each_pass_and_repeats_nothing(capsys):
    program = sample()
    result = passes.run_passes(program, ProgramDump(program))
    sections = [part.strip().split(" ===\n") for part in capsys.readouterr().out.split("=== program: ")[1:]]
    assert [title for title, _ in sections] == ["as translated", *(f"after {p.__name__}" for p in passes.PASSES)]
    shown = [text for _, text in sections if text != "No change."]
    assert (shown[0], shown[-1]) == (format_program(program), format_program(result))
    assert len(set(shown)) == len(shown) < len(sections)


def test_the_dump_ends_with_a_faulty_pass(capsys):
    program = sample()
    with pytest.raises(ProgramError):
        ProgramDump(program)("faulty", program.with_statements(program.statements[1:]))
    assert "add(" not in capsys.readouterr().out.split("=== program: after faulty ===")[1]


@pytest.mark.parametrize("file", ["a\nreturn t0.py", "a\rb\u2028c.py", 'it\'s "x".py', "\x1b[2J.py", "\udcff.py"])
def test_a_file_name_stays_text(file, capsys):
    ProgramDump(sample(file))
    text = capsys.readouterr().out
    assert text.isascii()
    assert text.replace(repr(file), "'net.py'").splitlines()[1:] == format_program(sample()).split("\n")


WITHOUT_THUNDER = """
import sys
from importlib import import_module

class Refuser:
    def find_spec(self, name, path, target=None):
        if name == "thunder":
            sys.exit("Thunder was imported")

sys.meta_path.insert(0, Refuser())
for module in sys.argv[1:]:
    import_module(module)
sys.modules["tests.program.test_fuzz_passes"].test_the_passes_keep_the_meaning(0, 5)
print("done")
import thunder
"""


def test_programs_composites_and_their_tests_need_no_thunder():
    root = Path(__file__).parents[2]
    folders = [root / top / part for top in ("thunder_fuser", "tests") for part in ("program", "composites")]
    paths = [path.relative_to(root) for folder in folders for path in folder.rglob("[a-z]*.py")]
    modules = [".".join(path.with_suffix("").parts) for path in paths]
    done = subprocess.run([sys.executable, "-c", WITHOUT_THUNDER, *modules], cwd=root, capture_output=True, text=True)
    assert done.stdout == "done\n" and done.stderr.endswith("Thunder was imported\n"), done.stderr
