"""Data is sampled from end to end and split by split, or the result says how much was read."""

import gzip
import json
from itertools import chain, count

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import redkey
from redkey_properties.batches.indexed import indexed
from redkey_properties.engine.trial import Trial

IDS = np.random.default_rng(0).integers(5, 1000, (3000, 16))
LATE = np.where(np.arange(len(IDS))[:, None] < 900, IDS, -100)  # the last 70% have no label


@pytest.fixture(autouse=True)
def small_allowance(monkeypatch):
    """A tenth of the tokens in `IDS`."""
    monkeypatch.setattr(Trial, "effort", lambda *_: IDS.size // 10)


def rows(labels=IDS, part=slice(None)):
    pairs = zip(IDS[part].tolist(), labels[part].tolist(), strict=True)
    return [{"input_ids": ids, "labels": row} for ids, row in pairs]


def results(subject):
    return {each.claim: each for each in redkey.check(subject).results}


def broken(path):
    return [(r.subject, r.claim) for r in redkey.check(str(path)).results if r.verdict.broken]


def save(path, items):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = "".join(json.dumps(item) + "\n\n" for item in items).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path


class DataSet:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index % len(self)]  # it never raises IndexError


class IterableToo(DataSet):
    def __iter__(self):
        return iter(self.items)


def in_shards(labels, folder):
    for shard in range(12):  # 10 must come after 9
        save(folder / f"{shard}.jsonl", rows(labels, slice(250 * shard, 250 * shard + 250)))
    (folder / "notes.json").write_text('{"rows": 3000}')


def in_arrays(labels, folder):
    for shard, part in enumerate([slice(1000), slice(1000, None)]):
        np.save(folder / f"input_ids_{shard}.npy", IDS[part])
        np.save(folder / f"labels_{shard}.npy", labels[part])


def in_table(labels, folder, how):
    table = pytest.importorskip("pyarrow").Table.from_pylist(rows(labels))
    if how == "parquet":
        pytest.importorskip("pyarrow.parquet").write_table(table, folder / "a.parquet", 700)
        return
    with getattr(pytest.importorskip("pyarrow.ipc"), how)(folder / "a.arrow", table.schema) as file:
        file.write_table(table, 700)


def saved(write, *details):
    def build(labels, folder):
        write(labels, folder, *details)
        return redkey.recorded_batches(folder)

    return build


def in_loader(labels, _, **options):
    data = pytest.importorskip("torch.utils.data")
    return redkey.Batches(data.DataLoader([*zip(IDS, labels, strict=True)], **options))


SOURCES = {
    "list": lambda labels, _: redkey.Batches(rows(labels)),
    "data set": lambda labels, _: redkey.Batches(DataSet(rows(labels))),
    "iterable too": lambda labels, _: redkey.Batches(IterableToo(rows(labels))),
    "made by a function": lambda labels, _: redkey.Batches(lambda: DataSet(rows(labels))),
    "jsonl": saved(lambda labels, folder: save(folder / "a.jsonl", rows(labels))),
    "gzip": saved(lambda labels, folder: save(folder / "a.jsonl.gz", rows(labels))),
    "array": saved(lambda labels, at: (at / "a.json").write_text(json.dumps(rows(labels)))),
    "npz": saved(lambda labels, at: np.savez_compressed(at / "a.npz", x=IDS, y=labels)),
    "npy": saved(in_arrays),
    "shards": saved(in_shards),
}
PEERS = {
    **{how: saved(in_table, how) for how in ("parquet", "new_file", "new_stream")},
    "loader": lambda *given: in_loader(*given, batch_size=4),
    "loader of rows": lambda *given: in_loader(*given, batch_size=None),
    "workers": lambda *given: in_loader(*given, num_workers=2, multiprocessing_context="fork"),
    "datasets": lambda labels, _: redkey.Batches(
        pytest.importorskip("datasets").Dataset.from_list(rows(labels))
    ),
}


@pytest.mark.parametrize(
    "name", [*SOURCES, *(pytest.param(name, marks=pytest.mark.peer) for name in PEERS)]
)
def test_what_has_an_index_is_sampled_to_its_last_row(tmp_path, name):
    build = (SOURCES | PEERS)[name]
    assert results(build(LATE, tmp_path))["stream.scored"].verdict == "fail"
    sound = redkey.check(build(IDS, tmp_path))
    assert sound.ok
    assert "from the first to the last" in " ".join(str(sound).split())
    last_is_wrong = results(build(np.r_[IDS[:-1], IDS[-1:] + 1], tmp_path))
    assert last_is_wrong["clm.shift"].verdict == "fail"


def test_a_failure_names_the_file_and_the_row(tmp_path):
    found = results(SOURCES["shards"](np.r_[IDS[:-1], IDS[-1:] + 1], tmp_path))
    assert "row 250 of 11.jsonl" in found["clm.shift"].message


