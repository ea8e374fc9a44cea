import csv
import os
import re
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from redkey_reports.exports import to_csv, to_junit
from redkey_reports.files import require_writable, write_whole
from redkey_reports.markdown import to_markdown
from redkey_reports.report import Report
from redkey_reports.tables import Table
from redkey_reports.wording import printable
from redkey_spec.errors import UsageError
from redkey_spec.results import Result, Verdict


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_the_public_tables(kept):
    assert kept.to_frame().query("verdict == 'error'").subject.tolist() == ["bert"]
    assert kept.statistics()[["estimate", "by"]].values.tolist() == [[0.151, ""], [0.16, "length"]]
    assert kept.table("benchmarks").seconds.sum() == 60
    assert "estimate" in Report().statistics()
    with pytest.raises(UsageError, match="power"):
        kept.table("powr")


def test_a_folder_has_every_output_and_opens_again(kept, kept_file, tmp_path):
    assert kept.write(tmp_path / "a" / "b") == tmp_path / "a" / "b" / "index.html"
    tables = {f"{name}.csv" for name in ("results", "statistics", *kept.tables)}
    assert names(tmp_path / "a" / "b") == {
        "index.html",
        "summary.md",
        "junit.xml",
        "run.json",
        *tables,
    }
    assert str(Report.load(tmp_path / "a" / "b")) == str(kept)


def test_an_ordinary_report_needs_no_heavy_import(kept, tmp_path):
    replace(kept, tables={}).save(tmp_path / "run.json")
    script = """if True:
        import sys
        from redkey_reports.report import Report
        heavy = {"pandas", "matplotlib", "rich.console", "jinja2"}
        assert not heavy & set(sys.modules)
        Report.load("run.json").write("out")
        assert heavy & set(sys.modules) == {"jinja2"}
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_tables_name_cannot_leave_the_folder_or_replace_another(tmp_path):
    Report(tables={name: [{"a": 1}] for name in ("../up", "Speed", "speed")}).write(
        tmp_path / "out"
    )
    assert names(tmp_path) == {"out"}
    assert {path.stem for path in tmp_path.glob("out/*.csv")} == {"_up", "speed", "speed_"}


def test_a_folder_keeps_no_output_of_an_earlier_run(kept, tmp_path):
    kept.write(tmp_path)
    (tmp_path / "mine.csv").touch()
    Report(tables={"t": [{"a": 1}]}).write(tmp_path)
    assert names(tmp_path) == {"index.html", "summary.md", "run.json", "t.csv", "mine.csv"}


def test_files_are_written_all_or_none(tmp_path):
    (tmp_path / "first").write_text("old")
    (tmp_path / "second").mkdir()
    with pytest.raises(UsageError, match="second"):
        write_whole({tmp_path / "first": "new", tmp_path / "second": "new"})
    assert (tmp_path / "first").read_text() == "old"
    assert names(tmp_path) == {"first", "second"}


def test_an_output_is_checked_without_a_trace(tmp_path):
    (tmp_path / "file").touch()
    require_writable(tmp_path / "new" / "run.json")
    require_writable(tmp_path / "new", folder=True)
    for path, folder in [
        ("file", True),
        ("file/run.json", False),
        (".", False),
        ("x" * 300, False),
    ]:
        with pytest.raises(UsageError, match=re.escape(str(tmp_path))):
            require_writable(tmp_path / path, folder=folder)
    assert names(tmp_path) == {"file"}


@pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")
def test_links_and_pipes_are_written_through(tmp_path):
    (tmp_path / "link").symlink_to("file")
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        write_whole({tmp_path / "link": "linked", tmp_path / "pipe": "piped"})
        assert (pipe.read(), (tmp_path / "file").read_text()) == ("piped", "linked")


def test_csv_has_no_formulas_and_keeps_numbers():
    row = ("=1", " +1", "-x", "@a", "\t=1", 'a,"b"\nc', -0.123456789012, None)
    _, read = csv.reader(to_csv(Table(tuple("abcdefgh"), [row])).splitlines(keepends=True))
    assert read == ["'=1", "' +1", "'-x", "'@a", r"\t=1", 'a,"b"\nc', "-0.123456789012", ""]


def test_junit_has_a_case_for_each_result(kept):
    root = ElementTree.fromstring(to_junit(kept))
    assert [root.get(name) for name in ("tests", "failures", "errors")] == ["8", "1", "1"]
    assert sum(int(suite.get("skipped")) for suite in root) == 3  # a known failure is one of them
    assert "# # X" in root.find("*/testcase[@name='causal.no_future']/failure").text
    assert root.find(".//property[@name='seed']").get("value") == "7"


def test_junit_has_only_what_jenkins_allows(kept):
    totals = {"name", "tests", "failures", "errors"}
    allowed = {  # for each element, its attributes and its children
        "testsuites": (totals, {"testsuite"}),
        "testsuite": (totals | {"skipped"}, {"properties", "testcase"}),
        "properties": (set(), {"property"}),
        "property": ({"name", "value"}, set()),
        "testcase": ({"name", "classname"}, {"failure", "error", "skipped", "system-out"}),
        "system-out": (set(), set()),
    } | dict.fromkeys(["failure", "error", "skipped"], ({"message"}, set()))
    root = ElementTree.fromstring(to_junit(replace(kept, unloaded={"m.py:x": "No such file."})))
    for element in root.iter():
        attributes, children = allowed[element.tag]
        assert set(element.attrib) == attributes
        assert {child.tag for child in element} <= children


def test_junit_fails_when_the_run_is_not_ok_for_any_reason():
    report = Report(results=(Result("s", "a.b", Verdict.PASS),))
    assert ElementTree.fromstring(to_junit(report)).get("failures") == "0"
    root = ElementTree.fromstring(to_junit(replace(report, complete=False)))
    assert root.get("failures") == "1"


def test_users_text_stays_text_in_xml(marked_up, markup):
    root = ElementTree.fromstring(to_junit(marked_up).encode())
    assert root.find("testsuite").get("name") == printable(markup)


def test_users_text_stays_text_in_markdown(marked_up, markup):
    blocks = MarkdownIt().enable("table").parse(to_markdown(marked_up))
    tokens = [token for block in blocks for token in block.children or [block]]
    holders = [token for token in tokens if "=1+1" in token.content or "<img" in token.content]
    assert {token.type for token in holders} == {"code_inline", "fence"}
    assert all(printable(markup) in token.content for token in holders)


def test_markdown_names_an_unexpected_pass():
    result = Result("model", "cache.steps", Verdict.PASS, expected="being rewritten")
    assert "cache.steps" in to_markdown(Report(results=(result,))).partition("<details>")[0]


def test_markdown_shows_failures_and_fits_a_comment(kept):
    assert "# # X" in to_markdown(kept)
    results = [Result(f"s{i}", "a.b", Verdict.FAIL, "word " * 2000) for i in range(600)]
    text = to_markdown(Report(results=tuple(results)))
    assert text.startswith("## redkey: 1 claim is broken in 600 ")
    assert len(text) < 65_536
