"""`redkey explain`: the worked example's figures, and the same for any other sentence."""

import html
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from typer.testing import CliRunner

import redkey
from redkey.cli import build
from redkey_reports.explain import terminal
from redkey_spec import contracts

FIGURES = [
    *("[3,3], 9 pairs", "1 target"),
    *("[4,4], 10 of 16 pairs", "4 targets"),
    *("[2,2], 4 pairs", "[5,5], 15 of 25 pairs", "[5,2], 10 pairs", "5 targets"),
]


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")


def command(*arguments):
    done = CliRunner().invoke(build(), ["explain", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def evidence(explanation):
    """BERT's, GPT's and T5's, with a bar after the source."""
    parts = (each.evidence for each in explanation.objectives.values())
    return [" | ".join(" ".join(tokens) for tokens in pair if tokens) for pair in parts]


def elements(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(page)
    return found


def test_the_default_is_the_worked_example():
    explanation = redkey.explain()
    assert evidence(explanation) == ["[MASK] key .", "BOS", "<S0> . | BOS <S0>"]
    assert [each.contract for each in explanation.objectives.values()] == [
        contracts.MASKED,
        contracts.NEXT_TOKEN,
        contracts.SPAN_REMOVED,
    ]
    assert command() == command("red key .") == command("red", "key", ".") == f"{explanation}\n"


def test_the_terminal_the_page_and_the_notebook_have_the_figures(tmp_path):
    shown = command("blue door .", "--report", tmp_path / "out")
    page = (tmp_path / "out/index.html").read_text(encoding="utf-8")
    assert shown.endswith(f"\nReport: {tmp_path / 'out/index.html'}\n")
    for figure in FIGURES:
        assert figure in shown
        assert figure in page
    pairs = 9 + 10 + 4 + 15 + 10
    assert len(re.findall(r"(?<=  )#", shown)) == page.count('<td class="reads">') == pairs
    assert not any({"src", "href"} & attributes.keys() for _, attributes in elements(page))
    [(tag, frame)] = elements(redkey.explain("blue door .")._repr_html_())
    assert (tag, frame["srcdoc"]) == ("iframe", page.partition("<!-- seal")[0])


def test_the_page_marks_the_evidence_and_the_row_that_predicts(tmp_path):
    page = redkey.explain(hide="key", span="red key").write(tmp_path).read_text(encoding="utf-8")
    t5 = page.rpartition("<section")[2].partition("</section>")[0]

    def marked(pattern):
        return html.unescape(" ".join(re.findall(pattern + "([^<]+)", t5)))

    assert marked('"chip read">') == "<S0> . BOS <S0> red"
    assert marked('"chip predicted">') == "key"
    assert marked('"predicts"><th scope="row"><bdi>') == "red red"


def test_the_manual_shows_what_is_printed(pytestconfig):
    manual = (pytestconfig.rootpath / "docs/teaching.md").read_text()
    assert re.search(r"```text\n(GPT.*?)```", manual, re.S)[1] in command("blue door .")


@pytest.mark.parametrize(
    ("sentence", "hide", "span", "expected", "note"),
    [
        ("a", None, None, ["[MASK]", "BOS", "<S0> | BOS <S0>"], ""),
        ("a b c", "c", None, ["a b [MASK]", "BOS a b", "a b <S0> | BOS <S0>"], ""),
        ("a b c", None, "2-3", ["a [MASK] c", "BOS a", "a <S0> | BOS <S0>"], ""),
        ("a b c", 3, (2, 3), ["a b [MASK]", "BOS a b", "a <S0> | BOS <S0> b"], ""),
        ("a b a", "a", None, ["[MASK] b a", "BOS", "<S0> a | BOS <S0>"], "occurs 2 times"),
        ("a b a", "3", "1-3", ["a b [MASK]", "BOS a b", "<S0> | BOS <S0> a b"], ""),
        ("a b a", "a", "b a", ["a b [MASK]", "BOS a b", "a <S0> | BOS <S0> b"], "position 3"),
        ("a b c", "a", "c", ["[MASK] b c", "BOS", "a b <S0> | BOS <S0>"], "outside the span"),
        ("2 b c", "2", "b", ["2 [MASK] c", "BOS 2", "2 <S0> c | BOS <S0>"], "own position, 1"),
        ("in 1984", "1984", None, ["in [MASK]", "BOS in", "in <S0> | BOS <S0>"], ""),
        ("<S0> b", None, None, ["[MASK] b", "BOS", "<S0> | BOS <S0>"], "ordinary word"),
    ],
)
def test_choosing_the_word_and_the_span(sentence, hide, span, expected, note):
    explanation = redkey.explain(sentence, hide=hide, span=span)
    assert evidence(explanation) == expected
    assert bool(explanation.choice.notes) == bool(note)
    assert note in " ".join(repr(explanation).split())


def test_the_command_passes_its_choices_on():
    expected = redkey.explain("a b c d", hide=3, span=(2, 4))
    assert command("a b c d", "--hide", "c", "--span", "2-4") == f"{expected}\n"


def test_a_repeated_target_has_its_own_evidence_each_time():
    contract = contracts.next_token(("EOS", "a", "a"))
    assert [line.rpartition(" ")[2] for line in contract.figures()[1:]] == [
        f"({length})" for length in (1, 2, 3, 4)
    ]
    with pytest.raises(ValueError, match="2 slots"):
        contract.evidence("a")


@pytest.mark.parametrize(
    ("sentence", "options", "message"),
    [
        (" \t\n", {}, "is empty"),
        (["a"], {}, "must be a string"),
        pytest.param("a " * 4097, {}, "4,097 words", id="too long"),
        ("blue door.", {"hide": "door"}, "punctuation count"),
        ("a b", {"hide": ""}, "not in the sentence"),
        ("a b", {"hide": 0}, "count from 1"),
        ("a b", {"hide": "3"}, "it has 2 words"),
        ("a b", {"hide": "a b"}, "Only one word"),
        ("a b", {"hide": 1.5}, "Give words, a position"),
        ("a b", {"span": "2-1"}, "a first and a last"),
        ("a b c", {"span": "a c"}, "not in the sentence"),
    ],
)
def test_wrong_use_names_its_cause(sentence, options, message):
    with pytest.raises(redkey.UsageError, match=message):
        redkey.explain(sentence, **options)


def test_a_sentence_may_begin_with_a_dash_but_a_misspelt_option_is_refused():
    for sentence in ("-5 degrees", "- a list", "--so it=is", "-x marks it", " -x"):
        assert command(sentence, "--hide", 1) == f"{redkey.explain(sentence)}\n"
    with pytest.raises(redkey.UsageError, match="No such option: --hid"):
        command("a b", "--hid", "a")


def test_a_long_sentence_is_shown_in_part_and_counted_in_full(tmp_path):
    explanation = redkey.explain(" ".join(f"w{n}" for n in range(1, 1001)), hide=700)
    for shown in (repr(explanation), explanation.write(tmp_path).read_text(encoding="utf-8")):
        assert "[1001,1001], 501,501 of 1,002,001 pairs" in shown
        assert "Shown: rows 684-715 of 1,001 and columns 684-715 of 1,001." in shown
        assert "(968 more)" in shown
        assert "w700" in shown
        assert "w500" not in shown


def test_users_text_stays_text(tmp_path):
    words = [
        "<img/src=x>",
        "[red]a[/red]",
        ":smile:",
        "{{7*7}}",
        "&amp;",
        "\x1b[2J",
        "\u202e\ud800",
    ]
    spelt = [*words[:-2], r"\x1b[2J", r"\u202e\ud800"]
    sentence = " ".join(words * 2)
    shown = command(sentence, "--hide", words[0], "--report", tmp_path)
    page = (tmp_path / "index.html").read_text(encoding="utf-8")
    assert "img" not in dict(elements(page))
    for text in (shown, html.unescape(page)):
        assert all(word in text for word in spelt)
        assert text.replace("\n", "").isprintable()


def test_wide_characters_keep_the_columns_aligned():
    assert (
        "          BOS  赤い  鍵\n"
        "  > BOS   #    .     .\n"
        "    赤い  #    #     .\n"
        "    鍵    #    #     #\n"
    ) in repr(redkey.explain("赤い 鍵"))


@settings(max_examples=20)
@given(st.lists(st.text("a鍵\x07", min_size=1, max_size=30), min_size=1, max_size=40), st.data())
def test_every_line_fits_the_terminal(words, data):
    width = data.draw(st.integers(36, 100))
    explanation = redkey.explain(" ".join(words), hide=data.draw(st.integers(1, len(words))))
    lines = terminal.render(explanation.choice, explanation.objectives, width).plain.splitlines()
    assert max(map(cell_len, lines)) <= width
    assert sum(line.startswith("  > ") and "#" in line for line in lines) == 4


def test_only_an_earlier_explanation_is_replaced(tmp_path):
    page = redkey.explain().write(tmp_path)
    assert "blue" in redkey.explain("blue").write(tmp_path).read_text(encoding="utf-8")
    redkey.Report().write(tmp_path)
    for before, message in [(page.read_bytes(), "report of a run"), (b"mine", "did not write")]:
        page.write_bytes(before)
        with pytest.raises(redkey.UsageError, match=message):
            redkey.explain().write(tmp_path)
        assert page.read_bytes() == before
    with pytest.raises(redkey.UsageError, match="not a folder"):
        redkey.explain().write(page)
