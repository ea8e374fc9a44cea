"""`pytest --redkey TARGET`. This loads in every pytest run, so it imports nothing until asked."""

from argparse import Namespace
from collections.abc import Generator

import pytest

from redkey.pytest.summary import Summary

# With any of these options, pytest only lists something.
_NO_TEST_RUNS = (
    *("help", "version", "markers", "cacheshow", "collectonly"),
    *("setuponly", "setupplan", "showfixtures", "show_fixtures_per_test"),
)


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("redkey", "conformance of BERT, GPT and T5 implementations").addoption
    add("--redkey", action="append", default=[], metavar="TARGET", help="check this target")
    add("--redkey-against", metavar="TARGET", help="the original, whose numbers it should give")
    add("--redkey-texts", metavar="FILE", help="your own texts, one a line or as JSON Lines")
    add("--redkey-device", metavar="NAME", help="where hf: targets and originals run")
    add("--redkey-claim", action="append", default=[], metavar="PATTERN", help="only these claims")
    add("--redkey-seed", type=int, default=0, metavar="N", help="the seed of all draws")
    add("--redkey-profile", default="default", metavar="NAME", help="quick, default or thorough")
    add("--redkey-expect", metavar="FILE", help="a file of known failures")
    add("--redkey-plugin", action="append", default=[], metavar="FILE_OR_MODULE", help="own claims")
    add("--redkey-strict", action="store_true", help="fail what is inconclusive")
    add("--redkey-json", metavar="FILE", help="save the run as JSON")
    add("--redkey-report", metavar="FOLDER", help="write a page, CSV tables and JUnit XML")


def _saves(option: Namespace) -> bool:
    asked = option.redkey_json or option.redkey_report
    return bool(asked) and not any(getattr(option, name, None) for name in _NO_TEST_RUNS)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    """A conftest.py that can't be imported ends pytest before there is a session."""
    try:
        return (yield)
    except BaseException as error:
        if _saves(early_config.known_args_namespace):
            from redkey.pytest.saving import save_false_start

            save_false_start(early_config, error)
        raise


def pytest_sessionstart(session: pytest.Session) -> None:
    """Before collection, so that `redkey.tests` in a test file gets the plugins' claims too."""
    if _saves(session.config.option):
        from redkey.pytest.saving import start_saving

        start_saving(session.config)
    if plugins := session.config.option.redkey_plugin:
        from redkey.pytest.suite import load_plugins

        load_plugins(plugins)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    config = collector.config
    if isinstance(collector, pytest.Session) and config.option.redkey:
        from redkey.pytest.suite import collectors

        # The user's own tests run beside ours only if they were named on the command line.
        named = config.args_source is config.ArgsSource.ARGS
        report.result = [*(report.result if named else []), *collectors(collector)]
    return report


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Summary())
