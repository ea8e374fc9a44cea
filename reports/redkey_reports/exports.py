"""CSV and JUnit XML, for spreadsheets and CI servers."""

import csv
import io
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from redkey_reports import wording
from redkey_reports.tables import Table, grouped
from redkey_reports.text import describe
from redkey_reports.wording import printable
from redkey_spec.results import Result, Run, Verdict


def to_csv(table: Table) -> str:
    buffer = io.StringIO()
    # Quoting all text keeps a cell whole in spreadsheets that also split at semicolons.
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_inert, row) for row in [table.columns, *table.rows])
    return buffer.getvalue()


def _inert(value: Any) -> Any:
    """A cell that no spreadsheet takes for a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value, keep="\n")
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def to_junit(run: Run) -> str:
    """A suite for each subject, and a case for each claim. It fails just when the run is not ok."""
    root = Element("testsuites", name="redkey")
    subjects = grouped(run.results, lambda result: result.subject)
    for subject, results in subjects.items():
        suite = _suite(root, run, printable(subject))
        suite.extend(map(_case, results))
    for subject in run.untried:
        if subject not in subjects:
            message = wording.nothing_to_try([subject])
            SubElement(_lone_case(root, run, subject, "claims"), "skipped", message=message)
    for target, why in run.unloaded.items():
        _add_error(_lone_case(root, run, target, "load"), why)
    if run.stopped:
        _add_error(_lone_case(root, run, "redkey", "finish"), run.stopped)
    elif run.objection and not run.unloaded and not any(r.alarming for r in run.results):
        case = _lone_case(root, run, "redkey", "ok")
        SubElement(case, "failure", message=wording.conclusion(run))
    tags = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for element in (root, *root):
        for total, tag in tags.items():
            element.set(total, str(len(element.findall(f".//{tag}"))))
    del root.attrib["skipped"]  # Jenkins' schema allows it only on a suite
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def _suite(root: Element, run: Run, name: str) -> Element:
    suite = SubElement(root, "testsuite", name=name)
    properties = SubElement(suite, "properties")
    for key, value in wording.circumstances(run).items():
        SubElement(properties, "property", name=key, value=value)
    return suite


def _lone_case(root: Element, run: Run, owner: str, name: str) -> Element:
    """A case that is no claim, in a suite of its own."""
    owner = printable(owner)
    return SubElement(_suite(root, run, owner), "testcase", classname=owner, name=name)


def _add_error(case: Element, why: str) -> None:
    message = printable(why.partition("\n")[0])
    SubElement(case, "error", message=message).text = printable(why, keep="\n")


def _case(result: Result) -> Element:
    case = Element("testcase", classname=printable(result.subject), name=printable(result.claim))
    message = printable(result.message)
    if result.alarming:
        tag = "failure" if result.verdict is Verdict.FAIL else "error"
        SubElement(case, tag, message=message).text = describe(result)
    elif not result.verdict.held:
        SubElement(case, "skipped", message=f"{wording.label(result)}: {message}")
    elif result.verdict is Verdict.VARIANT or result.unexpected_pass:
        SubElement(case, "system-out").text = describe(result)
    return case
