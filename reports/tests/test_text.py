import io
import re
from dataclasses import replace

import pytest
from rich.cells import cell_len
from rich.console import Console

from redkey_reports import terminal, wording
from redkey_reports.markdown import to_markdown
from redkey_reports.report import Report
from redkey_reports.summary import summarise
from redkey_reports.text import describe
from redkey_reports.wording import printable
from redkey_spec.claims import CLAIMS
from redkey_spec.evidence import Gaps, Grid, Rate, Rows
from redkey_spec.results import Result, Verdict

SKIPS = (
    Result("s", "a.b", Verdict.SKIPPED, "Let `forward` take `prefix`."),
    *(Result("s", f"packed.c{i}", Verdict.SKIPPED, "The rows are not packed.") for i in range(3)),
    *(Result("s", f"cache.c{i}", Verdict.SKIPPED, "Give it `step=`.") for i in range(2)),
)


def drawn(*evidence):
    lines = describe(Result("s", "new.claim", Verdict.FAIL, evidence=evidence)).splitlines()
    return [line[7:] for line in lines[1:]]


def test_a_failure_in_full(kept):
    head, *rest = describe(kept.results[1], width=200).splitlines()
    claim = CLAIMS["causal.no_future"]
    assert re.split("   +", head) == ["FAIL causal.no_future", claim.statement, claim.source]
    assert rest == [
        "     Changing token 2 moved output 1.",
        "       ids      5  5   5",
        "       changed  5  5  60",
        "                       ^",
        "       expected # . .    measured # . .",
        "                # # .             # # X",
        "                # # #             # # #",
        "     Holds without padding.",
        "     Again: redkey check model.py:subject --claim causal.no_future --seed 7",
    ]


def test_parts_show_what_they_are_off_by(kept):
    assert drawn(*kept.results[4].evidence) == [
        "part  expected  measured  off by",
        "head         0     1,600  +1,600",
        "(2 other rows left out)",
    ]
    assert "embeddings" in summarise(kept, verbose=True)


def test_of_gaps_those_that_depart_are_shown():
    gaps = [0.0] * 100
    gaps[41], gaps[43] = 1.0, float("nan")
    _, *rows, _ = drawn(Gaps("position", list(map(str, range(100))), gaps, [0.1] * 100, 41))
    assert [row.split()[0] for row in rows] == ["41", "43"]


@pytest.mark.parametrize(
    ("verdict", "is_slip", "cited"),
    [("fail", False, True), ("fail", True, False), ("error", False, False)],
)
def test_only_a_broken_claim_cites_its_paper(verdict, is_slip, cited):
    result = Result("s", "output.shape", Verdict(verdict), is_slip=is_slip)
    assert ("BERT" in describe(result)) == cited


def test_a_missing_read_is_wrong_and_a_free_cell_is_not():
    assert drawn(Grid(["#?.#"], [".#?#"])) == ["expected # ? . #    measured X # ? #"]


def test_a_large_grid_is_cut_around_its_first_wrong_cell():
    expected = ["." * 200] * 200
    measured = [*expected[:127], "." * 128 + "#" + "." * 71, *expected[128:]]
    *rows, caption = drawn(Grid(expected, measured))
    assert "".join(rows).count("X") == 1
    assert re.findall(r"[\d-]+", caption) == ["119-134", "120-135", "200", "200", "1"]


def test_long_rows_are_cut_around_the_mark_and_folded():
    lines = drawn(Rows({"ids": list(range(1000, 1512))}, marked=(300,)))
    mark = next(index for index, line in enumerate(lines) if "^" in line)
    assert lines[mark - 1][: len(lines[mark])].endswith("1300")
    assert max(map(len, lines)) <= 93
    assert "512" in lines[-1]


def test_of_many_rates_the_one_that_misses_is_shown():
    rates = [Rate("r", 0.15, 0.15, 0.1, 0.2, 99, 1, 0.1, "position", str(i)) for i in range(30)]
    rates[20] = replace(rates[20], low=0.3, estimate=0.35, high=0.4)
    lines = drawn(*rates)
    assert [line.split("  ")[0] for line in lines[1:-1]] == ["r, position 20"]
    assert "29" in lines[-1]


def test_a_rate_shows_the_range_that_is_allowed():
    rate = Rate("r", 0.52, 0.52, 0.5, 0.54, 99, 1, 0.1, least=0.4, most=0.6)
    assert drawn(rate)[1].split()[:5] == ["r", "0.4", "to", "0.6", "0.52"]


def test_claims_that_rest_on_one_failure_take_one_line():
    results = [Result("s", f"t{i}.c", Verdict.INCONCLUSIVE, "It rests on a.b.") for i in range(20)]
    _, line, _, last = str(Report(results=tuple(results))).splitlines()
    assert re.search("inconclusive .*20.*It rests on a.b.", line)
    assert re.match("NOT OK.* 20 not checked", last)


def test_the_closing_line_always_says_what_was_not_checked():
    report = Report(results=(Result("s", "a.b", Verdict.PASS),))
    assert re.match("OK.* 0 not checked", str(report).splitlines()[-1])


