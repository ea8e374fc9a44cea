from types import SimpleNamespace

import pytest

from redkey import Result, Verdict
from redkey.api.request import Request
from redkey.pytest.suite import Suite


def test_each_claim_of_a_target_is_one_test(project, shell):
    project("def test_mine(): assert False", "test_mine.py")
    project()
    done = shell(
        "pytest",
        "--redkey",
        "model.py:good",
        "--redkey",
        "model.py:leaky",
        "-v",
        "--redkey-profile=quick",
    )
    assert done.returncode == 1
    assert "good::causal.no_future PASSED" in done.stdout
    assert "leaky::causal.no_future FAILED" in done.stdout
    assert "good::cache.steps SKIPPED" in done.stdout
    assert "redkey check model.py:leaky --claim causal.no_future" in done.stdout
    assert "1 failed" in done.stdout  # the user's own test was not asked for


@pytest.mark.slow
def test_one_line_in_a_test_file_does_the_same(project, shell):
    code = """
        banned = decoder(lambda ids: np.where(np.arange(8) == 0, -np.inf, toy(ids)), name="banned")
        test_models = redkey.tests(banned, leaky, expect={"causal.no_future": "being fixed"})
    """
    project(code, "test_mine.py")
    done = shell("pytest", "-v")
    assert done.returncode == 0, done.stdout
    assert "test_models[leaky-causal.no_future] XFAIL" in done.stdout
    assert "[banned-output.finite]: variant banned_tokens" in done.stdout
    assert "[banned-causal.no_future]: " in done.stdout


@pytest.mark.slow
def test_a_target_that_cannot_be_loaded_is_one_message(shell):
    done = shell("pytest", "--redkey", "missing.py:subject", "-n", 1)
    assert done.returncode == 2
    assert "missing.py" in done.stdout + done.stderr
    assert "node down" not in done.stdout + done.stderr
    assert "Traceback" not in done.stdout + done.stderr


def test_an_undecided_comparison_fails_its_test(toy_code):
    suite = Suite.of(Request.of(0, "quick", "numerics", None), [toy_code["good"]])
    undecided = Result("good", "numerics.original", Verdict.INCONCLUSIVE)
    suite.candidates[0].subject_run.results[undecided.claim] = undecided
    with pytest.raises(pytest.fail.Exception, match=r"numerics\.original"):
        suite.tests()["good"]["numerics.original"](SimpleNamespace(user_properties=[]))
