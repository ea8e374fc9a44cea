"""Saving a run replaces nothing that the user wrote or edited, and loses no result."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import redkey
from redkey import Report, Result, UsageError, Verdict
from redkey_reports import wording
from redkey_reports.destination import Destination
from redkey_reports.ownership import Edited
from redkey_spec.errors import Caution

pytestmark = pytest.mark.filterwarnings("error::redkey_spec.errors.Caution")

RUN = Report(results=(Result("s", "cache.steps", Verdict.PASS),), tables={"power": [{"a": 1}]})
LATER = Report(results=(Result("s", "cache.steps", Verdict.FAIL),), tables={"power": [{"a": 2}]})
TABLES = ("results", "statistics", "power")
FILES = ["run.json", "index.html", "summary.md", "junit.xml", "results.csv", "power.csv"]
MINE = '{"format": 1, "results": []}'
RELEASED = Path(__file__).parents[1] / "reports/tests/class-0.1.0"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", FILES)
def test_a_folder_with_somebody_else_s_file_is_refused(tmp_path, name):
    (tmp_path / name).write_text(MINE)
    for attempt in (lambda: Destination(None, tmp_path, TABLES), lambda: RUN.write(tmp_path)):
        with pytest.raises(UsageError, match=name):
            attempt()
    assert contents(tmp_path) == {name: MINE.encode()}


@pytest.mark.parametrize(
    "edit",
    [lambda old: old + b"MARK", lambda old: old.replace(b"a", b"\xe4", 1), lambda old: b"MARK"],
    ids=["added to", "changed", "rewritten"],
)
@pytest.mark.parametrize("name", FILES)
def test_an_edited_file_stays_and_the_new_one_goes_beside_it(tmp_path, name, edit):
    RUN.write(tmp_path)
    path = tmp_path / name
    path.write_bytes(edited := edit(path.read_bytes()))
    for run in (RUN, LATER):
        with pytest.warns(Edited, match=name):
            page = Destination(None, tmp_path, TABLES).save(run)
    beside = name.replace(".", ".new.")
    assert contents(tmp_path).keys() == {*FILES, beside}
    assert path.read_bytes() == edited
    assert wording.headline(LATER) in page.read_text()
    assert not Report.load(tmp_path / (beside if name == "run.json" else "run.json")).ok

    path.unlink()
    RUN.write(tmp_path)
    assert contents(tmp_path).keys() == {*FILES}


def test_the_file_beside_an_edited_one_may_be_edited_too(tmp_path):
    RUN.write(tmp_path)
    for name in ("power.csv", "power.new.csv"):
        (tmp_path / name).write_text(name)
        with pytest.warns(Caution):
            LATER.write(tmp_path)
    found = {path.name: path.read_text() for path in tmp_path.glob("power*")}
    assert found == {"power.new2.csv": '"a"\n2\n'} | {n: n for n in ("power.csv", "power.new.csv")}


def test_a_file_that_appears_during_the_run_costs_neither_itself_nor_the_run(tmp_path):
    destination = Destination(tmp_path / "saved.json", tmp_path, TABLES)
    for name in ("saved.json", "results.csv"):
        (tmp_path / name).write_text(MINE)
    with pytest.warns(Caution):
        destination.save(RUN)
    assert {(tmp_path / name).read_text() for name in ("saved.json", "results.csv")} == {MINE}
    assert Report.load(tmp_path / "saved.new.json") == RUN
    assert "cache.steps" in (tmp_path / "results.new.csv").read_text()


@pytest.mark.parametrize("moved", FILES)
def test_moving_a_file_away_or_changing_line_endings_is_no_edit(tmp_path, moved):
    Destination(tmp_path / "run.json", tmp_path, TABLES).save(RUN)
    (tmp_path / moved).unlink()
    for path in tmp_path.iterdir():
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8", newline="\r\n")
    LATER.write(tmp_path)
    assert contents(tmp_path).keys() == {*FILES}


def test_json_replaces_only_an_empty_file_or_an_unedited_run(tmp_path):
    path = tmp_path / "run.json"
    path.touch()
    RUN.save(path)
    RUN.save(path)
    path.write_text(edited := json.dumps(json.loads(path.read_text()) | {"a": 1}, sort_keys=True))
    with pytest.warns(Edited):
        LATER.save(path)
    assert (path.read_text(), Report.load(tmp_path / "run.new.json")) == (edited, LATER)
    path.write_text(MINE)
    for attempt in (lambda: Destination(path, None, TABLES), lambda: RUN.save(path)):
        with pytest.raises(UsageError, match="did not write"):
            attempt()
    assert path.read_text() == MINE


def test_an_edited_explanation_stays(tmp_path):
    redkey.explain("blue door .").write(tmp_path)
    page = redkey.explain().write(tmp_path)
    page.write_bytes(edited := page.read_bytes().replace(b"key", b"door"))
    with pytest.warns(Edited):
        assert redkey.explain().write(tmp_path).name == "index.new.html"
    assert page.read_bytes() == edited


@pytest.mark.parametrize("mark", [b"", b"MARK"])
def test_a_folder_of_the_first_release_loses_nothing(tmp_path, mark):
    folder = shutil.copytree(RELEASED, tmp_path / "out")
    with (folder / "verdicts.csv").open("ab") as file:
        file.write(mark)
    before = contents(folder)
    with pytest.warns(Caution):
        replace(Report.load(folder), unloaded={}).write(folder)
    after = contents(folder)
    for name in ("run.json", "summary.md"):
        assert after[f"{name}.bak"] == before[name] != after[name]
    assert (after["verdicts.csv"] == before["verdicts.csv"]) == bool(mark)
    assert ("verdicts.new.csv" in after) == bool(mark)


def test_an_input_or_another_output_is_never_the_place(tmp_path):
    (tmp_path / "known.txt").touch()
    (tmp_path / "link").symlink_to("known.txt")
    with pytest.raises(UsageError, match="is an input"):
        Destination(tmp_path / "link", None, TABLES, [tmp_path / "known.txt"])
    with pytest.raises(UsageError, match="would both write"):
        Destination(tmp_path / "index.html", tmp_path, TABLES)