def test_expectations_are_told_apart():
    known = Result("s", "a.b", Verdict.FAIL, expected="by design")
    stale = Result("s", "a.c", Verdict.PASS, expected="mended since")
    text = str(Report(results=(known, stale)))
    assert "known fail  a.b: by design" in text
    assert "UNEXPECTED PASS a.c" in text
    assert text.splitlines()[-1].startswith("OK")


def test_measurements_alone_get_no_verdict():
    text = str(Report(tables={"power": [{"a": 1}]}))
    assert ("power" in text, "OK" in text) == (True, False)


def test_verbose_says_how_hard_a_pass_was_tried(kept):
    for verbose in (False, True):
        console = Console(file=io.StringIO())
        terminal.Display(console, verbose).finish(kept)
        assert ("40 inputs." in console.file.getvalue()) == verbose


def test_users_text_stays_text_in_a_terminal(marked_up, markup):
    console = Console(file=io.StringIO(), width=400, force_terminal=False)
    terminal.Display(console).finish(marked_up)
    terminal.show_table([{markup: markup}], console, title=markup)
    shown = console.file.getvalue()
    assert shown.replace("\n", "").isprintable()
    assert shown.count("=1+1") == " ".join(shown.split()).count(printable(markup)) > 10


def test_skips_take_one_line_with_the_advice_that_adds_the_most():
    report = Report(results=SKIPS)
    _, line, _, last = str(report).splitlines()
    assert [skip.claim for skip in SKIPS if skip.message in line] == ["cache.c0", "cache.c1"]
    assert "6 skipped" in last
    for listing in (summarise(report, verbose=True), to_markdown(report)):
        assert all(skip.message in listing for skip in SKIPS)


def test_a_pass_says_what_held_and_how_far_it_reached():
    tried = {"output.shape": "9,000", "a.b": "30", "a.c": "1,200"}
    passes = [Result("s", c, Verdict.PASS, f"Held on {n} rows. More.") for c, n in tried.items()]
    other = Result("t", "a.b", Verdict.PASS, coverage="Its head was not tried.")
    lines = str(Report(results=(*passes, other))).splitlines()
    assert lines[1:3] == ["  pass   output: shape; a: b, c", "  reach  a.c: Held on 1,200 rows."]
    assert other.coverage in lines[-1]


def test_a_claim_that_cannot_apply_is_not_counted():
    alien = Result("s", "mlm.rate", Verdict.SKIPPED, "They are not masked.", applies=False)
    results = (Result("s", "clm.shift", Verdict.PASS), *SKIPS)
    report = Report(results=(*results, alien))
    assert str(report) == str(Report(results=results))
    assert "6 not checked" in str(report)
    assert alien.message in summarise(report, verbose=True)
    assert alien.message in str(Report(results=(alien,)))


@pytest.mark.parametrize(
    ("claim", "what"),
    [("numerics.original", "outputs"), ("tokenizer.ids", "ids"), ("server.numbers", "replies")],
)
def test_what_was_not_compared_is_named(claim, what):
    skip = Result("s", claim, Verdict.SKIPPED, "Name its original: `against=`.")
    assert re.match(f"The {what} of s were not compared.*--against", wording.uncompared([skip]))
    assert "--against" not in wording.uncompared([replace(skip, message="It gives none.")])


def test_the_headline_counts_claims_and_subjects_apart():
    results = tuple(Result(f"s{index}", "a.b", Verdict.FAIL) for index in range(12))
    assert wording.headline(Report(results=results)) == "1 claim is broken in 12 subjects"


def test_hints_give_way_to_a_failure():
    failing = Report(results=(*SKIPS, Result("s", "b.c", Verdict.FAIL)))
    assert not any(skip.message in str(failing) for skip in SKIPS)


def test_what_was_inferred_is_shown_once_on_a_pass():
    notes = ("Inferred vocab_size=9.", "Something else.")
    passes = [Result("s", claim, Verdict.PASS, notes=notes) for claim in ("a.b", "a.c")]
    others = [Result(f"s{i}", "a.b", Verdict.PASS) for i in range(9)]
    for results in (passes, passes + others):
        text = str(Report(results=tuple(results)))
        assert (text.count(notes[0]), text.count(notes[1])) == (1, 0)


def test_an_interrupted_run_says_so_beside_its_failure(kept):
    whole, cut = (str(replace(kept, complete=c)).splitlines()[-1] for c in (True, False))
    assert len(cut) > len(whole)


@pytest.mark.parametrize("kinds", [1, 12])
def test_the_last_line_names_every_variant_once(kinds):
    results = [
        Result(f"s{subject}", f"t.c{kind}", Verdict.VARIANT, variant=f"kind_{kind}_")
        for subject in range(50)
        for kind in range(kinds)
    ]
    line = str(Report(results=(*results, Result("s0", "t.x", Verdict.FAIL)))).splitlines()[-1]
    assert [line.count(f"kind_{kind}_") for kind in range(kinds)] == [1] * kinds
    assert len(line) < 200


def test_wide_characters_keep_their_columns():
    rows = Rows({"words": ["红钥匙", "a"], "ids": [1, 2]})
    lines = describe(Result("s", "a.b", Verdict.FAIL, evidence=(rows,))).splitlines()
    assert cell_len(lines[-1]) == cell_len(lines[-2])
