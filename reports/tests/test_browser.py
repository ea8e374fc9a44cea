"""The page as a reader uses it in Chromium, from a file and from a server of the test's own."""

import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from redkey_reports.merging import merge
from redkey_reports.page import to_html, to_notebook
from redkey_reports.report import Report
from redkey_reports.wording import printable
from redkey_spec.evidence import Grid
from redkey_spec.results import Result, Verdict

pytestmark = pytest.mark.peer

UNLOADED = "submissions/s3/model.py"
WHY = f"ModuleNotFoundError: No module named '{'long_name_' * 20}'"
MOVED = "Changing token 1 moved output 0."


def submission(student, name, leaks=False):
    target = f"submissions/{student}/model.py"
    result = partial(Result, name, target=target, again=f"redkey check {target} --seed 0")
    grid = Grid(["#.", "##"], ["#.", "##"])
    blocked = Verdict.INCONCLUSIVE, "It rests on causal.no_future, which failed."
    return (
        result("causal.no_future", *((Verdict.FAIL, MOVED) if leaks else (Verdict.PASS,))),
        result("causal.reads_past", *(blocked if leaks else (Verdict.PASS, "", (), (grid,)))),
        *(result(f"own.c{index}", Verdict.PASS) for index in range(20)),
        result("numerics.original", Verdict.SKIPPED, "Name its original: `against=`."),
    )


CLASS = Report(
    results=(
        *submission("s1", "bert", leaks=True),
        *submission("s10", "roberta", leaks=True),
        *submission("s2", "bert in training"),
    ),
    unloaded={UNLOADED: f"Can't load {UNLOADED}: {WHY}"},
)
RECHECKED = merge({"before": CLASS, "after": Report(results=submission("s1", "bert")[:1])})


@pytest.fixture(scope="module")
def tab():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        yield browser.new_page()
        browser.close()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder, and the address at which it is served."""
    folder = tmp_path_factory.mktemp("site")
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(params=["file", "server"])
def browse(request, tab, site, tmp_path):
    """Opens a run's page. An error in its script fails the test."""
    folder, served = site
    errors = []

    def keep(error):
        errors.append(error)

    def browse(run, width=1200, render=to_html, place=""):
        name = f"{tmp_path.name}.html"
        (folder / name).write_text(render(run), encoding="utf-8")
        tab.set_viewport_size({"width": width, "height": 800})
        tab.goto(f"{folder.as_uri() if request.param == 'file' else served}/{name}{place}")
        return tab

    tab.on("pageerror", keep)
    yield browse
    tab.remove_listener("pageerror", keep)
    assert errors == []


def shown(page, selector, attribute=""):
    """The text, or an attribute, of each such element that the filter has left."""
    script = """(found, name) => found.filter((each) => !each.closest("[hidden]"))
        .map((each) => name ? each.getAttribute(name) : each.textContent.trim())"""
    return page.locator(selector).evaluate_all(script, attribute)


def focused_result(page):
    """The subject and claim of the open result that has the focus, if it is in sight."""
    return page.evaluate("""() => {
        const result = document.activeElement.closest(".result[open]");
        const { left, top } = document.activeElement.getBoundingClientRect();
        const inSight = result?.contains(document.elementFromPoint(left + 9, top + 9));
        return inSight ? [result.dataset.subject, result.dataset.claim] : null;
    }""")


def reopened(page):
    address = page.url
    page.goto("about:blank")
    page.goto(address)
    return page


def paste(page):
    page.locator("input").focus()
    page.keyboard.press("ControlOrMeta+V")
    return page.locator("input").input_value()


def test_a_cell_leads_to_an_address_and_back_returns(browse):
    page = browse(CLASS)
    page.select_option("select", "roberta")
    cell = page.locator(".matrix a[href='#roberta/own.c19']")
    cell.scroll_into_view_if_needed()
    before = page.url, page.evaluate("scrollY")
    cell.click()
    assert page.url.endswith("#roberta/own.c19?subject=roberta")
    assert focused_result(page) == ["roberta", "own.c19"]
    assert "roberta" in page.locator(":focus").inner_text()
    page.go_back()
    assert (page.url, page.evaluate("scrollY")) == before
    assert cell.evaluate("cell => cell === document.activeElement")
    page.go_forward()
    assert focused_result(reopened(page)) == ["roberta", "own.c19"]
    assert set(shown(page, ".result", "data-subject")) == {"roberta"}


def test_one_subject_is_chosen_exactly_in_every_section(browse):
    def seen():
        subjects = set(shown(page, "main [data-subject]", "data-subject"))
        return subjects, shown(page, ".matrix thead th"), shown(page, ".target")

    page = browse(RECHECKED)
    for typed in ("bert", "S1"):
        page.fill("input", typed)
        assert seen() == ({"bert"}, ["bert"], ["submissions/s1/model.py"])
    page.fill("input", "rober no_fut")
    assert shown(page, ".result", "id") == ["roberta/causal.no_future"]
    page.fill("input", "")
    page.select_option("select", other := "bert in training")
    assert seen() == ({other}, [other], ["submissions/s2/model.py"])
    assert shown(page, "h2")[:3] == ["Each target", "What each output reads", "Side by side"]
    assert shown(page, "search button b")[0] == "23"


