import json
import shlex
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import redkey
from redkey.cli import build


def verdicts(folder, subject=None):
    results = json.loads((folder / "run.json").read_text())["results"]
    return {r["claim"]: r["verdict"] for r in results if subject in (None, r["subject"])}


def test_a_conforming_model_exits_0_and_the_unchecked_claims_are_counted(project, shell):
    folder = project("import argparse; argparse.ArgumentParser().parse_args()  # it is given none")
    done = shell("redkey", "check", "model.py:good", "--json", "run.json", "--profile", "quick")
    assert done.returncode == 0, done.stdout + done.stderr
    found = verdicts(folder)
    assert found["causal.no_future"] == "pass"
    assert f"{list(found.values()).count('skipped')} not checked" in done.stdout
    assert {path.name for path in folder.iterdir()} <= {"model.py", "run.json", "__pycache__"}


@pytest.mark.slow
def test_the_printed_command_repeats_the_failure(project, shell):
    folder = project()
    first = shell("redkey", "check", "model:leaky", "--seed=7", "--profile=quick", "--json=a.json")
    assert first.returncode == 1
    (failure,) = (r for r in redkey.Report.load(folder / "a.json").results if r.alarming)
    assert failure.again in first.stdout
    assert shell(*shlex.split(failure.again), "--json=b.json").returncode == 1
    assert redkey.Report.load(folder / "b.json").results == (failure,)


@pytest.mark.slow
def test_a_failure_reaches_a_pipe_at_once_and_closing_that_loses_nothing(project):
    folder = project(
        """
        import os, time

        def step(ids, state):
            while not os.path.exists("seen"):
                time.sleep(0.01)
            ids = ids if state is None else np.hstack([state, ids])
            return toy(ids)[:, 0 if state is None else state.shape[1] :], ids

        subjects = [leaky, decoder(toy, step=step), decoder(leaky.forward)]
        """
    )
    words = "check", "model.py:subjects", "--profile=quick", "--timeout=30", "--json=run.json"
    command = [sys.executable, "-m", "redkey", *words]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as running:
        assert any(line.startswith("FAIL causal.no_future") for line in running.stdout)
        running.stdout.close()
        (folder / "seen").touch()
    run = redkey.Report.load(folder / "run.json")
    assert run.complete
    assert [r.claim for r in run.results if r.alarming] == ["causal.no_future"] * 2


@pytest.mark.slow
def test_a_known_failure_is_excused_and_an_unexpected_pass_reported(project, shell):
    (project() / "known.txt").write_text(
        "causal.no_future: being fixed\nbatch.independent: was broken\n"
    )
    done = shell("redkey", "check", "model.py:leaky", "--expect", "known.txt")
    assert done.returncode == 0
    assert "being fixed" in done.stdout
    assert "was broken" in done.stdout
    strict = shell("redkey", "check", "model.py:leaky", "--expect", "known.txt", "--strict")
    assert strict.returncode == 1  # what rests on the known failure is inconclusive


@pytest.mark.parametrize(
    ("target", "keywords", "code", "named"),
    [
        ("missing.py:good", {}, "", "missing.py"),
        ("missing:good", {}, "", "missing"),
        ("model.py:god", {}, "", "good"),
        ("model.py:TABLE", {}, "", "TABLE"),
        ("gpt2", {}, "", "hf:NAME"),
        ("model.py:good", {"claims": "causal.no_futur"}, "", "causal.no_future"),
        ("model.py:good", {"claims": "mlm"}, "", "mlm"),
        ("model.py:good", {"profile": "quik"}, "", "quick"),
        ("model.py:good", {"expect": "missing.txt"}, "", "missing.txt"),
        ("model.py:good", {}, "decoder(toy, eos=3)", "eos_id"),
        ("model.py:good", {}, "decoder(lambda ids, kep: 0)", "keep"),
        ("model.py:good", {}, "import sys; sys.exit(0)", "SystemExit"),
        ("model.py:good", {}, "import not_installed", "not_installed"),
        ("model.py:good", {}, "def broken(:", "SyntaxError"),
    ],
)
def test_wrong_use_names_its_cause(project, monkeypatch, target, keywords, code, named):
    monkeypatch.chdir(project(code))
    with pytest.raises(redkey.UsageError, match=named) as refusal:
        redkey.check(target, **keywords)
    assert "loading.py" not in str(refusal.value)  # no frame of ours


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--json model.py/run.json", "model.py"),
        ("--json model.py", "model.py"),
        ("--timeout 0", "--timeout"),
        ("--declare pad_id", "--declare"),
    ],
)
def test_a_wrong_option_is_refused_before_any_work(project, monkeypatch, options, named):
    monkeypatch.chdir(project())
    refusal = CliRunner().invoke(build(), f"check model.py:good {options}").exception
    assert isinstance(refusal, redkey.UsageError)
    assert named in str(refusal)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "code", "named"),
    [
        ("--claim mlm", "", "mlm"),
        ("--declare pad_id=20", "", "pad_id"),
        ("--declare padid=0", "", "pad_id"),
        ("", "import os; os._exit(7)", "7"),
    ],
)
def test_wrong_use_gets_one_message_and_status_2(project, shell, options, code, named):
    project(code)
    done = shell("redkey", "check", "model.py:good", *options.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert named in done.stderr
    assert "Traceback" not in done.stderr


def test_spec_shows_the_figures_that_it_computes():
    shown = CliRunner().invoke(build(), "spec").stdout
    for figure in ("23,837,184", "7,087,872", "109,482,240", "[3,3], 9 pairs", "[5,2], 10 pairs"):
        assert figure in shown
