import csv
import io
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from rich.console import Console

from redkey_reports import stored
from redkey_reports.exports import to_csv
from redkey_reports.markdown import to_markdown
from redkey_reports.page import to_html
from redkey_reports.report import Report
from redkey_reports.summary import summarise
from redkey_reports.tables import verdicts
from redkey_reports.terminal import Display
from redkey_reports.wording import printable
from redkey_spec.results import Result, Verdict


def result(target, verdict=Verdict.PASS, claim="a.b", subject="", message="Moved."):
    again = f"redkey check {shlex.quote(target)} --claim {claim} --seed 0"
    return Result(
        subject or f"{target}:subject", claim, verdict, message, again=again, target=target
    )


CLASS = Report(
    results=(
        result("01.py", subject="gpt"),
        result("03.py"),
        result("03.py", Verdict.FAIL, "c.d", subject="03.py:masker"),
        result("04.py", claim="output.shape"),
        *(result(f"{number} b.py") for number in range(10, 16)),
    ),
    unloaded={"02.py": "Can't load 02.py: SyntaxError: invalid syntax\n  def f(:"},
)


def records(run):
    table = verdicts(run)
    return {row[0]: dict(zip(table.columns, row, strict=True)) for row in table.rows}


def test_each_target_has_the_verdict_that_it_would_get_alone():
    found = records(CLASS)
    assert len(found) == 10
    assert [(name, r["verdict"], r["broken"], r["cause"]) for name, r in found.items()][:5] == [
        ("01.py", "OK", "", ""),
        ("02.py", "NOT OK", "", "SyntaxError: invalid syntax"),
        ("03.py", "NOT OK", "c.d", "Moved."),
        ("04.py", "NOT OK", "", Report(results=CLASS.results[3:4]).objection),
        ("10 b.py", "OK", "", ""),
    ]
    assert found["03.py"]["subjects"] == "03.py:subject, 03.py:masker"


def test_nothing_is_ok_that_was_not_tried():
    assert {r["verdict"] for r in records(replace(CLASS, complete=False)).values()} == {"NOT OK"}
    found = records(replace(CLASS, untried=("01.py:masker", "05.py:masker")))
    assert "01.py:masker" not in found
    assert found["05.py:masker"]["verdict"] == "NOT OK"


def test_many_targets_get_a_table_that_still_tells_what_failed():
    text = str(CLASS)
    assert text.startswith("03.py\n  fail  c.d: Moved.\n  Again: redkey check 03.py --claim c.d")
    assert "03.py NOT OK 1 1 0 c.d" in [" ".join(line.split()) for line in text.splitlines()]
    assert "7 of 10" in text
    for in_full in (summarise(CLASS, verbose=True), str(replace(CLASS, results=CLASS.results[:4]))):
        assert "FAIL c.d" in in_full


@pytest.mark.parametrize(("targets", "verbose"), [(3, False), (10, False), (10, True)])
def test_a_failure_is_shown_at_once_and_only_once(targets, verbose):
    run = CLASS if targets == 10 else replace(CLASS, results=CLASS.results[:3])
    failure, output = CLASS.results[2], io.StringIO()
    display = Display(Console(file=output), verbose, targets)
    display.add(replace(failure, subject="its name before the others had loaded"))
    assert output.getvalue().count(failure.again) == 1
    display.finish(run)
    assert output.getvalue().count(failure.again) == 1
    assert output.getvalue().splitlines()[-1] == str(run).splitlines()[-1]


def test_a_submission_s_text_stays_text(markup, tmp_path):
    hostile = result(markup, Verdict.FAIL, subject=markup, message=markup)
    run = replace(CLASS, results=(*CLASS.results, hostile), unloaded={"00.py": markup})
    assert str(run).replace("\n", "").isprintable()
    assert "<img" not in to_html(run)
    assert "| target | verdict |" in to_markdown(run)
    run.write(tmp_path)
    with (tmp_path / "verdicts.csv").open(encoding="utf-8") as file:
        *_, row = csv.DictReader(file)
    assert row["target"] == row["cause"] == row["subjects"] == f"'{printable(markup)}"


def test_a_table_that_only_an_earlier_run_had_is_removed_unless_it_was_edited(tmp_path):
    single, table = Report(results=CLASS.results[:1]), tmp_path / "verdicts.csv"
    for run in (CLASS, CLASS, single):
        run.write(tmp_path)
    assert not table.exists()
    CLASS.write(tmp_path)
    table.write_text("target,mark\n")
    single.write(tmp_path)
    assert table.read_text() == "target,mark\n"


def test_a_run_of_the_first_release_splits_as_that_release_split_it():
    folder = Path(__file__).with_name("class-0.1.0")
    run = Report.load(folder)
    assert to_csv(verdicts(run)).splitlines() == (folder / "verdicts.csv").read_text().splitlines()
    assert [result.target for result in run.results if result.is_slip] == ["my slip.py:slip"]
    assert stored.loads(stored.dumps(run)).results == run.results


def test_stored_fields_are_not_guessed_from_words():
    lookalike = replace(result("a.py", Verdict.FAIL, message="A slip in the adapter"), target="")
    assert stored.loads(stored.dumps(Report(results=(lookalike,)))).results == (lookalike,)
