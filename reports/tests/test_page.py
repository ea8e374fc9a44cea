import html
import re
from dataclasses import replace
from html.parser import HTMLParser

from redkey_reports.page import to_html
from redkey_reports.report import Report
from redkey_reports.wording import printable
from redkey_spec.results import Result, Verdict


def elements(page):
    """Each element's tag and attributes."""
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(page)
    return found


def test_the_page_stands_alone_and_its_links_arrive(kept):
    attributes = [pair for _, each in elements(to_html(kept)) for pair in each.items()]
    targets = {f"#{value}" for name, value in attributes if name == "id"}
    links = {value for name, value in attributes if name.endswith(("href", "src"))}
    assert links
    assert links <= targets


def test_the_verdict_and_the_failures_come_first(kept):
    page = to_html(kept).partition("<h1>")[2]
    order = ["</h1>", "Changing token 2 moved", "40 inputs.", "<h2>Benchmarks"]
    assert sorted(order, key=page.index) == order
    assert page.count('class="wrong"') == 1


def test_measurements_alone_get_no_verdict():
    assert "<h1>Measurements</h1>" in to_html(Report(tables={"t": [{"a": 1}]}))


def test_users_text_stays_text_in_the_page(marked_up, markup, tmp_path):
    page = marked_up.write(tmp_path).read_text(encoding="utf-8")
    assert "img" not in dict(elements(page))
    assert html.unescape(page).count(printable(markup)) == page.count("=1+1") > 50


def test_names_in_a_sentence_are_set_as_code():
    report = Report(results=(Result("s", "a.b", Verdict.SKIPPED, "Give `step=` <b>."),))
    assert "Give <code>step=</code> &lt;b&gt;." in to_html(report)


def test_a_notebook_gets_the_page_in_a_frame():
    report = Report(results=(Result('"s"', "a.b", Verdict.PASS),))
    [(tag, attributes)] = elements(report._repr_html_())
    assert (tag, attributes["srcdoc"]) == ("iframe", to_html(report))


def test_a_page_says_when_its_run_was_made_or_else_when_it_was_written(kept):
    assert re.search(
        "2001-02-03.*04:05:06", to_html(replace(kept, made="2001-02-03T04:05:06+00:00"))
    )
    assert re.search(r"\d{4}-\d\d-\d\d", to_html(kept))
