"""However the command or pytest ends, what it saved is the truth about this run."""

from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from redkey import Report, Result, Verdict, cli
from redkey_reports.targets import by_target
from redkey_spec.results import UNFINISHED

GREEN = Report(results=(Result("good", "causal.no_future", Verdict.PASS),))
CHECK = ("redkey", "check", "--profile=quick", "--report=out", "--json=saved.json")
PYTEST = ("pytest", "--redkey-profile=quick", "--redkey-report=out", "--redkey-json=saved.json")
SIGNALS = "import os, time\nsubject = decoder(lambda ids: os.kill(os.{}(), {}) or time.sleep(1))"


@pytest.fixture
def saved(tmp_path):
    """A green report is in place. Gives the run that has replaced it in every file."""
    GREEN.write(tmp_path / "out")
    GREEN.save(tmp_path / "saved.json")

    def load():
        run = Report.load(tmp_path / "out")
        assert run == Report.load(tmp_path / "saved.json")
        junit = ElementTree.parse(tmp_path / "out/junit.xml").getroot()
        assert (junit.get("failures") == junit.get("errors") == "0") == run.ok
        assert ("NOT OK" in (tmp_path / "out/summary.md").read_text()) != run.ok
        assert (tmp_path / "out/results.csv").exists() == bool(run.results)
        assert run.made[:10] in (tmp_path / "out/index.html").read_text(encoding="utf-8")
        return run

    return load


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [(*CHECK, "model.py"), (*PYTEST, "--redkey=model.py"), (*PYTEST, "--redkey=model.py", "-n1")],
    ids=["command", "pytest", "xdist"],
)
def test_a_target_that_stopped_loading_is_saved_as_that(project, shell, saved, command):
    project("(")
    assert shell(*command).returncode == 2
    run = saved()
    assert (run.ok, run.complete, list(run.unloaded)) == (False, True, ["model.py"])
    assert "SyntaxError" in run.unloaded["model.py"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ((*CHECK, "model.py", "--against=gone.py"), "gone.py"),
        ((*PYTEST, "--redkey=model.py", "--redkey-plugin=gone.py"), "gone.py"),
        ((*PYTEST, "--redkey=model.py", "--redkey-claim=mlm", "-n1"), "mlm"),
    ],
)
def test_wrong_use_that_is_found_late_is_saved(project, shell, saved, command, cause):
    project()
    assert shell(*command).returncode == 2
    run = saved()
    assert not run.ok
    assert cause in run.stopped


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "process"),
    [((*CHECK, "model.py:subject"), "getppid"), ((*PYTEST, "--redkey=model.py:subject"), "getpid")],
)
@pytest.mark.parametrize("killed", [False, True])
def test_an_interrupted_or_killed_run_is_saved(project, shell, saved, command, process, killed):
    # A background job ignores SIGINT, so pytest is interrupted by the exception itself.
    raises = "def stop(ids): raise KeyboardInterrupt\nsubject = decoder(stop)"
    signals = SIGNALS.format(process, 9 if killed else 15)
    project(raises if process == "getpid" and not killed else signals)
    shell(*command)
    run = saved()
    assert (run.ok, run.unloaded) == (False, {"model.py:subject": UNFINISHED})
    assert bool(run.stopped) == killed


def test_a_crash_of_our_own_is_saved(project, saved, monkeypatch):
    monkeypatch.chdir(project())
    monkeypatch.setattr("redkey.workers.jobs.run_parts", lambda *_: 1 / 0)
    monkeypatch.setattr("redkey.cli._shared.interrupt_when_cancelled", lambda: None)
    CliRunner().invoke(cli.build(), [*CHECK[1:], "model.py"])
    assert "ZeroDivisionError" in saved().stopped


def test_a_mistyped_option_loses_no_report(project, saved, monkeypatch):
    monkeypatch.chdir(project())
    assert CliRunner().invoke(cli.build(), [*CHECK[1:], "--profile=quik"]).exit_code
    assert saved() == GREEN


@pytest.mark.slow
@pytest.mark.parametrize("name", ["conftest.py", "test_model.py"])
def test_a_file_that_pytest_cannot_import_is_saved(project, shell, saved, name):
    project("import not_installed", name)
    assert shell(*PYTEST).returncode
    run = saved()
    assert not run.ok
    assert "not_installed" in run.stopped + run.unloaded.get(name, "")


@pytest.mark.slow
def test_pytest_saves_each_test_file_s_subjects_and_says_what_it_left_out(project, shell, saved):
    tests = "test_it = redkey.tests(decoder({}), claims='causal', profile='quick', seed=3)"
    project(tests.format("toy") + "\ndef test_mine(): pass", "test_a.py")
    project(tests.format("leaky.forward"), "test_b.py")
    project("import os\n" + tests.format("lambda ids: os._exit(0)"), "test_c.py")
    shell(*PYTEST, "-n2", "-k", "no_future or mine")
    run = saved()
    assert (run.seed, run.complete) == (3, True)
    tried = {r.subject: r.verdict for r in run.results if r.verdict != "skipped"}
    assert tried == {"Decoder": "pass", "Decoder #2": "fail", "Decoder #3": "error"}
    assert {r.claim for r in run.results if r.verdict != "skipped"} == {"causal.no_future"}
    assert [own.ok for own in by_target(run).values()] == [True, False, False]

    shell(*PYTEST, "--collect-only")
    assert saved() == run
    shell(*PYTEST, "-x", "test_b.py", "test_a.py")
    assert saved().unloaded["test_a.py"] == UNFINISHED
