"""Settings for the project's own tests."""

import logging
import os
import platform
import re

import hypothesis
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")

# Or else CTranslate2's int8 would overflow on some processors (docs/engines.md).
if platform.machine() in ("x86_64", "AMD64"):
    os.environ.setdefault("CT2_USE_MKL", "1")

# A peer that deprecates something will remove it, so a test that meets such a warning fails.
DEPRECATIONS = ["error::DeprecationWarning", "error::FutureWarning"]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("peer"):  # in front, so that a test can overrule it
            item.add_marker(pytest.mark.filterwarnings(*DEPRECATIONS), append=False)


@pytest.fixture(autouse=True)
def _deprecations_are_errors(request, monkeypatch):
    """Also in the processes that a test starts, and where a library logs one instead of warning."""
    if not request.node.get_closest_marker("peer"):
        yield
        return
    monkeypatch.setenv("PYTHONWARNINGS", ",".join(DEPRECATIONS))
    make, records = logging.getLogRecordFactory(), []

    def keep(*arguments, **keywords):  # a handler would miss those of a muted logger
        records.append(make(*arguments, **keywords))
        return records[-1]

    logging.setLogRecordFactory(keep)
    yield
    logging.setLogRecordFactory(make)
    said = {f"{r.name}: {r.msg}" for r in records if r.levelno >= logging.WARNING}
    if deprecations := [text for text in said if re.search("deprecat", text, re.IGNORECASE)]:
        pytest.fail("\n".join(deprecations), pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Where the peers are promised, a test that skips for want of one has failed."""
    report = yield
    needs_peer = item.get_closest_marker("peer") or item.get_closest_marker("engine")
    if report.skipped and needs_peer and os.environ.get("REDKEY_PEERS"):
        report.outcome, report.longrepr = "failed", f"A peer is missing: {report.longrepr[2]}"
    return report
