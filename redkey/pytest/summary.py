"""What redkey adds to the end of a pytest run."""

import pytest

# Keys among a test's user properties, which xdist carries back from its workers.
NOTE = "redkey"  # shown beside the test's name
SUMMARY_LINE = "redkey_summary_line"  # about a whole subject, and shown once, at the end
WRONG_USE = "redkey_wrong_use"


class Summary:
    """Gathers the tests' properties, for the summary and the exit status."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.summary_lines: list[str] = []
        self.wrong_use = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for key, value in report.user_properties if report.when == "call" else []:
            if key == NOTE:
                self.notes.append(f"{report.nodeid}: {value}")
            elif key == SUMMARY_LINE:
                self.summary_lines.append(f"redkey: {value}")
            elif key == WRONG_USE:
                self.wrong_use = True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # An xdist worker that ends with this status is taken to have been interrupted.
        if self.wrong_use and not hasattr(session.config, "workerinput"):
            session.exitstatus = 2

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        for line in dict.fromkeys([*self.notes, *self.summary_lines]):
            terminalreporter.write_line(line)
