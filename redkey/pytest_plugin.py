"""`pytest --redkey TARGET`. This loads in every pytest run, so it imports nothing until asked."""

from collections.abc import Generator

import pytest

NOTE = "redkey"  # the key of a passed test's note among its user properties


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


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter") -> None:
    for report in terminalreporter.stats.get("passed", []):
        for key, note in getattr(report, "user_properties", []):
            if key == NOTE:
                terminalreporter.write_line(f"{report.nodeid}: {note}")
