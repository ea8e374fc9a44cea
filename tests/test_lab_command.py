"""`redkey lab`, on a study that is cut short."""

from dataclasses import replace

import pytest
from typer.testing import CliRunner

import redkey
from redkey import cli
from redkey_properties.lab import running
from redkey_properties.lab.studies import STUDIES


@pytest.fixture
def lab(monkeypatch):
    for name in ("continuation", "losses"):
        first = next(iter(STUDIES[name].designs.values()))
        short = replace(first, stage="from scratch", steps=3)
        monkeypatch.setitem(STUDIES, name, STUDIES[name]._replace(designs={"short": short}))

    def call(*arguments):
        both = "--only", "continuation", "--only", "losses", "--seeds", "2", "--jobs", "1"
        return CliRunner().invoke(cli.build(), ["lab", *both, *map(str, arguments)])

    return call


def test_it_prints_tables_and_saves_curves_and_notes(lab, tmp_path):
    outcome = lab("--seed", 7, "--report", tmp_path)
    assert outcome.exit_code == 0, outcome.output
    assert "baseline: frequencies" in outcome.output
    report = redkey.Report.load(tmp_path / "run.json")
    short = report.table("lab").query("design == 'short'")
    assert (report.seed, short.seeds.tolist()) == (7, [2, 2])
    assert (short.low < short.high).all()
    page = (tmp_path / "index.html").read_text(encoding="utf-8")
    assert "<svg" in page
    assert report.tables["notes"][0]["text"][:20] in page


def test_an_interrupted_run_keeps_its_finished_experiments(lab, monkeypatch, tmp_path):
    def fit(experiment, *others, whole=running.fit):
        if experiment.objective == "mlm":
            raise KeyboardInterrupt
        return whole(experiment, *others)

    monkeypatch.setattr(running, "fit", fit)
    assert lab("--json", tmp_path / "run.json").exit_code == 130
    report = redkey.Report.load(tmp_path / "run.json")
    assert not report.complete
    assert set(report.table("lab").experiment) == {"continuation"}


def test_a_misspelt_experiment_gets_a_suggestion(lab):
    refusal = lab("--only", "leakge").exception
    assert isinstance(refusal, redkey.UsageError)
    assert "leakage" in str(refusal)
