import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from redkey_reports import stored
from redkey_reports.exports import to_junit
from redkey_reports.markdown import to_markdown
from redkey_reports.page import to_html
from redkey_reports.report import Report
from redkey_reports.summary import summarise
from redkey_spec.errors import UsageError
from redkey_spec.evidence import Grid, Parts, Rate, Rows, Text
from redkey_spec.results import Result, Run, Verdict

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)
evidence = st.one_of([st.builds(kind) for kind in (Rows, Grid, Rate, Parts, Text)])
results = st.builds(Result, notes=..., evidence=st.lists(evidence, max_size=3).map(tuple))
runs = st.builds(
    Run,
    results=st.lists(results, max_size=3).map(tuple),
    seed=...,
    versions=...,
    tables=st.dictionaries(st.text(), st.lists(st.dictionaries(st.text(), values)), max_size=2),
)


def show_every_way(run):
    return summarise(run, verbose=True), to_markdown(run), to_junit(run), to_html(run)


def test_the_kept_file_opens(kept):
    failure = kept.results[1]
    assert (failure.subject, failure.claim, failure.verdict) == ("gpt", "causal.no_future", "fail")
    assert failure.evidence == (
        Rows({"ids": [5, 5, 5], "changed": [5, 5, 60]}, (2,)),
        Grid(["#..", "##.", "###"], ["#..", "###", "###"]),
    )
    assert math.isnan(kept.results[5].evidence[1].rows["output"][1])
    assert kept.results[7].evidence[1].detectable == math.inf
    assert (kept.seed, kept.hardware, len(kept.tables["power"])) == (7, {"cores": "2"}, 3)


@settings(max_examples=25)
@given(runs)
def test_any_run_comes_back_from_strict_json(run):
    text = stored.dumps(run)
    json.loads(text, parse_constant=pytest.fail)
    assert repr(stored.loads(text)) == repr(run)  # by repr, since NaN != NaN
    assert all(show_every_way(run))


def places(value):
    """Each container of a document, with each of its keys."""
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


@settings(max_examples=150)
@given(st.data())
def test_a_damaged_file_is_refused_or_can_be_shown(kept_file, data):
    document = json.loads(kept_file.read_text())
    del document["tables"]["benchmarks"], document["tables"]["curves"]  # charts are slow
    container, key = data.draw(st.sampled_from(list(places(document))))
    container[key] = data.draw(values | st.just(10**400))
    try:
        run = stored.loads(json.dumps(document))
    except UsageError:
        return
    assert all(show_every_way(run))


@given(st.binary() | values.map(json.dumps))
def test_anything_else_is_refused(content):
    with pytest.raises(UsageError):
        stored.loads(content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "line 1 column 1"),
        ("[]", "object"),
        ('{"results": []}', "format"),
        ('{"format": true, "results": []}', "format"),
        ('{"format": 0, "results": []}', "format 0"),
        ('{"format": 1}', "results"),
        ('{"format": 2}', "format 2"),
        ('{"format": 1, "results": [{"claim": "a.b"}]}', r"subject.*results\[0\]"),
        (
            '{"format": 1, "results": [{"subject": "", "claim": "", "verdict": "passed"}]}',
            r"passed.*results\[0\].verdict",
        ),
        (
            '{"format": 1, "results": [{"subject": "", "claim": "", "verdict": "pass", '
            '"evidence": [{"kind": "text", "text": 3}]}]}',
            r"results\[0\].evidence\[0\].text",
        ),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        (
            '{"format": 1, "results": [], "tables": {"t": [{"a": ' + "[" * 30 + "]" * 30 + "}]}}",
            "nested too deeply",
        ),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, content, cause):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(UsageError, match=rf"run\.json.*{cause}"):
        Report.load(tmp_path / "run.json")


def test_missing_and_oversized_files_are_refused(tmp_path):
    with pytest.raises(UsageError, match=r"run\.json"):
        Report.load(tmp_path / "run.json")
    with (tmp_path / "run.json").open("wb") as file:
        file.truncate(stored.MAX_BYTES + 1)
    with pytest.raises(UsageError, match="256 MB"):
        Report.load(tmp_path / "run.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_minimal_file_opens(encoding):
    text = '{"format": 1, "results": [{"subject": "é", "claim": "new.one", "verdict": "pass"}]}'
    assert stored.loads(text.encode(encoding)).results == (Result("é", "new.one", Verdict.PASS),)


def test_later_additions_to_the_format_do_no_harm():
    result = {"subject": "s", "claim": "a.b", "verdict": "fail", "evidence": [{"kind": "map"}]}
    run = stored.loads(json.dumps({"format": 1, "new": 1, "results": [result | {"new": 1}]}))
    assert run.results[0].evidence == (Text('{"kind": "map"}'),)


def test_rows_of_flags_come_back_and_a_null_is_a_key_left_out():
    result = Result("s", "a.b", Verdict.FAIL, evidence=(Rows({"keep": [True, False]}),))
    document = json.loads(stored.dumps(Run(results=(result,))))
    document["seed"] = document["results"][0]["message"] = None
    assert stored.loads(json.dumps(document)) == Run(results=(result,))


def test_numpy_values_are_stored_as_plain_ones():
    record = {"a": np.int64(3), "b": np.float32("inf"), "c": np.True_, "d": np.longdouble(0.5)}
    run = stored.loads(stored.dumps(Run(tables={"t": [record]})))
    assert repr(run.tables) == "{'t': [{'a': 3, 'b': inf, 'c': True, 'd': 0.5}]}"


def test_measurements_alone_are_stored_without_a_verdict():
    assert json.loads(stored.dumps(Run(tables={"t": [{"a": 1}]})))["ok"] is None
