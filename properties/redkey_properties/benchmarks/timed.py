"""What a worker does with a group: it runs pytest-benchmark on this very file."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pytest

from redkey_properties.benchmarks.work import Benchmark, Group
from redkey_properties.engine.findings import Stop
from redkey_properties.engine.tracebacks import headline
from redkey_properties.processes.serving import Channel
from redkey_spec.errors import UsageError

FEWEST_ROUNDS, MOST_ROUNDS = 2, 200  # enough for a spread; more would not move the median


def time_group(group: Group, channel: Channel) -> int:
    """Send a record for each benchmark, or the text of a problem. Returns pytest's status."""

    # Nothing of the user's own pytest set-up applies here. And pytest-benchmark switches itself
    # off if it takes the process for an xdist worker.
    for name in [name for name in os.environ if name.startswith("PYTEST_")]:
        del os.environ[name]
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    folder = tempfile.gettempdir()
    arguments = [
        *(__file__, "-q", "--tb=line", "--import-mode=importlib", "--noconftest"),
        *("-c", os.devnull, "--rootdir", folder, "-p", "no:cacheprovider"),
        *("-p", "pytest_benchmark.plugin", "--benchmark-quiet"),
        f"--benchmark-storage=file://{folder}",
    ]
    return int(pytest.main(arguments, [_Benchmarks(group, channel)]))


@dataclass(eq=False)
class _Benchmarks:
    group: Group
    channel: Channel

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        with _reporting(self.channel):
            every = [timed for make in self.group.makers for timed in make()]
        rest = self.group.seconds, self.channel
        metafunc.parametrize(("timed", "seconds", "channel"), [(each, *rest) for each in every])


def test_speed(benchmark: Any, timed: Benchmark, seconds: float, channel: Channel) -> None:
    rounds = 1
    with _reporting(channel):
        if timed.warm:
            began = time.perf_counter()
            timed.run()
            affordable = int(seconds / (time.perf_counter() - began))
            rounds = min(max(affordable, FEWEST_ROUNDS), MOST_ROUNDS)
        result = benchmark.pedantic(timed.run, rounds=rounds)
    labels = {key: getattr(timed, key) for key in ("work", "model", "side", "batch", "length")}
    also = result if isinstance(result, dict) else {}  # what else it measured
    channel.send(labels | also | {"seconds": benchmark.stats.stats.data})


@contextmanager
def _reporting(channel: Channel) -> Iterator[None]:
    """Send the cause of a failure, without pytest's layout."""
    try:
        yield
    except Exception as error:
        channel.send(str(error) if isinstance(error, UsageError | Stop) else headline(error))
        raise
