"""Times each group in a fresh process: two libraries' thread pools would fight in one."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from redkey_properties.benchmarks.work import Benchmark

GROUP, PROBLEM = "group.pickle", "problem.txt"  # files in the root folder of the pytest run

Record = dict[str, Any]


class Group(NamedTuple):
    title: str
    makers: Sequence[Callable[[], Iterable[Benchmark]]]  # pickled, and called in the process
    seconds: float = 1.0  # to spend on the rounds of one benchmark
    paired: bool = False  # if so, it is taken again in every turn


def measure(group: Group) -> tuple[list[Record], str]:
    """Each benchmark's labels with the `seconds` of all its rounds, and what went wrong."""
    with tempfile.TemporaryDirectory(prefix="redkey-bench-") as folder:
        timings, problem = Path(folder, "timings.json"), Path(folder, PROBLEM)
        Path(folder, GROUP).write_bytes(pickle.dumps(group))
        # Nothing of the user's own pytest set-up applies here.
        command = [
            *(sys.executable, "-P", "-m", "pytest", "--pyargs", f"{__package__}.timed", "-q"),
            *("-c", os.devnull, "--rootdir", folder, "--noconftest", "--import-mode=importlib"),
            *("-p", "no:cacheprovider", "-p", "pytest_benchmark.plugin", "--benchmark-quiet"),
            *(f"--benchmark-json={timings}", f"--benchmark-storage=file://{folder}", "--tb=line"),
        ]
        # pytest-benchmark switches itself off if it takes the process for an xdist worker.
        inherited = {key: text for key, text in os.environ.items() if not key.startswith("PYTEST_")}
        environment = inherited | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = subprocess.run(command, env=environment, capture_output=True, check=False)
        saved = json.loads(timings.read_bytes() or "{}") if timings.exists() else {}
        samples = [
            entry["extra_info"] | {"seconds": entry["stats"]["data"]}
            for entry in saved.get("benchmarks", [])
            if entry["extra_info"]
        ]
        if problem.exists():
            return samples, problem.read_text("utf-8")
    return samples, f"Its process ended with status {done.returncode}." if done.returncode else ""
