"""The file that pytest runs: one benchmark for each case of the job in the environment."""

import json
import os
import pkgutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from redkey_properties.benchmarks.cases import Case
from redkey_properties.benchmarks.measure import JOB_VARIABLE
from redkey_properties.engine.findings import Stop
from redkey_properties.engine.tracebacks import headline
from redkey_spec.errors import UsageError

FEWEST_ROUNDS, MOST_ROUNDS = 2, 200


@contextmanager
def _reporting(job: dict[str, Any]) -> Iterator[None]:
    """Leave the cause of a failure where the parent can read it without pytest's layout."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, UsageError | Stop) else headline(error)
        Path(job["problem"]).write_text(cause, "utf-8", "backslashreplace")
        raise


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    job = json.loads(os.environ[JOB_VARIABLE])
    with _reporting(job):
        cases = [
            case for name, given in job["calls"] for case in pkgutil.resolve_name(name)(**given)
        ]
    metafunc.parametrize(("job", "case"), [(job, case) for case in cases])


def test_speed(benchmark: Any, job: dict[str, Any], case: Case) -> None:
    rounds = 1
    with _reporting(job):
        if case.warm:
            began = time.perf_counter()
            case.run()
            affordable = int(job["seconds"] / (time.perf_counter() - began))
            rounds = min(max(affordable, FEWEST_ROUNDS), MOST_ROUNDS)
        result = benchmark.pedantic(case.run, rounds=rounds)
    keys = ("work", "model", "side", "batch", "length")
    benchmark.extra_info |= {key: getattr(case, key) for key in keys}
    if isinstance(result, dict):  # what else the case measured
        benchmark.extra_info |= result
