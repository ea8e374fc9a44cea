"""Batches from a pipeline, and from files as people save them."""

import gzip
import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import redkey
from redkey_properties import frameworks
from redkey_properties.reference.batches import masked_batches
from redkey_properties.reference.objectives import CLS, EOS, MASK, PAD
from redkey_properties.selftest.catalogue.data.pipelines import next_token_batches

with frameworks.seeded(0):
    BATCHES = list(masked_batches(12))
    UNSHIFTED = list(next_token_batches(4, shift=False))
INPUTS, LABELS = (np.concatenate([batch[key] for batch in BATCHES]) for key in BATCHES[0])
ROWS = [
    {"input_ids": a, "labels": b} for a, b in zip(INPUTS.tolist(), LABELS.tolist(), strict=True)
]


def results(subject):
    found = redkey.check(subject).results
    return {each.claim: each for each in found if each.verdict != "skipped"}


def essence(subject):
    found = results(subject)
    return {claim: each.verdict for claim, each in found.items()}, found["mlm.split"].message


def failures(batches, **facts):
    found = results(redkey.Batches(batches, **facts))
    return [claim for claim, each in found.items() if each.verdict in ("fail", "error")]


def lines(rows, end="\n"):
    return "".join(json.dumps(row) + end for row in rows).encode()


def unpadded(row):
    length = np.flatnonzero(row["input_ids"])[-1] + 1
    return {key: values[:length] for key, values in row.items()}


def as_positions(row):
    places = np.flatnonzero(np.array(row["labels"]) >= 0).tolist()
    listed = {"positions": places, "ids": [row["labels"][at] for at in places]}
    listed["weights"] = [1.0] * len(places)
    padded = {f"masked_lm_{key}": (values + [0] * 40)[:40] for key, values in listed.items()}
    return {"input_ids": row["input_ids"]} | padded


@pytest.fixture(scope="module")
def clean():
    verdicts, _ = found = essence(redkey.Batches(BATCHES))
    assert list(verdicts.values()) == ["pass"] * 10
    return found


def test_the_facts_are_inferred():
    said = results(redkey.Batches(BATCHES))["mlm.output"].message
    assert "objective=mlm, mask_id=3, cls_id=1, sep_id=2, pad_id=0" in said


FILES = {
    "plain.jsonl": lambda: lines(ROWS),
    "windows.JSONL": lambda: b"\xef\xbb\xbf" + lines(ROWS, "\r\n \r\n").rstrip(),
    "packed.jsonl.gz": lambda: gzip.compress(lines(ROWS)),
    "ragged.jsonl": lambda: lines(map(unpadded, ROWS)),
    "named.json": lambda: lines({"X": r["input_ids"], "y": r["labels"], "id": "a"} for r in ROWS),
    "floats.jsonl": lambda: lines({k: [*map(float, v)] for k, v in r.items()} for r in ROWS),
    "batches.jsonl": lambda: lines({k: v.tolist() for k, v in b.items()} for b in BATCHES),
    "positions.jsonl": lambda: lines(map(as_positions, ROWS)),
}


@pytest.mark.parametrize("name", FILES)
def test_lines_read_the_same_however_they_were_saved(tmp_path, clean, name):
    (tmp_path / name).write_bytes(FILES[name]())
    assert essence(redkey.recorded_batches(tmp_path / name)) == clean


