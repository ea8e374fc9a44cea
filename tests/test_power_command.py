"""`redkey power`, as a user runs it."""

import json
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from redkey.cli import build
from redkey_properties.engine.options import Options
from redkey_properties.selftest import power


@pytest.mark.slow
def test_it_prints_and_saves_each_judgement(tmp_path):
    saved = tmp_path / "power.json"
    options = "--only no_causal_mask --only plain_bert --seeds 2 --profile quick --jobs 2 --json"
    done = subprocess.run(
        [sys.executable, "-m", "redkey", "power", *options.split(), saved],
        capture_output=True,
        text=True,
        check=True,
    )
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert any(line.startswith("no_causal_mask causal.no_future 2") for line in lines)
    records = json.loads(saved.read_text())["tables"]["power"]
    assert [(r["specimen"], r["seed"], r["failed"], r["right"]) for r in records] == [
        ("plain_bert", 0, "", True),
        ("plain_bert", 1, "", True),
        ("no_causal_mask", 0, "causal.no_future", True),
        ("no_causal_mask", 1, "causal.no_future", True),
    ]


@pytest.mark.parametrize(("interrupted", "status"), [(False, 1), (True, 130)])
def test_a_miss_or_an_interruption_fails_and_is_saved(monkeypatch, tmp_path, interrupted, status):
    def blind(chosen, seeds, profile, jobs):
        for seed in seeds:
            yield power.judge(chosen[0], Options(seed, "quick", claims=("output",)))
            if interrupted:
                raise KeyboardInterrupt

    monkeypatch.setattr(power, "measure", blind)
    saved = tmp_path / "power.json"
    arguments = ["power", "--only", "no_causal_mask", "--seeds", "2", "--json", str(saved)]
    done = CliRunner().invoke(build(), arguments)
    assert done.exit_code == status
    first, *_ = json.loads(saved.read_text())["tables"]["power"]
    assert (first["right"], first["mistake"] in done.stdout) == (False, True)
    assert json.loads(saved.read_text())["complete"] is not interrupted


def test_a_second_interrupt_does_not_cut_the_shutdown_short(monkeypatch, tmp_path):
    shut_down = []

    def interrupted_twice(chosen, seeds, profile, jobs):
        try:
            yield power.judge(chosen[0], Options(0, "quick"))
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGINT)
            shut_down.append(True)

    monkeypatch.setattr(power, "measure", interrupted_twice)
    saved, before = tmp_path / "power.json", signal.getsignal(signal.SIGINT)
    done = CliRunner().invoke(build(), ["power", "--only", "no_causal_mask", "--json", str(saved)])
    assert (done.exit_code, shut_down) == (130, [True])
    assert len(json.loads(saved.read_text())["tables"]["power"]) == 1
    assert signal.getsignal(signal.SIGINT) is before
