"""Runs jobs in turn, each in a fresh process: two libraries' thread pools would fight in one."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

JOB_VARIABLE = "REDKEY_BENCHMARK_JOB"

Record = dict[str, Any]
Call = tuple[str, dict[str, Any]]  # a function that yields cases, as "module:name", and keywords


class Job(NamedTuple):
    title: str
    calls: list[Call]
    seconds: float = 1.0  # to spend on the rounds of one case
    paired: bool = False  # if so, it is taken again in every turn


class Outcome(NamedTuple):
    samples: list[Record]  # each a case's labels, with the `seconds` of all its rounds
    problem: str = ""


def measure(job: Job) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="redkey-bench-") as folder:
        timings, problem = Path(folder, "timings.json"), Path(folder, "problem.txt")
        # Nothing of the user's own pytest set-up applies here.
        command = [
            *(sys.executable, "-P", "-m", "pytest", "--pyargs", f"{__package__}.timed", "-q"),
            *("-c", os.devnull, "--rootdir", folder, "--noconftest", "--import-mode=importlib"),
            *("-p", "no:cacheprovider", "-p", "pytest_benchmark.plugin", "--benchmark-quiet"),
            *(f"--benchmark-json={timings}", f"--benchmark-storage=file://{folder}", "--tb=line"),
        ]
        # pytest-benchmark switches itself off if it takes the process for an xdist worker.
        inherited = {key: text for key, text in os.environ.items() if not key.startswith("PYTEST_")}
        environment = inherited | {
            JOB_VARIABLE: json.dumps(job._asdict() | {"problem": str(problem)}),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        done = subprocess.run(command, env=environment, capture_output=True, check=False)
        saved = json.loads(timings.read_bytes() or "{}") if timings.exists() else {}
        samples = [
            entry["extra_info"] | {"seconds": entry["stats"]["data"]}
            for entry in saved.get("benchmarks", [])
            if entry["extra_info"]
        ]
        if problem.exists():
            return Outcome(samples, problem.read_text("utf-8"))
    return Outcome(
        samples, f"Its process ended with status {done.returncode}." * bool(done.returncode)
    )
