import json
import shlex

import pytest


def verdicts(folder, subject=None):
    results = json.loads((folder / "run.json").read_text())["results"]
    return {r["claim"]: r["verdict"] for r in results if subject in (None, r["subject"])}


def test_a_conforming_model_exits_0_and_the_unchecked_claims_are_counted(project, shell):
    folder = project()
    done = shell("redkey", "check", "model.py:good", "--json", "run.json")
    assert done.returncode == 0, done.stdout + done.stderr
    found = verdicts(folder)
    assert found["causal.no_future"] == "pass"
    assert f"{list(found.values()).count('skipped')} not checked" in done.stdout
    assert {path.name for path in folder.iterdir()} <= {"model.py", "run.json", "__pycache__"}


@pytest.mark.slow
def test_the_printed_command_repeats_the_failure(project, shell):
    project()
    first = shell("redkey", "check", "model:leaky", "--seed", 7, "--profile", "quick")
    assert first.returncode == 1
    failure = first.stdout[first.stdout.index("FAIL") :].partition("Again: ")
    again = shell(*shlex.split(failure[2].splitlines()[0]))
    assert again.returncode == 1
    assert failure[0] in again.stdout


@pytest.mark.slow
def test_a_known_failure_is_excused_and_an_unexpected_pass_reported(project, shell):
    (project() / "known.txt").write_text(
        "causal.no_future: being fixed\nbatch.independent: was broken\n"
    )
    done = shell("redkey", "check", "model.py:leaky", "--expect", "known.txt")
    assert done.returncode == 0
    assert "being fixed" in done.stdout
    assert "unexpected" in done.stdout.lower()
    strict = shell("redkey", "check", "model.py:leaky", "--expect", "known.txt", "--strict")
    assert strict.returncode == 1  # what rests on the known failure is inconclusive


def test_a_wrong_shape_is_one_failure_and_no_traceback(project, shell):
    folder = project("subject = decoder(lambda ids: toy(ids)[:, -1])")
    done = shell("redkey", "check", "model.py:subject", "--json", "run.json")
    assert done.returncode == 1
    assert [claim for claim, verdict in verdicts(folder).items() if verdict == "fail"] == [
        "output.shape"
    ]
    assert "every position" in done.stdout
    assert "Traceback" not in done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("missing.py:good", "", "no file missing.py"),
        ("missing:good", "", "no module missing"),
        ("model.py:god", "", "Did you mean good?"),
        ("model.py:TABLE", "", "not a subject"),
        ("gpt2", "", "hf:NAME"),
        ("model.py:good --claim causal.no_futur", "", "Did you mean causal.no_future?"),
        ("model.py:good --claim mlm", "", "No claim in mlm is about"),
        ("model.py:good --profile quik", "", "Did you mean quick?"),
        ("model.py:good --expect missing.txt", "", "missing.txt"),
        ("model.py:good --json model.py/run.json", "", "model.py"),
        ("model.py:good --json model.py", "", "is an input"),
        ("model.py:good --timeout 0", "", "positive"),
        ("model.py:good --declare pad_id=20", "", "ids run from 0 to 19"),
        ("model.py:good --declare padid=0", "", "Did you mean pad_id?"),
        ("model.py:good", "decoder(toy, eos=3)", "Did you mean eos_id?"),
        ("model.py:good", "decoder(lambda ids, kep: 0)", "Did you mean keep?"),
        ("model.py:good", "import sys; sys.exit(0)", "SystemExit"),
        ("model.py:good", "import os; os._exit(0)", "ended the process"),
        ("model.py:good", "import not_installed", "not_installed"),
        ("model.py:good", "def broken(:", "SyntaxError"),
    ],
)
def test_wrong_use_gets_one_message_and_status_2(project, shell, arguments, code, message):
    project(code)
    done = shell("redkey", "check", *arguments.split())
    assert done.returncode == 2
    assert message in done.stderr
    assert "targets.py" not in done.stderr
    assert not done.stdout


def test_spec_shows_the_figures_that_it_computes(shell):
    shown = shell("redkey", "spec").stdout
    for figure in ("23,837,184", "7,087,872", "109,482,240", "[3,3], 9 pairs", "[5,2], 10 pairs"):
        assert figure in shown
