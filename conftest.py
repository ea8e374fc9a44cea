"""Settings for the project's own tests."""

import os
import platform

import hypothesis
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")

# Or else CTranslate2's int8 would overflow on some processors (docs/engines.md).
if platform.machine() in ("x86_64", "AMD64"):
    os.environ.setdefault("CT2_USE_MKL", "1")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Where the peers are promised, a test that skips for want of one has failed."""
    report = yield
    needs_peer = item.get_closest_marker("peer") or item.get_closest_marker("engine")
    if report.skipped and needs_peer and os.environ.get("REDKEY_PEERS"):
        report.outcome, report.longrepr = "failed", f"A peer is missing: {report.longrepr[2]}"
    return report
