"""The file that pytest runs: it times each benchmark of the group in its root folder."""

import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from redkey_properties.benchmarks.measure import GROUP, PROBLEM
from redkey_properties.benchmarks.work import Benchmark
from redkey_properties.engine.findings import Stop
from redkey_properties.engine.tracebacks import headline
from redkey_spec.errors import UsageError

FEWEST_ROUNDS, MOST_ROUNDS = 2, 200  # enough for a spread; more would not move the median


@contextmanager
def _reporting(config: pytest.Config) -> Iterator[None]:
    """Leave the cause of a failure where the parent can read it without pytest's layout."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, UsageError | Stop) else headline(error)
        (config.rootpath / PROBLEM).write_text(cause, "utf-8", "backslashreplace")
        raise


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    with _reporting(metafunc.config):
        group = pickle.loads((metafunc.config.rootpath / GROUP).read_bytes())
        each = [(timed, group.seconds) for make in group.makers for timed in make()]
    metafunc.parametrize(("timed", "seconds"), each)


def test_speed(benchmark: Any, pytestconfig: Any, timed: Benchmark, seconds: float) -> None:
    rounds = 1
    with _reporting(pytestconfig):
        if timed.warm:
            began = time.perf_counter()
            timed.run()
            affordable = int(seconds / (time.perf_counter() - began))
            rounds = min(max(affordable, FEWEST_ROUNDS), MOST_ROUNDS)
        result = benchmark.pedantic(timed.run, rounds=rounds)
    keys = ("work", "model", "side", "batch", "length")
    benchmark.extra_info |= {key: getattr(timed, key) for key in keys}
    if isinstance(result, dict):  # what else it measured
        benchmark.extra_info |= result
