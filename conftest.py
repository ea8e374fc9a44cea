"""Settings for the project's own tests."""

import os

import hypothesis
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Where the peers are promised, a peer test that skips has failed."""
    report = yield
    if report.skipped and item.get_closest_marker("peer") and os.environ.get("REDKEY_PEERS"):
        report.outcome, report.longrepr = "failed", f"A peer is missing: {report.longrepr[2]}"
    return report
