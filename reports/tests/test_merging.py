import json

from typer.testing import CliRunner

from redkey import cli
from redkey_reports.matrix import matrices
from redkey_reports.merging import merge
from redkey_reports.report import Report
from redkey_spec.results import Result, Verdict


def run_of(subject, **verdicts):
    return Report(results=tuple(Result(subject, f"t.{c}", Verdict(v)) for c, v in verdicts.items()))


def test_the_later_result_stands_and_the_change_is_listed():
    before = run_of("s", a="fail", b="pass", c="fail", d="pass", e="pass", f="pass")
    after = run_of("s", a="pass", b="error", c="skipped", d="variant", e="pass")
    merged = merge({"before": before, "after": after})
    assert merged.results == (*after.results, before.results[-1])
    assert [(change["claim"], change["change"]) for change in merged.tables["changes"]] == [
        *[("t.a", "now held"), ("t.b", "now broken")],
        *[("t.c", "not checked now"), ("t.d", "differs")],
    ]


def test_nothing_changed_is_not_the_same_as_nothing_to_compare():
    one, other = run_of("one", a="pass"), run_of("other", a="fail")
    assert merge({"a": one, "b": one}).tables["changes"] == []
    assert "changes" not in merge({"a": one, "b": other}).tables


def test_merging_keeps_every_runs_tables_and_circumstances():
    first = Report(seed=1, versions={"torch": "2.4"}, tables={"t": [{"x": 1}], "u": [{"y": 1}]})
    second = Report(seed=2, versions={"torch": "2.5"}, tables={"t": [{"x": 2}]}, complete=False)
    merged = merge({"a": first, "b": second})
    assert merged.tables["t"] == [{"run": "a", "x": 1}, {"run": "b", "x": 2}]
    assert merged.tables["u"] == [{"y": 1}]
    assert [run["seed"] for run in merged.tables["runs"]] == ["1", "2"]
    assert (merged.versions, merged.complete) == ({"torch": "2.4 / 2.5"}, False)


def test_only_subjects_that_share_claims_share_a_matrix():
    runs = run_of("good", a="pass"), run_of("masker", z="pass"), run_of("bad", a="pass", b="fail")
    [matrix] = matrices([result for run in runs for result in run.results])
    assert (matrix.subjects, matrix.claims) == (["bad", "good"], ["t.a", "t.b"])


def test_the_command_compares_runs_whose_files_have_one_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_of("s", a="fail").save("old/run.json")
    run_of("s", a="pass").save("new/run.json")
    done = CliRunner().invoke(cli.build(), "report old/run.json new/run.json --out out")
    assert done.exit_code == 0
    assert "now held" in done.output
    assert json.loads((tmp_path / "out" / "run.json").read_text())["ok"]
    for name in ("index.html", "summary.md", "changes.csv"):
        assert "now held" in (tmp_path / "out" / name).read_text(encoding="utf-8")


def test_the_command_does_not_replace_a_run_that_it_merges(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_of("s", a="fail").save("run.json")
    run_of("s", a="pass").save("new.json")
    done = CliRunner().invoke(cli.build(), "report run.json new.json --out .")
    assert "would replace run.json" in str(done.exception)
    assert not Report.load("run.json").ok
