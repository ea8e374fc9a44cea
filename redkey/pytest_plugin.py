"""`pytest --redkey TARGET`. This loads in every pytest run, so it imports nothing until asked."""

from collections.abc import Generator

import pytest

# Keys among a test's user properties, which xdist carries back from its workers.
NOTE = "redkey"  # shown beside the test's name
SUMMARY_LINE = "redkey_summary_line"  # about a whole subject, and shown once, at the end
WRONG_USE = "redkey_wrong_use"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("redkey", "conformance of BERT, GPT and T5 implementations").addoption
    add("--redkey", action="append", default=[], metavar="TARGET", help="check this target")
    add("--redkey-claim", action="append", default=[], metavar="PATTERN", help="only these claims")
    add("--redkey-seed", type=int, default=0, metavar="N", help="the seed of all draws")
    add("--redkey-profile", default="default", metavar="NAME", help="quick, default or thorough")
    add("--redkey-expect", metavar="FILE", help="a file of known failures")
    add("--redkey-plugin", action="append", default=[], metavar="FILE_OR_MODULE", help="own claims")
    add("--redkey-strict", action="store_true", help="fail what is inconclusive")


def pytest_sessionstart(session: pytest.Session) -> None:
    """Before collection, so that `redkey.tests` in a test file gets the plugins' claims too."""
    if plugins := session.config.option.redkey_plugin:
        from redkey.pytest_cases import load_plugins

        load_plugins(plugins)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    config = collector.config
    if isinstance(collector, pytest.Session) and config.option.redkey:
        from redkey.pytest_cases import collectors

        # The user's own tests run beside ours only if they were named on the command line.
        named = config.args_source is config.ArgsSource.ARGS
        report.result = [*(report.result if named else []), *collectors(collector)]
    return report


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Summary())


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