def test_a_row_that_is_not_ok_is_marked_and_leads_to_its_cause(browse):
    page = browse(CLASS)
    rows = page.locator(".targets tr:has(.mark.fail)")
    assert rows.count() == 3
    for index, cause, result in (
        (1, MOVED, ["roberta", "causal.no_future"]),
        (2, WHY, [UNLOADED, ""]),
    ):
        assert cause in rows.nth(index).inner_text()
        rows.nth(index).locator(".badge").click()
        assert focused_result(page) == result


def test_the_filter_of_failures_keeps_the_targets_and_what_did_not_load(browse):
    page = browse(CLASS)
    page.click("button[value=fail]")
    assert shown(page, ".targets .badge") == ["✕NOT OK"] * 3
    assert shown(page, ".result", "data-subject") == [UNLOADED, "bert", "roberta"]
    page.click(".matrix .pass a >> visible=true")  # a link undoes the filter that hides its result
    assert focused_result(page) == ["bert in training", "causal.no_future"]
    page.go_back()
    assert len(shown(page, ".result")) == 3


def test_the_focus_follows_a_link_and_the_command_can_be_copied(browse):
    page = browse(CLASS)
    page.get_by_role("link", name="Claims").press("Enter")
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.closest('section').id") == "claims"
    page.get_by_role("button", name="Copy").first.press("Enter")
    page.get_by_text("Copied").wait_for()
    assert paste(page) == CLASS.results[0].again


@pytest.mark.parametrize("width", [390, 1200])
def test_the_columns_that_matter_are_in_sight(browse, width):
    page = browse(RECHECKED, width)
    assert page.locator("[data-label=after]").first.inner_text() == "pass"
    cut_off = """found => found.filter((each) => each.checkVisibility() && (
        each.getBoundingClientRect().right > innerWidth || each.scrollWidth > each.clientWidth
    )).map((each) => each.outerHTML)"""
    assert page.locator("html, .mend, [data-label=after], pre").evaluate_all(cut_off) == []


def test_results_kept_from_before_a_recheck_are_marked(browse):
    page = browse(RECHECKED, place="#?subject=bert")
    assert shown(page, ".result:not(:has(.tag))", "data-claim") == ["causal.no_future"]
    assert shown(page, ".matrix td[class]:not(.earlier) a", "href") == ["#bert/causal.no_future"]
    assert "which failed" not in page.inner_text("main")


def test_one_claim_broken_in_many_subjects_is_one_claim(browse):
    leaky = [result for n in range(12) for result in submission(f"s{n}", f"m{n}", leaks=True)]
    page = browse(Report(results=(*leaky, *submission("s12", "m12"))))
    assert page.title().startswith("1 claim is broken in 12 subjects")
    assert "`" not in page.inner_text("header")
    assert shown(page, "header code") == ["--against TARGET", "against="]
    page.fill("input", "m1")
    assert shown(page, ".matrix th[scope=row]") == ["m1"]


def test_users_text_stays_text_in_an_address(browse, markup):
    name = f"{markup}#?&%41/'\n"
    odd = [replace(result, subject=name, target=name) for result in CLASS.results[:23]]
    page = browse(Report(results=(*odd, *CLASS.results[23:])))
    page.select_option("select", printable(name))
    page.click(".not-ok >> visible=true")
    assert focused_result(reopened(page)) == [printable(name), "causal.no_future"]
    assert set(shown(page, ".result", "data-subject")) == {printable(name)}
    page.goto(page.url.partition("#")[0] + "#%<img>?find=<img src=x>([&subject=%")
    assert (page.locator("img").count(), page.is_visible("#nothing")) == (0, True)


@pytest.mark.parametrize("browse", ["file"], indirect=True)
def test_a_stored_run_fits_a_phone_and_follows_dark_mode(browse, kept):
    page = browse(kept, 360)
    page.locator("details").evaluate_all("found => found.forEach((each) => { each.open = true; })")
    assert len(shown(page, ".result")) == len(kept.results)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    red = "name => +getComputedStyle(document.body)[name].match(/\\d+/)[0]"
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        is_dark = page.evaluate(red, "color") > page.evaluate(red, "backgroundColor")
        assert is_dark == (scheme == "dark")


@pytest.mark.parametrize("browse", ["server"], indirect=True)
def test_links_and_copying_work_in_a_notebook(browse):
    frame = browse(CLASS, render=to_notebook).frames[1]
    frame.click(".not-ok")
    assert focused_result(frame) == ["bert", "causal.no_future"]
    frame.locator(".copy").first.click()
    frame.get_by_text("Copied").wait_for()


@pytest.mark.parametrize("browse", ["file"], indirect=True)
def test_in_a_large_run_a_cell_stands_for_its_pass(browse):
    results = [
        Result(f"model {s}", f"t.c{c}", Verdict.FAIL if (s, c) == (55, 7) else Verdict.PASS)
        for s in range(101)
        for c in range(30)
    ]
    page = browse(Report(results=tuple(results)), place="#model%2099/t.c3")
    assert page.evaluate("document.activeElement.title").startswith("t.c3: pass")
    rows = shown(page, ".matrix th[scope=row]")
    assert (len(rows), rows[0]) == (101, "model 55")
    page.click("button[value=fail]")
    assert (
        shown(page, ".matrix th[scope=row]") == shown(page, ".result", "data-subject") == rows[:1]
    )
    assert shown(page, "search button b") == ["3,030", "1", "3,029"]