def test_a_broken_line_is_named_after_a_skip(tmp_path):
    path = save(tmp_path / "a.jsonl", [*rows(), "oops"])
    with pytest.raises(redkey.UsageError, match="line 6001"):
        redkey.check(str(path))


def test_no_shard_is_too_small_to_be_read(tmp_path):
    save(tmp_path / "0.jsonl", rows(part=slice(1550)))
    save(tmp_path / "1.jsonl", rows(IDS + 1, slice(1)))
    save(tmp_path / "2.jsonl", rows(part=slice(1550, None)))
    assert broken(tmp_path) == [(tmp_path.name, "clm.shift")]


def test_a_small_shard_without_labels_is_named(tmp_path):
    for shard in range(30):
        labels = IDS if shard != 7 else np.full_like(IDS, -100)
        save(tmp_path / f"{shard}.jsonl", rows(labels, slice(100 * shard, 100 * shard + 100)))
    found = results(redkey.recorded_batches(tmp_path))["stream.scored"]
    assert found.verdict == "fail"
    assert "7.jsonl" in found.message


def test_a_common_row_is_remembered_among_any_number_of_others(monkeypatch):
    monkeypatch.setattr("redkey_properties.data.harness.totals.repetition._REMEMBERED", 40)
    monkeypatch.setattr("redkey_properties.data.harness.totals.repetition._COMMONEST", 4)
    items = [item for row in rows(part=slice(1, 150)) for item in (row, *rows(part=slice(1)))]
    assert results(redkey.Batches(items))["stream.advances"].verdict == "fail"


@given(size=st.integers(1, 10**6), wanted=st.integers(0, 5000))
def test_a_sample_is_in_order_and_has_both_ends(size, wanted):
    source = indexed(range(size))
    taken = list(source.take(source.sample(wanted)))
    assert (taken[0], taken[-1]) == (0, size - 1)
    assert taken == sorted(set(taken))
    assert len(taken) <= max(1.2 * wanted, 80)


def test_short_rows_get_no_more_weight_for_being_first():
    """By tokens, the 40% of short rows would be nearly all of a sample."""
    rng = np.random.default_rng(0)
    texts = [rng.integers(5, 1000, 2 if n < 1200 else 60) for n in range(3000)]
    pairs = [(ids, np.where(len(ids) > 2, ids, -100)) for ids in texts]
    assert redkey.check(redkey.Batches(pairs)).ok


def test_rows_without_labels_may_come_first(monkeypatch):
    """Sorted from the longest, which were cut short. The objective is told by later rows."""
    monkeypatch.setattr("redkey_properties.data.harness.pipeline._LONGEST_HEAD", 500)
    cut = rows(np.full_like(IDS, -100), slice(600))
    others = [{name: ids[:12] for name, ids in row.items()} for row in rows(part=slice(600, None))]
    assert redkey.check(redkey.Batches(cut + others)).ok


def test_doubled_batches_show_in_a_sample():
    batches = [(ids, ids) for ids in IDS.reshape(-1, 4, 16) for _ in range(2)]
    assert results(redkey.Batches(batches))["stream.advances"].verdict == "fail"


def test_a_stream_says_how_much_was_read_and_calls_nothing_late():
    batches = ((ids, ids) for ids in IDS.reshape(-1, 10, 16))
    report = redkey.check(redkey.Batches(batches))
    assert report.ok
    assert "first 4,800 tokens" in " ".join(str(report).rpartition("OK.")[2].split())
    assert "late" not in str(report)


def test_a_stream_that_ends_with_the_allowance_was_read_whole():
    found = results(redkey.Batches((ids, ids) for ids in IDS[:300].reshape(-1, 10, 16)))
    assert not any(each.coverage for each in found.values())
    assert "late" in found["stream.scored"].message


def test_an_index_that_gives_something_else_is_not_used():
    class Loader(DataSet):
        def __iter__(self):
            return ((ids, ids) for ids in IDS.reshape(-1, 10, 16))

    assert "first" in results(redkey.Batches(Loader(rows(LATE))))["stream.scored"].coverage


@pytest.mark.peer
def test_a_loader_without_an_end_is_read_from_its_start():
    data = pytest.importorskip("torch.utils.data")

    class Stream(data.IterableDataset):
        def __len__(self):
            return len(IDS)

        def __iter__(self):
            return chain.from_iterable(zip(IDS, IDS, strict=True) for _ in count())

    pairs = [*zip(IDS, IDS, strict=True)]
    endless = data.RandomSampler(pairs, replacement=True, num_samples=10**10)
    for batches in Stream(), data.DataLoader(Stream(), 8), data.DataLoader(pairs, 8, None, endless):
        assert "Only the first" in results(redkey.Batches(batches))["stream.scored"].coverage


