"""`pytest --redkey TARGET`. This loads in every pytest run, so it imports nothing until asked."""

from collections.abc import Generator

import pytest

from redkey.pytest_summary import Summary


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("redkey", "conformance of BERT, GPT and T5 implementations").addoption
    add("--redkey", action="append", default=[], metavar="TARGET", help="check this target")
    add("--redkey-against", metavar="TARGET", help="the original, whose numbers it should give")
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