@pytest.mark.parametrize(
    "store",
    [np.asarray, np.asfortranarray, lambda a: a.astype(">i2"), lambda a: a.reshape(12, 32, -1)],
    ids=["rows", "by column", "big-endian", "batches"],
)
def test_arrays_read_the_same_however_they_were_saved(tmp_path, clean, store):
    np.savez_compressed(tmp_path / "a.npz", inputs=store(INPUTS), targets=store(LABELS))
    assert essence(redkey.recorded_batches(tmp_path / "a.npz")) == clean


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"input_ids": [1, 2', "one JSON object"),
        (b'{"input_ids": [1]}', "no labels"),
        (b'{"input_ids": ["a"], "labels": [1]}', "list of numbers"),
        (b'{"input_ids": [1.5], "labels": [1]}', "whole numbers"),
        (b'{"input_ids": [1], "labels": [[1]]}', "number of rows"),
        (b"[" * 100_000, "recursion"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_line_is_named(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_bytes(lines(ROWS[:99]) + line)
    with pytest.raises(redkey.UsageError, match=f"line 100: .*{cause}"):
        redkey.check(redkey.recorded_batches(tmp_path / "a.jsonl"))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"inputs": np.array([[1], [2, 3]], object), "labels": LABELS}, "pickled"),
        ({"inputs": INPUTS, "labels": LABELS[:40]}, "number of rows"),
        ({"arr_0": INPUTS, "arr_1": LABELS}, "only arr_0, arr_1"),
        ({"inputs": INPUTS[0], "labels": LABELS[0]}, r"\[rows, length\]"),
    ],
)
def test_unusable_arrays_are_refused(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(redkey.UsageError, match=cause):
        redkey.check(redkey.recorded_batches(tmp_path / "a.npz"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.npz"])
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(place=st.floats(0, 1), junk=st.binary(max_size=3), cut=st.booleans())
def test_damage_gives_a_message_or_a_verdict(tmp_path, name, place, junk, cut):
    np.savez(tmp_path / "a.npz", inputs=INPUTS[:2, :9], labels=LABELS[:2, :9])
    whole = {"a.npz": (tmp_path / "a.npz").read_bytes(), "a.jsonl": lines(ROWS[:2])}
    data = whole.get(name) or gzip.compress(whole["a.jsonl"], mtime=0)
    at = int(place * len(data))
    (tmp_path / name).write_bytes(data[:at] + junk + data[at + len(junk) :] * (not cut))
    try:
        found = results(redkey.recorded_batches(tmp_path / name))
    except redkey.UsageError as error:
        found = name in str(error) and {}
    assert all(each.verdict != "error" for each in found.values())


@pytest.mark.slow
def test_a_file_is_a_target(tmp_path, shell):
    np.savez(tmp_path / "a.npz", input_ids=INPUTS, labels=LABELS)
    assert shell("redkey", "check", "a.npz").returncode == 0
    assert shell("redkey", "check", "a.npz", "--declare", "rate=0.2").returncode == 1
    (tmp_path / "a.jsonl").write_bytes(lines(ROWS) + b"oops")
    done = shell("redkey", "check", "a.jsonl")
    assert done.returncode == 2
    assert f"line {len(ROWS) + 1}" in done.stderr


@pytest.mark.parametrize(
    ("labels", "claim"),
    [
        (np.where(LABELS < 0, LABELS, INPUTS), "mlm.labels"),
        (np.where(INPUTS == CLS, CLS, LABELS), "mlm.specials"),
        (np.where((INPUTS == PAD) & (LABELS[::-1] > 0), PAD, LABELS), "mlm.specials"),
        (np.where(INPUTS == MASK, LABELS, -100), "mlm.split"),
        (np.maximum(LABELS, -1), "mlm.output"),
    ],
)
def test_masking_faults_show_with_nothing_declared(labels, claim):
    assert claim in failures([(INPUTS, labels)])


@pytest.mark.parametrize(("hidden", "verdict"), [(INPUTS == PAD, "pass"), (INPUTS < 0, "fail")])
def test_a_mask_must_hide_padding_that_is_not_declared(hidden, verdict):
    batch = {"input_ids": INPUTS, "labels": LABELS, "attention_mask": ~hidden}
    (result,) = redkey.check(redkey.Batches([batch]), claims="stream.mask").results
    assert result.verdict == verdict


@pytest.mark.parametrize(
    ("objective", "labels"), [("mlm", LABELS), ("seq2seq", np.full((len(INPUTS), 3), 9))]
)
def test_an_encoders_mask_must_hide_its_declared_padding(objective, labels):
    for mask, verdict in (INPUTS != PAD, "pass"), (np.ones_like(INPUTS), "fail"):
        batch = {"input_ids": INPUTS, "labels": labels, "attention_mask": mask}
        subject = redkey.Batches([batch], objective=objective, pad_id=PAD)
        (result,) = redkey.check(subject, claims="stream.mask").results
        assert result.verdict == verdict


def test_one_branch_for_a_whole_row_shows_in_recorded_batches():
    """The shares are right, but for chance. A masker's property finds it, and serves here too."""
    ids, branch = np.where(LABELS < 0, INPUTS, LABELS), np.arange(len(INPUTS))[:, None] % 10
    shown = np.where(branch < 8, MASK, np.where(branch == 8, ids + 1, ids))
    assert failures([(np.where(LABELS < 0, ids, shown), LABELS)]) == ["mlm.split"]


def test_next_token_faults_show():
    assert failures(UNSHIFTED) == []
    assert failures(UNSHIFTED, shifts=True) == ["clm.shift"]
    copies = [(batch["input_ids"], batch["input_ids"]) for batch in UNSHIFTED]
    assert failures(copies) == ["clm.padding"]
    no_eos = [(ids, np.where(ids == EOS, -100, ids)) for ids, _ in copies]
    assert failures(no_eos, eos_id=EOS) == ["clm.eos"]


@pytest.mark.parametrize(
    "column",
    [{"doc_ids": ["a"] * 32}, {"attention_mask": {}}, {"attention_mask": np.ones((32, 1, 9, 9))}],
)
def test_a_column_that_has_no_number_for_each_token_is_not_read(clean, column):
    assert essence(redkey.Batches([batch | column for batch in BATCHES])) == clean


def test_a_few_rows_are_too_few():
    assert results(redkey.Batches(ROWS[:2]))["mlm.rate"].verdict == "inconclusive"


def test_a_pipeline_that_raises_is_an_error():
    found = results(redkey.Batches(BATCHES[index] for index in range(99)))["mlm.output"]
    assert (found.verdict, "IndexError" in found.message) == ("error", True)


@pytest.mark.slow
def test_the_stream_is_not_kept():
    redkey.check(redkey.Batches(BATCHES))  # imports
    tracemalloc.start()
    report = redkey.check(redkey.Batches(masked_batches(250)))  # 16 MB
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert report.ok
    assert peak < 8e6
