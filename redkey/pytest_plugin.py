"""`pytest --redkey TARGET`. This loads in every pytest run, so it imports nothing until asked."""

from collections.abc import Generator

import pytest

# Keys among a test's user properties, which xdist carries back from its workers.
NOTE = "redkey"  # shown beside the test's name
LAST_WORD = "redkey_last_word"  # about a whole subject, and shown once, at the end
WRONG_USE = "redkey_wrong_use"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("redkey", "conformance of BERT, GPT and T5 implementations").addoption
    add("--redkey", action="append", default=[], metavar="TARGET", help="check this target")
    add("--redkey-claim", action="append", default=[], metavar="PATTERN", help="only these claims")
    add("--redkey-seed", type=int, default=0, metavar="N", help="the seed of all draws")
    add("--redkey-profile", default="default", metavar="NAME", help="quick, default or thorough")
    add("--redkey-expect", metavar="FILE", help="a file of known failures")
    add("--redkey-strict", action="store_true", help="fail what is inconclusive")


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
        self.last_words: list[str] = []
        self.wrong_use = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for key, value in report.user_properties if report.when == "call" else []:
            if key == NOTE:
                self.notes.append(f"{report.nodeid}: {value}")
            elif key == LAST_WORD:
                self.last_words.append(f"redkey: {value}")
            elif key == WRONG_USE:
                self.wrong_use = True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # An xdist worker that ends with this status is taken to have been interrupted.
        if self.wrong_use and not hasattr(session.config, "workerinput"):
            session.exitstatus = 2

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        for line in dict.fromkeys([*self.notes, *self.last_words]):
            terminalreporter.write_line(line)