LAYOUTS = [
    ("data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl", "test"),
    ("data/train-00000-of-00001.jsonl", "data/extra-00000-of-00001.jsonl", "extra"),
    ("en/train-00000-of-00001.jsonl", "en/test_sft-00000-of-00001.jsonl", "test_sft"),
    ("train/part=0/0.jsonl", "val/0.jsonl.gz", "validation"),
    ("train/0.jsonl", "holdout/0.jsonl", "holdout"),
    ("c4-train.00000.jsonl", "c4-dev.00000.jsonl", "validation"),
    ("Training_01.jsonl", "contest.jsonl", "other"),
]


@pytest.mark.parametrize(("train", "other", "split"), LAYOUTS)
def test_each_split_is_a_subject(tmp_path, train, other, split):
    folder = tmp_path / "set"
    save(folder / train, rows(part=slice(40)))
    save(folder / other, rows(LATE, slice(-10, None)))
    save(folder / ".cache" / "train.jsonl", ["a tool's own"])
    (folder / "dataset_info.json").write_text("{}")
    assert broken(folder) == [(f"set/{split}", "stream.scored")]
    assert redkey.check(redkey.recorded_batches(folder / "train")).ok
    with pytest.raises(redkey.UsageError, match=f"splits train, {split}"):
        redkey.recorded_batches(folder)


def test_only_a_held_out_split_may_lack_the_column_of_labels(tmp_path):
    bare = [{"input_ids": ids} for ids in IDS[:40].tolist()]
    save(tmp_path / "train.jsonl", rows(LATE, slice(-40, None)))
    save(tmp_path / "test.jsonl", bare)
    assert broken(tmp_path) == [(f"{tmp_path.name}/train", "stream.scored")]
    save(tmp_path / "train.jsonl", bare)
    with pytest.raises(redkey.UsageError, match=r"train\.jsonl: line 1: .*no labels"):
        redkey.check(str(tmp_path))


def test_a_shard_that_was_not_tokenised_is_named(tmp_path):
    save(tmp_path / "0.jsonl", rows(part=slice(40)))
    save(tmp_path / "1.jsonl", [{"text": "red key"}])
    with pytest.raises(redkey.UsageError, match=r"1\.jsonl: line 1"):
        redkey.check(str(tmp_path))


@pytest.mark.parametrize("shape", [-1, (-1, 16), (-1, 4, 16)])
def test_ids_alone_pass_nothing_about_labels(tmp_path, shape):
    np.save(tmp_path / "train.npy", IDS[:1000].astype(np.uint16).reshape(shape))
    found = results(redkey.recorded_batches(tmp_path / "train.npy"))
    held = [claim for claim in found if found[claim].verdict != "skipped"]
    assert held == ["clm.output", "stream.advances", "stream.varied"]
    assert all(found[claim].verdict == "pass" for claim in held)
    assert "get_batch" in found["stream.varied"].coverage
    too_small = results(redkey.recorded_batches(tmp_path / "train.npy", vocab_size=900))
    assert too_small["clm.output"].verdict == "fail"


@pytest.mark.parametrize(
    ("name", "target", "line"),
    [
        ("train.bin", "train.bin", "get_batch"),
        ("train.bin", ".", "get_batch"),
        ("headless.npy", "headless.npy", "get_batch"),
        ("input.txt", "input.txt", "get_train_dataloader"),
        ("chats.jsonl", "chats.jsonl", "get_train_dataloader"),
        ("chats.jsonl", ".", "get_train_dataloader"),
        ("config.json", ".", "hf:FOLDER"),
    ],
)
def test_what_holds_no_batches_gets_the_line_that_checks_it(tmp_path, name, target, line):
    save(tmp_path / name, [{"messages": []}])
    with pytest.raises(redkey.UsageError, match=line):
        redkey.check(str(tmp_path / target))


@pytest.mark.peer
@pytest.mark.parametrize("shape", [(200, 16), (50, 4, 16)])
def test_extension_columns_are_read(tmp_path, shape):
    pyarrow, datasets = pytest.importorskip("pyarrow"), pytest.importorskip("datasets")
    ids, names = IDS[:200].reshape(shape), ("input_ids", "labels")
    tensors = pyarrow.FixedShapeTensorArray.from_numpy_ndarray(ids)
    table = pyarrow.table(dict.fromkeys(names, tensors))
    pytest.importorskip("pyarrow.parquet").write_table(table, tmp_path / "a.parquet")
    features = datasets.Features(dict.fromkeys(names, datasets.Array2D((4, 16), "int64")))
    arrays = dict.fromkeys(names, ids.reshape(50, 4, 16))
    datasets.Dataset.from_dict(arrays, features).save_to_disk(tmp_path / "folder")
    for name in "a.parquet", "folder":
        subject = redkey.recorded_batches(tmp_path / name)
        assert (np.concatenate([batch["labels"] for batch in subject.batches]) == IDS[:200]).all()
        assert redkey.check(subject).ok
