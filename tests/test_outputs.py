"""Saving a run replaces nothing but redkey's own files."""

import pytest

from redkey import Report, Result, UsageError, Verdict
from redkey.cli._shared import Destination

RUN = Report(results=(Result("s", "cache.steps", Verdict.PASS),), tables={"power": [{"a": 1}]})
TABLES = ("results", "statistics", "power")
MINE = '{"format": 1, "results": []}'


@pytest.mark.parametrize(
    "name", ["run.json", "index.html", "summary.md", "junit.xml", "results.csv", "power.csv"]
)
def test_a_folder_s_file_is_replaced_only_if_it_is_ours(tmp_path, name):
    for _ in range(2):
        Destination(tmp_path / "run.json", tmp_path, TABLES).save(RUN)
    (tmp_path / name).write_text(MINE)
    for attempt in (lambda: Destination(None, tmp_path, TABLES), lambda: RUN.write(tmp_path)):
        with pytest.raises(UsageError, match=f"{name} has contents that redkey did not write"):
            attempt()
    assert (tmp_path / name).read_text() == MINE


def test_a_file_in_place_of_an_earlier_table_is_not_removed(tmp_path):
    RUN.write(tmp_path)
    (tmp_path / "power.csv").write_text(MINE)
    Report(results=RUN.results).write(tmp_path)
    assert (tmp_path / "power.csv").read_text() == MINE


def test_json_replaces_only_an_empty_file_or_a_run(tmp_path):
    path = tmp_path / "run.json"
    path.touch()
    RUN.save(path)
    RUN.save(path)
    path.write_text(MINE)
    for attempt in (lambda: Destination(path, None, TABLES), lambda: RUN.save(path)):
        with pytest.raises(UsageError, match="did not write"):
            attempt()
    assert path.read_text() == MINE


def test_an_input_or_another_output_is_never_the_place(tmp_path):
    (tmp_path / "known.txt").touch()
    (tmp_path / "link").symlink_to("known.txt")
    with pytest.raises(UsageError, match="is an input"):
        Destination(tmp_path / "link", None, TABLES, [tmp_path / "known.txt"])
    with pytest.raises(UsageError, match="would both write"):
        Destination(tmp_path / "index.html", tmp_path, TABLES)
