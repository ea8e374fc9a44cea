"""`redkey survey`, on a small slice of transformers."""

import json
import runpy
from pathlib import Path

import pytest

import redkey
from redkey.workers.survey import known_failures
from redkey_properties.survey.architectures import architectures

pytestmark = pytest.mark.peer

DOCS = Path(__file__).parents[1] / "docs"


@pytest.fixture(autouse=True)
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


@pytest.fixture
def survey(shell, tmp_path):
    """Runs the command, in a folder whose own pytest settings would break it."""

    def run(*names, options=()):
        (tmp_path / "conftest.py").write_text("raise SystemExit('collected')")
        (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option")
        only = [f"--only={name}" for name in names]
        done = shell("redkey", "survey", "-n1", "--json=run.json", *only, *options)
        assert done.returncode in (0, 1), done.stderr
        return done, json.loads((tmp_path / "run.json").read_text())

    return run


def broken(run):
    return [r for r in run["results"] if r["verdict"] in ("fail", "error")]


def test_a_pattern_matches_the_head_the_type_or_both():
    assert architectures(["bert"]) == ["causal/bert", "masked/bert"]
    assert architectures(["causal/gpt_neo?"]) == ["causal/gpt_neox"]
    assert "seq2seq/t5" in architectures(["seq2seq"])
    with pytest.raises(redkey.UsageError, match="llama"):
        architectures(["lama"])


def test_known_failures_name_real_architectures():
    assert {name for name, _ in known_failures()} <= set(architectures([]))


@pytest.mark.slow
def test_a_slice(survey):
    done, run = survey("mistral", "masked/roberta", "t5", "causal/bart", "musicgen")
    assert done.returncode == 0, done.stdout
    assert "causal/musicgen" in done.stdout
    assert run["results"][0]["again"].endswith("--seed 0 --profile quick --timeout 300")
    assert [row["architecture"] for row in run["tables"]["unreached"]] == ["causal/musicgen"]
    passed = {(r["subject"], r["claim"]) for r in run["results"] if r["verdict"] == "pass"}
    assert passed >= {
        ("causal/mistral/eager", "causal.window"),
        ("causal/mistral/sdpa", "generation.batch"),
        ("masked/roberta/sdpa", "padding.alone"),
        ("seq2seq/t5/eager", "loss.own_logits"),
    }
    # A confirmed finding is still a failure, with its reason.
    assert {(r["subject"], r["claim"], bool(r["expected"])) for r in broken(run)} == {
        ("causal/bart/eager", "loss.own_logits", True),
        ("causal/bart/sdpa", "loss.own_logits", True),
    }


@pytest.mark.slow
def test_a_lost_worker_costs_one_architecture(survey):
    done, run = survey("gpt2", "t5", options=["--timeout=0.01"])
    assert done.returncode == 1
    assert [r["subject"] for r in broken(run)] == ["causal/gpt2", "seq2seq/t5"]


@pytest.mark.slow
def test_a_gateway_finds_what_a_local_worker_does(survey):
    runs = [survey("gpt2", options=options)[1] for options in ([], ["-n0", "--tx=2*popen"])]
    assert runs[0]["results"] == runs[1]["results"] != []


@pytest.mark.slow
def test_a_gateway_that_does_not_start_is_wrong_use(shell):
    done = shell("redkey", "survey", "--only=gpt2", "--tx=popen//python=./absent")
    assert done.returncode == 2
    assert "./absent" in done.stderr


@pytest.fixture
def findings(transformers):
    return runpy.run_path(str(DOCS / "survey_findings.py"))


def test_every_known_failure_has_a_reproduction_and_a_row_in_the_docs(findings):
    known = {(why.partition(":")[0], name) for (name, _), why in known_failures().items()}
    shown = findings["FINDINGS"].items()
    assert known == {(finding, name) for finding, (_, names) in shown for name in names[1:]}
    page = (DOCS / "survey.md").read_text("utf-8")
    assert [finding for finding, _ in shown if f"`{finding}`" not in page] == []


@pytest.mark.slow
def test_each_reproduction_shows_its_finding_and_its_control_does_not(findings):
    for function, (control, *affected) in findings["FINDINGS"].values():
        assert abs(findings["measure"](function, control)) < 1e-4, (function, control)
        for architecture in affected:
            seen = findings["measure"](function, architecture)
            shown = "raise" in function.__doc__ if isinstance(seen, Exception) else seen > 1e-3
            assert shown, (function, architecture, seen)
