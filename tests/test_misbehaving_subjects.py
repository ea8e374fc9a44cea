"""Whatever a subject does, it gets a verdict, and the other subjects get theirs."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

pytestmark = pytest.mark.slow

TROUBLE = """
import ctypes, os, random, sys

def when_long(trouble):
    def forward(ids):
        if ids.shape == (1, 12):
            trouble()
        return toy(ids)
    return decoder(forward, name="bad")

def refuse():
    raise ValueError("too long for me")
"""


def check(project, shell, code, *flags):
    folder = project(TROUBLE + code)
    targets = "model.py:bad", "model.py:good"
    done = shell("redkey", "check", *targets, "--profile", "quick", "--json", "run.json", *flags)
    results = json.loads((folder / "run.json").read_text())["results"]
    good = [result["verdict"] for result in results if result["subject"] == "good"]
    assert set(good) == {"pass", "skipped"}
    assert len(results) == 2 * len(good)
    return done, {result["claim"]: result for result in results if result["subject"] == "bad"}


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("refuse", "ValueError: too long for me"),
        ("lambda: sys.exit(0)", "SystemExit"),
        ("lambda: np.empty(2**50)", "MemoryError"),
        ("lambda: os._exit(0)", "status 0"),
        ("lambda: ctypes.string_at(0)", "Segmentation fault"),
        ("lambda: os.kill(os.getpid(), 9)", "Killed"),
        ("lambda: ctypes.PyDLL(None).sleep(600)", "--timeout"),
    ],
)
def test_trouble_on_some_inputs_is_an_error(project, shell, trouble, message):
    done, results = check(project, shell, f"bad = when_long({trouble})", "--timeout", 1)
    assert done.returncode == 1
    assert results["output.shape"]["verdict"] == "error"
    assert message in results["output.shape"]["message"]
    assert "redkey_properties" not in done.stdout
    if "kill" not in trouble and "_exit" not in trouble:  # those leave no stack behind
        assert "model.py" in json.dumps(results["output.shape"]["evidence"])


@pytest.mark.parametrize(
    ("forward", "claim"),
    [
        ("None", "output.shape"),
        ("toy(ids)[..., :0]", "output.shape"),
        ("(toy(ids), None)", "output.shape"),
        ("'logits'", "output.shape"),
        ("toy(ids) * np.nan", "output.finite"),
        ("toy(ids) * 0 + 1", "output.varies"),
        ("toy(ids * 0)", "output.varies"),
    ],
)
def test_a_useless_output_fails_once_and_passes_nothing_else(toy_code, forward, claim):
    subject = eval(f"decoder(lambda ids: {forward})", toy_code)
    report = toy_code["redkey"].check(subject)
    assert [result.claim for result in report.results if result.verdict.broken] == [claim]
    assert {result.topic for result in report.results if result.verdict.held} <= {"output"}
    assert not report.ok


def test_bad_manners_alone_change_no_verdict(project, shell):
    code = """
BUFFER = np.zeros((256, 12, 8))

def rude(ids):
    print("noise" * 20_000)
    random.seed(0)
    np.random.seed(0)
    os.chdir("/")
    assert not sys.stdin.read()
    outputs = BUFFER[: len(ids), : ids.shape[1]]
    outputs[:] = toy(ids)
    ids[:] = 0
    return outputs

bad = decoder(rude, name="bad")
"""
    done, results = check(project, shell, code)
    assert done.returncode == 0
    assert {result["verdict"] for result in results.values()} == {"pass", "skipped"}
    assert "noisenoise" not in done.stdout + done.stderr


def test_what_python_prints_as_it_starts_is_no_message(project, shell, monkeypatch):
    folder = project()
    (folder / "sitecustomize.py").write_text("print('Welcome', end='', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    assert shell("redkey", "check", "model.py:good", "--claim", "batch.independent").returncode == 0


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_its_results(project, interrupt):
    folder = project("""
        import os, pathlib, time
        def stuck(ids):
            pathlib.Path("pid.part").write_text(str(os.getpid()))
            os.rename("pid.part", "pid")
            time.sleep(600)
        bad = decoder(stuck)
    """)
    arguments = ["check", "model.py:good", "model.py:bad", "--json", "run.json"]
    with subprocess.Popen(
        [sys.executable, "-m", "redkey", *arguments], cwd=folder, stdout=subprocess.DEVNULL
    ) as command:
        while not (folder / "pid").exists() and command.poll() is None:
            time.sleep(0.05)
        time.sleep(0.5)  # lets the supervisor read what was sent before
        command.send_signal(interrupt)
    assert command.returncode == 130
    run = json.loads((folder / "run.json").read_text())
    assert not run["complete"]
    assert {result["subject"] for result in run["results"]} == {"good"}
    with pytest.raises(ProcessLookupError):
        os.kill(int((folder / "pid").read_text()), 0)
