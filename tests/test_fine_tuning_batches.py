"""What a run says of chats, packed rows and pairs. The catalogue has their planted faults."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

import redkey
from redkey_properties import frameworks
from redkey_properties.reference import batches as reference
from redkey_properties.reference.batches import REPLY
from redkey_properties.reference.objectives import CLS, EOS, PAD
from redkey_properties.selftest.catalogue import specimens
from redkey_properties.selftest.catalogue.data.chats import padded
from redkey_reports.page import to_html

with frameworks.seeded(0):
    CHATS = [padded(rows) for rows in reference.chats(12)]
    PACKED = list(reference.packed_chats(40))
    PAIRS = list(reference.pair_batches(6))
    UNPADDED = [{"input_ids": a, "labels": b} for rows in reference.chats(4) for a, b in rows]
    WINDOWS = list(reference.windows(10, start=[CLS]))
ROWS = [
    {key: row[key][0].tolist() for key in ("input_ids", "labels", "position_ids")} for row in PACKED
]
FACTS = {"reply": REPLY, "eos_id": EOS, "bos_id": CLS}
RNG = np.random.default_rng(0)


class Tokenizer:
    """Every word is markup, which must stay text."""

    eos_token_id, pad_token_id = EOS, PAD

    def decode(self, ids, skip_special_tokens):
        names = {EOS: "<end>", reference.NEWLINE: "\n", reference.ASSISTANT: "assistant"}
        return "".join(names.get(token, f" <b>{token}") for token in ids)


def results(subject):
    return {each.claim: each for each in redkey.check(subject).results}


def failures(batches, **facts):
    found = results(redkey.Batches(batches, **facts))
    return [claim for claim, each in found.items() if each.verdict.broken]


def essence(subject):
    found = results(subject)
    return {claim: each.verdict for claim, each in found.items()}, found["chat.replies"].message


@pytest.mark.parametrize(
    ("name", "claim", "variant"),
    [
        ("chats_scored_whole", "chat.replies", "everything"),
        ("chats_scoring_the_last_reply", "chat.replies", "last_reply"),
        ("chats_scoring_the_opening", "chat.replies", "with_opening"),
        ("chats_scoring_the_newline", "chat.replies", "with_newline"),
        ("windows_with_start_tokens", "stream.start", "concatenated"),
    ],
)
def test_a_convention_is_named(name, claim, variant):
    [specimen] = (each for each in specimens() if each.name == name)
    assert results(specimen.build())[claim].variant == variant


@pytest.mark.parametrize(
    ("name", "fits"),
    [
        ("chats_padded_left_with_eos", "replies"),
        ("chats_scoring_the_last_reply", "last_reply"),
        ("chats_scored_whole", "everything"),
    ],
)
def test_a_declared_convention_rules_out_the_others(name, fits):
    [specimen] = (each for each in specimens() if each.name == name)
    subject = specimen.build()
    subject = replace(subject, batches=list(subject.batches))
    for scored in "replies", "last_reply", "everything":
        verdict = results(replace(subject, scored=scored))["chat.replies"].verdict
        assert verdict == ("pass" if scored == fits else "fail")


def test_a_declared_convention_is_never_skipped():
    assert results(redkey.Batches(CHATS, scored="replies"))["chat.replies"].verdict == "error"
    found = results(redkey.Batches(WINDOWS, scored="everything", shifts=True))
    assert found["chat.replies"].verdict == "pass"
    with pytest.raises(redkey.UsageError, match="Did you mean replies"):
        redkey.Batches(CHATS, scored="reply")


def test_shift_labels_need_no_labels_beside_them():
    batches = [{"input_ids": b["input_ids"], "shift_labels": b["labels"]} for b in WINDOWS]
    assert results(redkey.Batches(batches))["clm.shift"].verdict == "pass"


def test_a_file_keeps_the_names_of_its_columns(tmp_path):
    inputs, labels = (np.concatenate([batch[key] for batch in WINDOWS]) for key in WINDOWS[0])
    for name, verdict in {"labels": "fail", "targets": "pass", "shift_labels": "pass"}.items():
        np.savez(tmp_path / "a.npz", input_ids=inputs, **{name: labels})
        assert results(redkey.recorded_batches(tmp_path / "a.npz"))["clm.shift"].verdict == verdict


def test_a_short_window_may_stand_anywhere():
    rows = [{key: batch[key][row] for key in batch} for batch in WINDOWS for row in range(16)]
    rows[5] = {key: values[:9] for key, values in rows[5].items()}
    assert failures(rows, bos_id=CLS, eos_id=EOS, shifts=True) == []


def test_the_shares_are_reported_early_and_late():
    ids = RNG.integers(5, 500, (400, 21))
    scored = np.arange(21) > np.repeat([10, 15], 200)[:, None]
    rows = [
        {"input_ids": a, "labels": np.where(b, a, -100)} for a, b in zip(ids, scored, strict=True)
    ]
    assert (
        "35.7% (47.6% early, 23.8% late)" in results(redkey.Batches(rows))["stream.scored"].message
    )


def test_a_passing_run_shows_one_row_as_text():
    report = redkey.check(redkey.Batches(CHATS, reply=REPLY, tokenizer=Tokenizer()))
    assert report.ok
    assert re.search(r"assistant\\n⟦ <b>[^⟧\\]+<end>⟧\\n", " ".join(str(report).split()))
    assert re.search(r"<mark> &lt;b&gt;[^<↵]+&lt;end&gt;</mark>", to_html(report))


def test_a_failure_shows_both_masks_as_text():
    last = CHATS[-1] | {"labels": CHATS[-1]["labels"].copy()}
    first = (last["labels"][3] >= 0).argmax()
    last["labels"][3, first] = -100
    subject = redkey.Batches([*CHATS[:-1], last], reply=REPLY, tokenizer=Tokenizer())
    found = results(subject)["chat.replies"]
    assert f"position {first} of row 4 of batch 12" in found.message
    expected, scored = found.evidence
    assert expected.pieces[0] + f" <b>{last['input_ids'][3, first]}" == scored.pieces[0]


@pytest.mark.parametrize(
    "labels",
    [lambda ids: ids[:, 1:], lambda ids: RNG.integers(0, 2, (100, 5)), lambda ids: ids[::-1]],
    ids=["inputs not cut", "garbage", "another row's"],
)
def test_labels_that_fit_no_objective_are_not_ok(labels):
    ids = RNG.integers(5, 50_000, (100, 33))
    assert not redkey.check(redkey.Batches([(ids, labels(ids))])).ok


@pytest.mark.parametrize(
    ("batches", "facts"),
    [
        (CHATS, FACTS | {"pad_id": PAD}),
        (PACKED, FACTS | {"pad_id": PAD}),
        (PAIRS, {"objective": "seq2seq", "eos_id": EOS, "pad_id": PAD, "bos_id": CLS}),
        (WINDOWS, {"objective": "clm", "shifts": True, "eos_id": EOS, "pad_id": PAD}),
    ],
)
def test_no_message_asks_for_what_was_declared(batches, facts):
    said = " ".join(each.message for each in results(redkey.Batches(batches, **facts)).values())
    asked = " ".join(re.findall(r"[Dd]eclare [^.]*", said))
    assert [fact for fact in facts if fact in asked] == []


def test_a_function_is_called_for_each_batch():
    def get_batch():
        ids = RNG.integers(5, 500, (64, 513))
        return ids[:, :-1], ids[:, 1:]

    assert redkey.check(redkey.Batches(get_batch), profile="quick").ok
    one = get_batch()
    assert not redkey.check(redkey.Batches(lambda: one), profile="quick").ok
    with pytest.raises(redkey.UsageError, match="lambda"):
        redkey.Batches(lambda split: get_batch())


def test_rows_without_labels_need_a_mask_or_a_collator():
    masked = [{"input_ids": b["input_ids"], "assistant_masks": b["labels"] >= 0} for b in CHATS]
    assert results(redkey.Batches(masked, **FACTS))["chat.replies"].verdict == "pass"
    with pytest.raises(redkey.UsageError, match="get_train_dataloader"):
        redkey.check(redkey.Batches({"input_ids": batch["input_ids"]} for batch in CHATS))


def test_ragged_rows_need_no_attention_mask():
    rows = [
        {"input_ids": r["input_ids"], "completion_mask": np.array(r["labels"]) >= 0}
        for r in UNPADDED
    ]
    assert results(redkey.Batches(rows, **FACTS))["chat.replies"].verdict == "pass"


@pytest.mark.parametrize("change", [lambda labels: labels[:-1], lambda labels: [*labels, EOS]])
def test_a_row_with_another_number_of_labels_is_named(change):
    rows = [*UNPADDED[:40], UNPADDED[40] | {"labels": change(UNPADDED[40]["labels"])}, *UNPADDED]
    found = results(redkey.Batches(rows, **FACTS))
    assert [claim for claim in found if found[claim].verdict.broken] == ["clm.output"]
    assert "row 41," in found["clm.output"].message


def test_a_full_stop_is_not_taken_for_eos():
    def sentence():
        return [*RNG.integers(10, 500, RNG.integers(3, 20)).tolist(), 9]

    rows = [{"input_ids": [*sentence(), EOS], "labels": sentence()} for _ in range(100)]
    assert failures(rows) == ["seq2seq.eos"]
    assert failures([row | {"labels": [*row["labels"], EOS]} for row in rows]) == []


def test_a_passing_run_shows_its_guesses():
    pairs = [(batch["input_ids"], batch["labels"]) for batch in WINDOWS]
    assert "loss must not shift" in " ".join(str(redkey.check(redkey.Batches(pairs))).split())


@pytest.fixture(scope="module")
def clean():
    verdicts, _ = found = essence(redkey.Batches(ROWS, **FACTS))
    assert verdicts["chat.replies"] == verdicts["packed.labels"] == "pass"
    return found


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_reads_as_lines_do(tmp_path, clean, indent):
    (tmp_path / "a.json").write_text(json.dumps(ROWS, indent=indent))
    assert essence(redkey.recorded_batches(tmp_path / "a.json", **FACTS)) == clean


def test_a_json_array_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("redkey_properties.adapters.recorded.json_rows.LARGEST_ARRAY", 1000)
    (tmp_path / "a.json").write_text(json.dumps(ROWS))
    with pytest.raises(redkey.UsageError, match=r"1,000 characters\. Save it as JSON Lines"):
        redkey.recorded_batches(tmp_path / "a.json")


@pytest.mark.parametrize("read", [redkey.recorded_batches, redkey.check])
def test_an_unknown_suffix_lists_the_known_ones(tmp_path, read):
    (tmp_path / "a.csv").write_text("1,2")
    with pytest.raises(redkey.UsageError, match=r"\.jsonl.*\.parquet"):
        read(str(tmp_path / "a.csv"))


@pytest.fixture(scope="module")
def datasets():
    return pytest.importorskip("datasets")


def shards(rows, folder):
    folder.mkdir()
    for index in range(2):
        rows.shard(2, index).to_parquet(folder / f"train-{index}.parquet")


SAVED = {
    "a.parquet": lambda rows, path: rows.to_parquet(path),
    "pandas.parquet": lambda rows, path: rows.to_pandas().to_parquet(path),
    "a.feather": lambda rows, path: rows.to_pandas().to_feather(path),
    "a.json": lambda rows, path: rows.to_json(path),
    "folder": lambda rows, path: rows.save_to_disk(path, num_shards=3),
    "shards": shards,
}


@pytest.mark.peer
@pytest.mark.parametrize("name", SAVED)
def test_a_data_set_reads_the_same_however_it_was_saved(tmp_path, datasets, clean, name):
    rows = datasets.Dataset.from_list([row | {"text": "ignored"} for row in ROWS])
    SAVED[name](rows, tmp_path / name)
    assert essence(redkey.recorded_batches(tmp_path / name, **FACTS)) == clean


@pytest.mark.peer
def test_each_split_is_a_subject(tmp_path, datasets):
    crossing = [row | {"labels": row["input_ids"]} for row in ROWS]
    splits = {
        "train": datasets.Dataset.from_list(ROWS),
        "test": datasets.Dataset.from_list(crossing),
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "data")
    broken = [r for r in redkey.check(str(tmp_path / "data")).results if r.verdict.broken]
    assert [(r.subject, r.claim) for r in broken] == [("data/test", "packed.labels")]
    with pytest.raises(redkey.UsageError, match="splits train, test"):
        redkey.recorded_batches(tmp_path / "data")


@pytest.mark.peer
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": "text", "labels": "text"}, "row 1: .*list of numbers"),
        ({"input_ids": [1, None], "labels": [1, 2]}, "row 1: .*whole numbers"),
        ({"input_ids": [1, 2], "labels": None}, "row 1: the labels .* not None"),
        ({"text": "not tokenised"}, "get_train_dataloader"),
    ],
)
def test_an_unusable_table_is_refused(tmp_path, datasets, row, cause):
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(redkey.UsageError, match=cause):
        redkey.recorded_batches(tmp_path / "a.parquet")


@pytest.mark.peer
@pytest.mark.parametrize("name", ["a.parquet", "a.feather"])
def test_a_file_that_was_cut_short_is_named(tmp_path, datasets, name):
    SAVED[name](datasets.Dataset.from_list(ROWS), tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
    with pytest.raises(redkey.UsageError, match=f"Can't read .*{name}"):
        redkey.recorded_batches(tmp_path / name)
