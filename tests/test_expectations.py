import pytest
from hypothesis import given
from hypothesis import strategies as st

from redkey import UsageError
from redkey.api import expectations
from redkey_spec.claims import CLAIMS
from redkey_spec.errors import Caution

PRINTABLE = "".join(map(chr, range(32, 127)))
CLEAN = "# Known failures\npadding.alone: left padding\n[my model]\ncache.steps: being rewritten\n"
MEANING = {("", "padding.alone"): "left padding", ("my model", "cache.steps"): "being rewritten"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n\t"])
@pytest.mark.parametrize("separator", [": ", " ", "\t", " = ", ",", "  # ", " - "])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline, separator):
    path = tmp_path / "known.txt"
    path.write_bytes(CLEAN.replace(": ", separator).replace("\n", newline).encode(encoding))
    assert expectations.parse(expectations.text_of(path), "known") == MEANING


def test_a_misspelt_claim_is_named_with_its_line():
    with pytest.raises(UsageError, match=r"known, line 2: .*cache\.steps"):
        expectations.parse("\ncache.step: oops", "known")


@given(st.dictionaries(st.sampled_from(list(CLAIMS)), st.text(PRINTABLE).map("a{}z".format)))
def test_what_was_written_is_read(reasons):
    text = "\n".join(f"{claim}: {reason}" for claim, reason in reasons.items())
    assert expectations.parse(text, "known") == expectations.read(reasons)


@given(st.text())
def test_any_text_is_read_or_refused(text):
    try:
        expected = expectations.parse(text, "known")
    except UsageError as error:
        expected = str(error)
    assert "line" in expected if isinstance(expected, str) else all(expected.values())


@pytest.mark.parametrize(
    "line",
    [
        *("causal reads_past: why", "causal reads_pst why", "cache steps", "cache steps: why"),
        *("cache-steps why", "cache/steps why", "cache:steps why", "cache: steps: why"),
        *("***", "*", "* * *", "*** Title ***", "* * Title * *", "-----", "=====", "?????????"),
    ],
)
def test_a_mistyped_id_or_a_ruler_is_refused_with_its_line(line):
    with pytest.raises(UsageError, match="known, line 2"):
        expectations.parse(f"# Known\n{line}", "known")


@pytest.mark.parametrize(
    "line", ["Cache known failures", "Cache", "Cache:", "**Cache**", "cache steps are wrong"]
)
def test_a_bare_topic_opens_with_a_warning(line):
    claims = [claim for claim in CLAIMS if claim.startswith("cache.")]
    with pytest.warns(Caution, match=f"known, line 1: .* {len(claims)} "):
        assert [claim for _, claim in expectations.parse(line, "known")] == claims


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("line", ["cache: why", "cache.* why", "* cache.steps why", "*: why"])
def test_a_deliberate_line_gets_no_warning(line):
    assert expectations.parse(line, "known")["", "cache.steps"] == "why"
