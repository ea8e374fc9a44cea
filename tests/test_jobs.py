"""Targets side by side: the same run, whatever the number of jobs."""

import pytest

import redkey
from redkey.targets.settings import Settings
from redkey_reports.targets import by_target

QUICK = ("--profile", "quick", "--claim", "causal.no_future", "--json", "run.json")
LOGGED = """
import os, pathlib

def log(word):
    with pathlib.Path(__file__).with_name("log").open("a") as file:
        print(word, os.getpid(), file=file)

log("imported")
"""


def logged(folder):
    return [line.split() for line in (folder / "log").read_text().splitlines()]


@pytest.mark.slow
def test_the_number_of_jobs_changes_no_result_and_each_file_is_imported_once(shell, project):
    for name in ("a.py", "b.py", "c.py"):
        folder = project(LOGGED + "plain = decoder(toy)", name)
    targets = ("a.py:good", "b.py", "gone.py", "a.py:leaky", "c.py:plain")
    runs = []
    for jobs in ("1", "3"):
        assert shell("redkey", "check", *targets, *QUICK, "--jobs", jobs).returncode == 2
        runs.append(redkey.Report.load(folder / "run.json"))
    assert runs[0].results == runs[1].results
    assert list(runs[1].unloaded) == ["gone.py"]
    assert [result.subject for result in runs[1].results] == [
        *("good (a.py:good)", "good (b.py:good)", "leaky (b.py:leaky)", "b.py:plain"),
        *("leaky (a.py:leaky)", "c.py:plain"),
    ]
    assert len(logged(folder)) == 2 * 3


@pytest.mark.slow
def test_two_targets_run_at_the_same_time(shell, project):
    for own, other in ("ab", "ba"):
        project(
            f"""
            import pathlib, time

            def waits_for_the_other(ids):
                pathlib.Path("{own}").touch()
                while not pathlib.Path("{other}").exists():
                    time.sleep(0.01)
                return toy(ids)

            subject = decoder(waits_for_the_other)
            """,
            f"{own}.py",
        )
    done = shell("redkey", "check", "a.py:subject", "b.py:subject", *QUICK, "--jobs", "2")
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_a_large_model_is_freed_before_the_next_one_loads(shell, project):
    large = """
for line in pathlib.Path("log").read_text().splitlines()[:-1]:
    try:
        os.kill(int(line.split()[1]), 0)  # which only asks whether the process lives
        log("together")
    except ProcessLookupError:
        pass
subject = decoder(toy, parameters={"weights": (10**5, 10**5)})
"""
    for name in ("a.py", "b.py", "c.py"):
        folder = project(LOGGED + large, name)
    targets = ("a.py:subject", "b.py:subject", "c.py:subject")
    assert shell("redkey", "check", *targets, *QUICK, "--jobs", "2").returncode == 0
    assert [word for word, _ in logged(folder)] == ["imported"] * 3


@pytest.mark.slow
def test_an_original_is_imported_once_and_need_not_suit_every_target(shell, project):
    project(LOGGED + "\ntwin = decoder(toy)", "original.py")
    project(name="a.py")
    folder = project("sampler = redkey.Sampler(lambda logits: logits.argmax(1), top_k=1)", "b.py")
    targets = ("b.py:sampler", "a.py:good", "original.py:twin")
    done = shell("redkey", "check", *targets, "--against", "original.py:good", "--profile", "quick")
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(logged(folder)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("jobs", ["1", "2"])
def test_wrong_use_in_one_target_loses_no_other(jobs, shell, project):
    project('bad = decoder(toy, parameters={"epsilon": 1e-5})', "a.py")
    project("slip = decoder(lambda ids: (toy(ids), None))", "b.py")
    folder = project(name="c.py")
    targets = ("a.py:bad", "b.py:slip", "c.py:good")
    done = shell("redkey", "check", *targets, *QUICK, "--jobs", jobs)
    assert done.returncode == 2
    run = redkey.Report.load(folder / "run.json")
    assert "epsilon" in run.unloaded["a.py:bad"]
    runs = by_target(run)
    assert [run.ok for run in runs.values()] == [False, False, True]
    assert [r.is_slip for r in runs["b.py:slip"].results if r.alarming] == [True]


@pytest.mark.slow
def test_an_interruption_leaves_a_finished_target_its_verdict(shell, project):
    project(name="a.py")
    project(
        "import os, time\nos.kill(os.getppid(), 15)  # as a cancelled job\ntime.sleep(60)", "b.py"
    )
    folder = project(name="c.py")
    done = shell("redkey", "check", "a.py:good", "b.py:good", "c.py:good", *QUICK, "--jobs", "1")
    assert done.returncode == 130
    run = redkey.Report.load(folder / "run.json")
    assert (run.complete, run.stopped) == (False, "")
    assert [run.ok for run in by_target(run).values()] == [True, False, False]


@pytest.mark.peer
def test_one_targets_default_dtype_does_not_reach_the_next(shell, project):
    pytest.importorskip("torch")
    project("import torch\ntorch.set_default_dtype(torch.float64)", "a.py")
    project("import torch\nassert torch.ones(1).dtype == torch.float32", "b.py")
    assert shell("redkey", "check", "a.py:good", "b.py:good", *QUICK, "--jobs", "1").returncode == 0


@pytest.mark.peer
@pytest.mark.parametrize("device", ["meta", "cuda"])
def test_a_default_device_is_put_back_even_if_the_machine_lacks_it(device):
    torch = pytest.importorskip("torch")
    with Settings().active():
        torch.set_default_device(device)
    assert torch.ones(1).device.type == "cpu"


@pytest.mark.peer
def test_an_original_keeps_its_default_dtype_for_every_target(shell, project):
    pytest.importorskip("torch")
    project("", "a.py")
    project("", "b.py")
    project(
        """
        import torch

        torch.set_default_dtype(torch.float64)

        def in_double(ids):
            assert torch.ones(1).dtype == torch.float64
            return toy(ids)

        original = decoder(in_double, name="original")
        """,
        "c.py",
    )
    against = "--against", "c.py:original", "--claim", "numerics"
    done = shell("redkey", "check", "a.py:good", "b.py:good", *against)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_a_subject_that_no_chosen_claim_is_about_adds_no_row_and_stops_nothing(shell, project):
    project(
        """
        del leaky
        sampler = redkey.Sampler(lambda logits: logits.argmax(1), top_k=1, name="greedy")
        miscounted = decoder(toy, parameters={"epsilon": 1e-5}, name="miscounted")
        """,
        "a.py",
    )
    folder = project("sampler = redkey.Sampler(lambda logits: logits.argmax(1), top_k=1)", "b.py")
    chosen = ("--profile", "quick", "--claim", "sampling", "--json", "run.json")
    done = shell("redkey", "check", "a.py", "b.py", *chosen, "--jobs", "1")
    assert done.returncode == 0, done.stdout + done.stderr
    runs = by_target(redkey.Report.load(folder / "run.json"))
    assert {target: run.ok for target, run in runs.items()} == {"a.py": True, "b.py": True}
