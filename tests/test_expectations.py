import pytest
from hypothesis import given
from hypothesis import strategies as st

from redkey import UsageError, expectations
from redkey_spec.claims import all_claims

CLEAN = "# Known failures\npadding.alone: left padding\n[my model]\ncache.steps: being rewritten\n"
MEANING = {("", "padding.alone"): "left padding", ("my model", "cache.steps"): "being rewritten"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n\t"])
@pytest.mark.parametrize("separator", [": ", " ", "\t", " = ", ",", "  # ", " - "])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline, separator):
    path = tmp_path / "known.txt"
    path.write_bytes(CLEAN.replace(": ", separator).replace("\n", newline).encode(encoding))
    assert expectations.read(path) == MEANING


def test_a_misspelt_claim_is_named_with_its_line():
    with pytest.raises(UsageError, match=r"known, line 2: .* Did you mean cache\.steps\?"):
        expectations.parse("\ncache.step: oops", "known")


@given(st.dictionaries(st.sampled_from(list(all_claims())), st.from_regex(r"\A\w[ -~]*\w\Z")))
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
