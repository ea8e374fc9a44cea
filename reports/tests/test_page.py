import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import pytest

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


@pytest.fixture
def survey():
    return Report(
        results=tuple(
            Result(f"model {s}", f"t.c{c}", Verdict.FAIL if (s, c) == (555, 7) else Verdict.PASS)
            for s in range(600)
            for c in range(30)
        )
    )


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


@pytest.fixture
def browse(tmp_path):
    """Open a report in Chromium, and return what a script makes of its `page`."""
    chromium = shutil.which("chromium") or pytest.skip("Chromium is not on PATH")

    def browse(report, script, *flags, width=1200):
        report.write(tmp_path)
        (tmp_path / "probe.html").write_text(
            f"""<iframe src="index.html" width="{width}" height="800"></iframe><script>
            onload = () => {{
              const page = frames[0].document;
              const one = (selector) => page.querySelector(selector);
              const shown = (selector) =>
                [...page.querySelectorAll(selector)].filter((each) => each.checkVisibility());
              document.title = JSON.stringify((() => {{ {script} }})());
            }}</script>"""
        )
        command = [
            *(chromium, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
            *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
            *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
            *(f"--user-data-dir={tmp_path / 'profile'}", "--allow-file-access-from-files", *flags),
            *("--dump-dom", (tmp_path / "probe.html").as_uri()),
        ]
        dom = subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=120
        ).stdout
        return json.loads(html.unescape(re.search("<title>(.*)</title>", dom)[1]))

    return browse


@pytest.mark.slow
@pytest.mark.peer
def test_filters_narrow_the_results_and_a_link_undoes_them(kept, browse):
    script = """
        const names = () => shown(".result").map((each) => each.dataset.name);
        one("button[data-verdict=fail]").click();
        const failed = names();
        one("input").value = "CAUSAL gpt";
        one("input").dispatchEvent(new Event("input"));
        const typed = names();
        one(".matrix .variant a").click();
        return [failed, typed, names().length, one(".result[data-verdict=variant]").open];
    """
    failed = ["gpt causal.no_future", "gpt parameters.count"]
    assert browse(kept, script) == [failed, failed[:1], 8, True]


@pytest.mark.slow
@pytest.mark.peer
def test_the_page_fits_a_phone_and_follows_dark_mode(kept, browse):
    script = """
        page.querySelectorAll("details").forEach((each) => { each.open = true; });
        const { scrollWidth, clientWidth } = page.documentElement;
        const red = (name) => +getComputedStyle(page.body)[name].match(/\\d+/)[0];
        return [scrollWidth - clientWidth, red("color") > red("backgroundColor")];
    """
    assert browse(kept, script, width=360) == [0, False]
    assert browse(kept, script, "--force-dark-mode", width=360) == [0, True]


@pytest.mark.slow
@pytest.mark.peer
def test_a_survey_of_600_subjects_can_be_narrowed_to_its_failure(survey, browse):
    script = """
        const rows = () => shown(".matrix th[scope=row]").map((each) => each.textContent);
        const before = rows();
        one("button[data-verdict=fail]").click();
        return [before.length, before[0], rows(), shown(".result").length];
    """
    assert browse(survey, script) == [600, "model 555", ["model 555"], 1]


def test_a_page_says_when_its_run_was_made_or_else_when_it_was_written(kept):
    assert re.search(
        "2001-02-03.*04:05:06", to_html(replace(kept, made="2001-02-03T04:05:06+00:00"))
    )
    assert re.search(r"\d{4}-\d\d-\d\d", to_html(kept))
