import json
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from redkey import cli
from redkey_reports.earlier import is_earlier
from redkey_reports.matrix import matrices
from redkey_reports.merging import merge
from redkey_reports.report import Report
from redkey_reports.targets import by_target
from redkey_spec.results import NOT_RUN, UNFINISHED, Result, Verdict


def run_of(subject, **verdicts):
    return Report(results=tuple(Result(subject, f"t.{c}", Verdict(v)) for c, v in verdicts.items()))


def test_the_later_result_stands_and_the_change_is_listed():
    before = run_of("s", a="fail", b="pass", c="fail", d="pass", e="pass", f="pass")
    after = run_of("s", a="pass", b="error", c="skipped", d="variant", e="pass")
    merged = merge({"before": before, "after": after})
    *later, kept = merged.results
    assert (tuple(later), replace(kept, notes=())) == (after.results, before.results[-1])
    assert [(change["claim"], change["change"]) for change in merged.tables["changes"]] == [
        *[("t.a", "now held"), ("t.b", "now broken")],
        *[("t.c", "not checked now"), ("t.d", "differs")],
    ]


@pytest.mark.parametrize(("now", "is_blocked"), [("pass", False), ("fail", True)])
def test_what_a_recheck_leaves_is_marked_once_as_earlier(now, is_blocked):
    blocked = Result("s", "t.b", Verdict.INCONCLUSIVE, "It rests on t.a, which failed.")
    before = Report(results=(*run_of("s", a="fail").results, blocked))
    merged = merge({"a": before, "b": run_of("s", a=now), "c": run_of("s", a=now)})
    new, kept = merged.results
    assert (is_earlier(new), is_earlier(kept), len(kept.notes)) == (False, True, 1)
    assert (kept.verdict, "which failed" in kept.message) == ("inconclusive", is_blocked)
    assert "1 result is from an earlier run" in str(Report(**vars(merged)))


def test_subjects_side_by_side_are_not_earlier():
    merged = merge({"a": run_of("one", a="pass"), "b": run_of("other", a="pass")})
    assert not any(map(is_earlier, merged.results))


def test_a_failure_stands_if_its_test_was_not_run_again():
    after = Report(results=(Result("s", "t.a", Verdict.SKIPPED, NOT_RUN),))
    assert not merge({"before": run_of("s", a="fail"), "after": after}).ok


def file_run(target, verdict="pass", name=""):
    """As `redkey check TARGET` saves it."""
    if verdict == "unloaded":
        return Report(unloaded={target: f"Can't load {target}: SyntaxError"})
    if verdict == "interrupted":
        return Report(unloaded={target: UNFINISHED}, complete=False)
    subject = name or f"{target.partition(':')[0]}:subject"
    return Report(results=(Result(subject, "t.a", Verdict(verdict), target=target),))


def changes(run):
    return [(change["subject"], change["change"]) for change in run.tables["changes"]]


@pytest.mark.parametrize(
    "earlier", ["model.py", "./model.py", "a/../model.py", "model.py:subject", "{}/model.py"]
)
@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        ("fail", "pass", "now held"),
        ("unloaded", "pass", "now loads"),
        ("unloaded", "fail", "now loads"),
        ("interrupted", "pass", "now finished"),
        ("pass", "unloaded", "stopped loading"),
        ("interrupted", "unloaded", "stopped loading"),
        ("fail", "interrupted", "interrupted"),
        ("unloaded", "unloaded", None),
    ],
)
def test_a_file_is_as_the_later_run_found_it_however_it_is_spelt(earlier, before, after, change):
    later = file_run("./model.py", after)
    merged = merge({"a": file_run(earlier.format(Path.cwd()), before), "b": later})
    assert [word for _, word in changes(merged)] == ([change] if change else [])
    assert vars(replace(merged, tables={})) == vars(later)


def test_a_subject_is_followed_when_its_namesake_stops_loading():
    a, b = (file_run(target, "fail", f"gpt ({target}:subject)") for target in ("a.py", "b.py"))
    before = Report(results=(*a.results, *b.results, *file_run("c.py").results))
    after = replace(file_run("./a.py", "pass", "gpt"), unloaded={"./b.py": "SyntaxError"})
    merged = merge({"before": before, "after": after})
    assert changes(merged) == [("./b.py", "stopped loading"), ("gpt", "now held")]
    rows = {target: run.ok for target, run in by_target(merged).items()}
    assert rows == {"./a.py": True, "./b.py": False, "c.py": True}


@pytest.mark.parametrize("lack", ["unloaded", "interrupted"])
@pytest.mark.parametrize("other", ["b.py:x", "a.py:y"])
def test_another_target_s_pass_mends_nothing(lack, other):
    assert not merge({"a": file_run("a.py:x", lack), "b": file_run(other)}).ok


def test_an_interrupted_run_that_names_no_target_is_made_up_for_only_by_its_subjects():
    for whole, other in (file_run("a.py"), file_run("b.py")), (run_of(s, a="pass") for s in "st"):
        cut_short = replace(whole, complete=False)
        assert merge({"a": cut_short, "b": whole}).ok
        assert not merge({"a": whole, "b": cut_short}).ok
        assert not merge({"a": cut_short, "b": other}).ok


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
    assert "run.json" in str(done.exception)
    assert not Report.load("run.json").ok
