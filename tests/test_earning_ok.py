"""Each subject earns its own OK, and the command, pytest, the library and JUnit agree on it."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import redkey
from redkey import Report, Result, Verdict
from redkey.api.request import Request
from redkey.pytest.suite import Suite
from redkey_reports import stored
from redkey_reports.exports import to_junit

SUBJECTS = """
nan = decoder(lambda ids: toy(ids) * np.nan, name="nan")
raises = decoder(lambda ids: 1 / 0, name="raises")
masker = redkey.Masker(lambda ids: 1 / 0, vocab_size=20, mask_id=1, name="masker")
"""
GOOD = Result("good", "causal.no_future", Verdict.PASS)


@pytest.fixture
def folder(project, monkeypatch):
    monkeypatch.chdir(folder := project(SUBJECTS))
    return folder


def check(names, claims, **keywords):
    targets = [f"model.py:{name}" for name in names.split()]
    return redkey.check(*targets, claims=claims.split(), profile="quick", **keywords)


@pytest.mark.parametrize(
    ("claim", "verdict", "ok"),
    [
        ("span.eos", "pass", True),
        ("packing.alone", "variant", True),
        ("output.finite", "variant", False),
        ("determinism.repeats", "pass", False),
        *((f"{t}.output", "pass", False) for t in ("mlm", "clm", "span", "denoise", "loss")),
        ("causal.no_future", "inconclusive", False),
        ("causal.no_future", "skipped", False),
    ],
)
def test_one_subject_s_pass_does_not_cover_for_another(claim, verdict, ok):
    report = Report(results=(GOOD, Result("other", claim, Verdict(verdict))))
    assert report.ok == stored.loads(stored.dumps(report)).ok == ok
    assert ("other" in report.objection) != ok


def test_a_failure_beneath_the_selected_claims_counts_unless_it_is_known(folder):
    report = check("leaky", "batch")
    assert [result.claim for result in report.results if result.alarming] == ["causal.no_future"]
    known = check("leaky", "batch", expect={"causal.no_future": "being fixed"})
    assert known.ok
    (failure,) = [result for result in known.results if result.verdict.broken]
    assert eval(failure.again).results == (failure,)


def test_a_known_failure_earns_nothing(folder):
    report = check("good nan", "causal.no_future", expect={"output.finite": "being fixed"})
    assert (report.ok, report.unearned) == (False, ["nan"])
    assert re.search("causal.*nan", str(report).splitlines()[-1])


def test_a_subject_with_nothing_to_try_is_named_and_not_failed(folder):
    report = check("good masker", "causal.no_future")
    assert (report.ok, report.untried) == (True, ("masker",))
    assert "masker" in str(report).splitlines()[-1]
    assert not check("good masker", "cache").ok


def test_a_stored_run_that_does_not_list_the_untried_keeps_its_verdict():
    report = Report(results=(GOOD, replace(GOOD, subject="other", verdict=Verdict.SKIPPED)))
    document = json.loads(stored.dumps(report))
    del document["untried"], document["unloaded"]
    assert stored.loads(json.dumps(document)).ok


def some(*choices, least=1):
    return st.lists(st.sampled_from(choices), min_size=least, max_size=2, unique=True)


RUNS = st.tuples(
    some("good", "leaky", "nan", "raises", "masker"),
    some("output", "causal.no_future", "causal.no_length", "batch", "cache", "mlm.labels"),
    some("output.shape", "output.finite", "causal.no_future", "mlm.output", least=0),
    st.booleans(),
)


def prepare(folder, run):
    """The run's targets and options, and the exit status that the library implies."""
    names, claims, known, strict = run
    (folder / "known.txt").write_text("".join(f"{claim}: known\n" for claim in known))
    targets = [f"model.py:{name}" for name in names]
    options = {"claims": claims, "profile": "quick", "expect": "known.txt", "strict": strict}
    try:
        report = redkey.check(*targets, **options)
    except redkey.UsageError:
        return targets, options, None, 2
    junit = ElementTree.fromstring(to_junit(report))
    assert (junit.get("failures") == junit.get("errors") == "0") == report.ok
    return targets, options, report, 0 if report.ok else 1


def fails(test):
    try:
        test(SimpleNamespace(user_properties=[]))
    except (pytest.skip.Exception, pytest.xfail.Exception):
        return False
    except pytest.fail.Exception:
        return True
    return False


@pytest.mark.slow
@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(run=RUNS, random=st.randoms(use_true_random=False))
def test_the_tests_agree_with_the_library_in_any_order_and_worker(folder, run, random):
    targets, options, report, _ = prepare(folder, run)
    if report is None:
        with pytest.raises(redkey.UsageError):
            redkey.tests(*targets, **options)
        return
    request = Request.of(seed=0, **options)
    workers = [Suite(request, *request.load(targets)).tests() for _ in range(2)]
    names = [(owner, name) for owner, own in workers[0].items() for name in own]
    random.shuffle(names)
    assert any(fails(random.choice(workers)[owner][name]) for owner, name in names) != report.ok


@pytest.mark.slow
@settings(max_examples=2, suppress_health_check=list(HealthCheck))
@example(run=(["leaky"], ["batch"], [], False), workers=0)
@example(run=(["good", "nan"], ["causal.no_future"], ["output.finite"], False), workers=2)
@example(run=(["good", "masker"], ["cache"], [], False), workers=0)
@given(run=RUNS, workers=st.just(0))
def test_the_command_and_pytest_agree_with_the_library(folder, shell, run, workers):
    targets, options, report, status = prepare(folder, run)
    flags = ["profile=quick", "expect=known.txt", *(f"claim={c}" for c in options["claims"])]
    flags += ["strict"] if options["strict"] else []
    command = shell("redkey", "check", *targets, "--json=run.json", *(f"--{f}" for f in flags))
    flags = [*(f"--redkey={t}" for t in targets), *(f"--redkey-{flag}" for flag in flags)]
    tests = shell("pytest", *flags, "--redkey-json=tests.json", "-n", workers)
    assert command.returncode == tests.returncode == status
    if report:
        assert Report.load("run.json") == Report.load("tests.json") == report
        for caveat in ("are inconclusive for", "Nothing was left to try"):
            assert (caveat in tests.stdout) == (caveat in command.stdout.splitlines()[-1])
