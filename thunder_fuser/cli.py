"""The command `thunder-fuser`.

Each command that needs torch imports its modules itself, so that the other commands start at once.
"""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from . import __version__, debug_options
from .runtime import streams
from .runtime.errors import SetupError
from .triage import UsageError, display, extract_command, files, options_page

_STATUS = (
    "The exit status is 0 on success, 1 if what a command looks at fails, and 2 if it cannot look or cannot write "
    "its output. As in a shell, it is 130 after an interrupt, and 141 if the reader of a pipe has left."
)
_RUN_STATUS = (
    "The exit status is 0 if the repro passes, 1 if it fails, and 2 if it cannot be run: it does not load, "
    "or its saved inputs, a compiler or the driver cannot be used."
)
_REPRO_HELP = "a script with one repro, which is run as Python; without it, or with -, it comes from standard input"
_LAST_STATUS = "The exit status is 1 if there is no such record, or if --run finds a call that fails."
_OUTPUT_HELP = (
    "gets the smallest repro so far, with any saved inputs beside it as .npz; "
    "only an unedited repro and its own .npz are replaced, and never REPRO"
)


def main(argv: Sequence[str] | None = None) -> int:
    _fill_closed_descriptors()
    try:
        return 0 if _dispatch(argv) else 1
    except BrokenPipeError:  # The reader of our output, such as `head`, has exited.
        return 141
    except (UsageError, SetupError, debug_options.OptionError, OSError) as error:
        _warn(str(error))
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        streams.flush_or_discard(sys.stdout)
        streams.flush_or_discard(sys.stderr)


def _dispatch(argv: Sequence[str] | None) -> bool:
    if sys.stdout is None:
        raise UsageError("standard output is closed; to discard the output, send it to /dev/null")
    display.encode_output()
    try:
        arguments = _parser().parse_args(argv)
        if arguments.command in (_run, _minify, _explain, _demo, _last):
            debug_options.current()  # Report a mistyped option now, or it would look like the repro's failure.
        with ExitStack() as stack:
            if "repro" in arguments:
                arguments.repro = stack.enter_context(files.repro_file(arguments.repro))
            return arguments.command(arguments)
    finally:
        sys.stdout.flush()  # This also runs after --help, which raises SystemExit.


def _fill_closed_descriptors() -> None:
    """Opens /dev/null on closed standard descriptors, or the next file opened would become a standard stream."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if sys.stderr is None:  # Then `print` and argparse would put their complaints into the output.
        sys.stderr = os.fdopen(2, "w", errors="backslashreplace", closefd=False)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="thunder-fuser",
        description="Tools of the thunder_fuser executor.",
        epilog=_STATUS,
    )
    parser.add_argument("--version", action="version", version=f"thunder_fuser {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, function: Any, *, takes_repro: bool = False, epilog: str | None = None
    ) -> argparse.ArgumentParser:
        summary = function.__doc__
        added = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        added.set_defaults(command=function)
        if takes_repro:
            added.add_argument("repro", metavar="REPRO", nargs="?", help=_REPRO_HELP)
        return added

    command("demo", _demo)
    add = command("last", _last, epilog=_LAST_STATUS).add_argument
    add("--all", metavar="DIR", type=Path, help="write each distinct recent call into DIR instead, numbered in order")
    add("--run", action="store_true", help="run those calls in order, and print the first that fails instead")
    add("--list", action="store_true", help="list the records of live and dead processes")
    add("--pid", type=int, help="read the record of this process, even if it is alive")
    add("--rank", type=int, help="read the newest record of this rank, even if it is alive")
    add("--timeout", metavar="SECONDS", type=_seconds, default=300, help="when --run calls one a hang (300)")

    add = command("extract", _extract).add_argument
    add("log", metavar="LOG", help="a log file, or - for standard input; either may be gzipped")
    add("--all", metavar="DIR", type=Path, help="write every distinct repro into DIR instead; edited files stay")

    add = command("run", _run, takes_repro=True, epilog=_RUN_STATUS).add_argument
    add("--sanitize", action="store_true", help="run it under compute-sanitizer")
    add("--tool", choices=("memcheck", "racecheck", "initcheck", "synccheck"), help="the sanitizer's tool (memcheck)")
    add("--bench", action="store_true", help="time it too")
    add("--timeout", metavar="SECONDS", type=_seconds, default=600, help="when to call it a hang (600)")

    add = command("minify", _minify, takes_repro=True).add_argument
    add("-o", "--output", metavar="SMALL", type=Path, required=True, help=_OUTPUT_HELP)
    add("--while", dest="condition", metavar="'COMMAND {}'", help="keep a candidate if this exits 0; {} is its file")
    add("--timeout", metavar="SECONDS", type=_seconds, default=300, help="when to call a trial a hang (300)")

    command("explain", _explain, takes_repro=True)
    command("doctor", _doctor)
    command("options", _options).add_argument("--markdown", action="store_true", help="as the page docs/options.md")
    return parser


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def _warn(message: str) -> None:
    streams.complain(f"thunder-fuser: {message}")


def _demo(arguments: argparse.Namespace) -> bool:
    """fuse parts of a transformer block, check them, and show the kernels and a repro"""
    from .triage.demo import demo

    return demo()


def _last(arguments: argparse.Namespace) -> bool:
    """write the repro of the last fusion of the newest process that died to standard output"""
    if arguments.list and (arguments.all or arguments.run or (arguments.pid, arguments.rank) != (None, None)):
        raise UsageError("--list shows every record, and takes no other option")
    from .triage import last_command

    if arguments.list:
        return last_command.list_records(_warn)
    if arguments.all and not arguments.run:
        display.encode_paths()
    timeout = arguments.timeout if arguments.run else None
    return last_command.show(arguments.pid, arguments.rank, arguments.all, timeout, _warn)


def _extract(arguments: argparse.Namespace) -> bool:
    """write the last complete repro of a log to standard output"""
    return extract_command.show(arguments.log, arguments.all, _warn)


def _run(arguments: argparse.Namespace) -> bool:
    """run a repro in a subprocess: a pass, a mismatch, an exception, a signal or a hang"""
    from .triage import trials

    sanitizer = arguments.tool or ("memcheck" if arguments.sanitize else None)
    if sanitizer and arguments.bench:
        raise UsageError("a time taken under the sanitizer means nothing; use --bench without --sanitize")
    outcome = trials.run(arguments.repro, arguments.timeout, sanitizer=sanitizer, bench=arguments.bench)
    passed = outcome.kind == "pass"
    display.say("Result: " + str(outcome).partition("\n")[0], "bold green" if passed else "bold red")
    return passed


def _minify(arguments: argparse.Namespace) -> bool:
    """shrink a repro while it fails in the same way"""
    from .triage import minify

    with display.progress() as progress:
        settings = {"command": arguments.condition, "timeout": arguments.timeout, "progress": progress}
        summary = minify.minify(arguments.repro, arguments.output, **settings)
    display.say(summary, "bold")
    return True


def _explain(arguments: argparse.Namespace) -> bool:
    """show a repro's segments, schedules with their reasons, bytes and CUDA; needs no GPU"""
    from .triage import explain, trials

    explain.explain(trials.load(arguments.repro))
    return True


def _doctor(arguments: argparse.Namespace) -> bool:
    """print versions, and say what is missing and how to get it"""
    from .triage import doctor

    return doctor.doctor()


def _options(arguments: argparse.Namespace) -> bool:
    """list the debug options"""
    if arguments.markdown:
        print(options_page.markdown(), end="")
    else:
        options_page.show()
    return True
