"""A pytest plugin that counts the random programs of a whole run by outcome. Under xdist it sees every worker's."""

from collections import defaultdict

import pytest

PROPERTY = "random programs"
PASSED, FAILED = "passed", "failed"
LARGEST_SHARE_LEFT_OUT = 0.04
LEEWAY = 4  # Programs, so that chance does not fail a short run.


class Tally:
    def __init__(self):
        self.numbers = defaultdict(list)

    def leaves_out_too_many(self):
        total = sum(map(len, self.numbers.values()))
        left_out = sum(len(numbers) for outcome, numbers in self.numbers.items() if outcome not in (PASSED, FAILED))
        return left_out > LARGEST_SHARE_LEFT_OUT * total + LEEWAY

    def pytest_runtest_logreport(self, report):
        if report.when == "call":
            for number, outcome in dict(report.user_properties).get(PROPERTY, ()):
                self.numbers[outcome].append(number)

    def pytest_sessionfinish(self, session):
        is_worker = hasattr(session.config, "workerinput")
        if not is_worker and session.exitstatus == pytest.ExitCode.OK and self.leaves_out_too_many():
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self.numbers:
            terminalreporter.section(PROPERTY)
        for outcome, numbers in sorted(self.numbers.items(), key=lambda entry: -len(entry[1])):
            shown = sorted(numbers)[: None if outcome == FAILED else 5]
            rerun = "" if outcome == PASSED else f" (FUZZ_ONLY={','.join(map(str, shown))})"
            terminalreporter.line(f"{len(numbers):6} {outcome}{rerun}")
        if self.leaves_out_too_many():
            terminalreporter.line(f"FAILED: more than {LARGEST_SHARE_LEFT_OUT:.0%} were left out", red=True)
