"""Times the kernel workloads under each compiler that is installed, and prints each target with its figure."""

import sys
from fnmatch import fnmatch

from . import runners, session
from .overheads import HostTime, WarmCache
from .rows import TABLES, Row

PARTS = ("host", "cache", *TABLES)


def main(argv=None):
    parser = session.parser_for("python -m benchmarks", __doc__, "build/kernels.json")
    parser.add_argument("--parts", type=session.choice_of(PARTS), default=PARTS, help=",".join(PARTS))
    parser.add_argument("--runners", type=session.choice_of(runners.RUNNERS), help=",".join(runners.RUNNERS))
    parser.add_argument("--only", default="*", help="workloads, as comma-separated patterns such as '*norm*'")
    parser.add_argument("--round", type=session.positive, default=60, help="seconds of compiling between timings")
    options = parser.parse_args(argv)
    device = session.device_of(parser, options)
    wanted = options.runners or list(filter(runners.installed, runners.RUNNERS))
    if missing := [runner for runner in wanted if not runners.installed(runner)]:
        parser.error(f"{missing[0]} is not installed")

    jobs = [HostTime(wanted, device)] if "host" in options.parts else []
    jobs += [WarmCache(device)] if "cache" in options.parts else []
    rows = [
        Row(part, name, mode, wanted, device)
        for part, table in TABLES.items()
        for mode in ("train", "infer")  # Those that compile longest start first.
        for name, workload in table.items()
        if part in options.parts and mode in workload.modes
        if any(fnmatch(name, pattern) for pattern in options.only.split(","))
    ]
    if not rows and TABLES.keys() & options.parts:
        parser.error(f"no workload matches {options.only!r}")
    # All cores are taken, so each compiler gets one.
    one_core = {"TORCHINDUCTOR_COMPILE_THREADS": "1"} | session.with_option("THUNDER_FUSER_DISABLE", "parallel_compile")
    return session.run(jobs + rows, options, device, one_core, round_seconds=options.round)


if __name__ == "__main__":
    sys.exit(main())
