import re
import threading

import pytest
import thunder
from hypothesis import given, settings
from hypothesis import strategies as st

from thunder_fuser import __version__, debug_options
from thunder_fuser.cli import main
from thunder_fuser.debug_options import COMPILER_OPTIONS, DISABLE, DUMP, ENABLE, OptionError, current, options, parse

from .support import ROOT


@pytest.mark.parametrize(
    ("variable", "text", "advice"),
    [
        (DUMP, "ptx,launch_param", "Did you mean 'launch_params'?"),
        (DUMP, "kernel_lineinfo", f"It belongs in {ENABLE}"),
        (ENABLE, "FMA", f"It belongs in {DISABLE}"),
        (DUMP, "print_repros", "It belongs in thunder.DebugOptions"),
        (DUMP, "emulater", f"Did you mean 'emulator', in {ENABLE}?"),
        (DISABLE, "1", "Its options are fma, approx_math"),
        (DISABLE, None, "takes names of options"),
    ],
)
def test_an_unknown_name_gets_advice(variable, text, advice):
    with pytest.raises(OptionError, match=re.escape(advice)):
        parse(variable, text)


@settings(derandomize=True, deadline=None)
@given(st.data(), st.sampled_from(list(COMPILER_OPTIONS)))
def test_fuzz_spaces_case_and_empty_items_do_not_matter(data, variable):
    names = data.draw(st.lists(st.sampled_from(list(COMPILER_OPTIONS[variable]))))
    gaps, cases = st.text(" \t\n,\xa0", max_size=3), st.sampled_from([str.lower, str.upper, str.title])
    text = ",".join(data.draw(gaps) + data.draw(cases)(name) + data.draw(gaps) for name in names)
    assert parse(variable, text) == set(names)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.text(), st.sampled_from(list(COMPILER_OPTIONS)))
def test_fuzz_any_text_parses_or_names_the_variable(text, variable):
    try:
        names = parse(variable, text)
    except OptionError as error:
        assert variable in str(error) and "\n" not in str(error)
    else:
        assert names or not text.replace(",", "").strip()


def test_changes_to_the_environment_are_seen(monkeypatch):
    before = current()
    with monkeypatch.context() as patch:
        patch.setenv(DUMP, "ptx")
        assert current().dump == {"ptx"}
        patch.setenv(DUMP, "oops")
        for _ in range(2):
            with pytest.raises(OptionError):
                current()
    assert current() is before


def test_blocks_add_up_reach_other_threads_and_end_in_any_order(monkeypatch):
    monkeypatch.setenv(DUMP, "ptx")
    before, seen = current(), []
    one, other = options(dump="sass"), options(dump=["perf"], disable="fma")
    one.__enter__(), other.__enter__()
    (thread := threading.Thread(target=lambda: seen.append(current()))).start()
    thread.join()
    one.__exit__(None, None, None)
    seen.append(current())
    other.__exit__(None, None, None)
    assert [entry.dump for entry in seen] == [{"ptx", "sass", "perf"}, {"ptx", "perf"}]
    with pytest.raises(KeyError), options(disable="fma"):
        raise KeyError
    assert current() is before


def test_fuel(monkeypatch):
    for text, fuel in (("", None), (" 12 ", 12), ("0", 0)):
        monkeypatch.setenv(debug_options.FUEL, text)
        assert debug_options.initial_fuel() == fuel
    for text in ("-1", "1.5", "many", "²"):
        monkeypatch.setenv(debug_options.FUEL, text)
        with pytest.raises(OptionError, match=debug_options.FUEL):
            debug_options.initial_fuel()


def test_entries_are_documented_in_thunder(tmp_path):
    debug_options.register_with_thunder()
    assert all(entry.help in thunder.DebugOptions.__doc__ for entry in debug_options.DEBUG_OPTIONS.values())
    assert thunder.DebugOptions(save_repros=tmp_path).save_repros == tmp_path


def test_the_options_page_is_not_stale(capsys):
    assert main(["options", "--markdown"]) == 0
    page = (ROOT / "docs" / "options.md").read_text()
    assert page == capsys.readouterr().out, "run: thunder-fuser options --markdown > docs/options.md"


def test_the_command_lists_every_option_plainly(capsys):
    assert main(["options"]) == 0
    out = capsys.readouterr().out
    assert "\x1b" not in out and all(f"  {name} " in out for names in COMPILER_OPTIONS.values() for name in names)


def test_the_docs_name_only_options_that_exist():
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("profiling.md", "reporting-a-crash.md"))
    uses = re.findall(r"THUNDER_FUSER_(DUMP|ENABLE|DISABLE)=([\w,]+)", pages)
    for row in (ROOT / "docs" / "from-nvfuser.md").read_text().splitlines():
        uses += re.findall(r"(DUMP|ENABLE|DISABLE) ((?:`\w+`(?:, )?)+)", row.partition(" | ")[2])
    assert len(uses) > 20
    for variable, names in uses:
        parse(f"THUNDER_FUSER_{variable}", names.replace("`", ""))


def test_the_version_is_the_packages():
    assert f'version = "{__version__}"' in (ROOT / "pyproject.toml").read_text()
