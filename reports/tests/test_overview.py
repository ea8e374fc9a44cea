"""What is shown on a pass: the documents' figures, and a model's own grids."""

import html

from redkey_reports.page import to_html
from redkey_reports.report import Report
from redkey_reports.summary import summarise
from redkey_reports.wording import printable
from redkey_spec.evidence import Grid, Parts, Rows
from redkey_spec.results import Result, Verdict

TRIANGLE, WHOLE = Grid(["#.", "##"], ["#.", "##"]), Grid(["###"], ["#?#"])
PASSES = (
    Result("s", "causal.no_future", Verdict.PASS, evidence=(TRIANGLE,)),
    Result("s", "causal.reads_past", Verdict.PASS, evidence=(TRIANGLE,)),
    Result("s", "cross.whole_source", Verdict.PASS, evidence=(WHOLE,)),
)
FAILURE = Result("other", "a.b", Verdict.FAIL)


def figure(verdict, *evidence, message=""):
    report = Report(results=(Result("s", "figures.a", verdict, message, evidence=evidence),))
    return [" ".join(line.split()) for line in str(report).partition("\n\n")[0].splitlines()[1:]]


def test_a_wrong_figure_is_marked():
    rows = Rows({"input": ["a", "b"]}, expected={"input": ["a", "c"]})
    grid = Grid(["#.", "##"], ["##", "##"], "decoder", ("a", "b"), ("a", "b"))
    assert figure(Verdict.FAIL, Parts({"total": 1000}, {"total": 999}), rows, grid) == [
        "fail a total 1,000 999 X",
        "input a c a b X",
        "decoder [2,2], 3 pairs [2,2], 4 pairs",
        "a b a b",
        "a # . # X",
        "b # # # #",
    ]


def test_of_many_counts_those_that_differ_are_named():
    expected = {f"model{size}": size for size in range(1, 10)}
    assert figure(Verdict.FAIL, Parts(expected, expected | {"model5": 0})) == [
        "fail a 8 counts 1 to 9 each as expected",
        "model5 5 0 X",
    ]


def test_a_figure_that_was_not_measured_says_why():
    assert figure(Verdict.ERROR, message="It raised.") == ["error a It raised."]


def test_users_text_stays_text_in_a_figure(markup):
    m = markup
    evidence = Rows({m: [m]}, expected={m: [m]}), Grid(["#"], ["#"], m, (m,), (m,))
    results = (Result(m, "figures.a", Verdict.FAIL, evidence=(item,)) for item in evidence)
    report = Report(results=tuple(results))
    assert str(report).replace("\n", "").isprintable()
    page = to_html(report)
    assert "<img" not in page
    assert html.unescape(page).count(printable(m)) == page.count("=1+1") > 10


def test_own_grids_are_printed_only_on_request():
    assert "#" not in str(Report(results=PASSES))
    assert "measured # ? #" in summarise(Report(results=PASSES), verbose=True)


def test_own_grids_give_way_to_a_failure():
    report = Report(results=(FAILURE, *PASSES))
    page = to_html(report)
    assert page.index('id="fix"') < page.index('id="grids"') < page.index("[2,2], 3 pairs")
    assert page.index("[2,2], 3 pairs") < page.index('id="claims"')


def test_of_many_subjects_only_those_that_need_attention_get_a_block():
    settled = [
        Result(f"model {index}", claim, verdict, "Give it `step=`.")
        for index in range(9)
        for claim, verdict in [("a.b", Verdict.PASS), ("a.c", Verdict.SKIPPED)]
    ]
    doubt = Result("noisy", "a.b", Verdict.INCONCLUSIVE, "Too noisy.")
    report = Report(results=(*settled, doubt, FAILURE))
    lines = str(report).splitlines()
    assert lines[:9] == [f"model {index}  1 passed, 1 skipped" for index in range(9)]
    assert {"  inconclusive  a.b: Too noisy.", "FAIL a.b"} <= set(lines)
    assert "step=" not in str(report)
    assert "step=" in summarise(report, verbose=True)
