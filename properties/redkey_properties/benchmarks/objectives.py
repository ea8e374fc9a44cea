"""Timings of the data side: masking itself, checking a masker, and checking a stream of batches."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from redkey_impl.objectives.masking import mask_tokens
from redkey_properties.benchmarks.work import Benchmark, Group, Side, verdicts
from redkey_properties.frameworks import import_optional
from redkey_properties.reference.batches import REPLY, masked_batches, packed_chats
from redkey_properties.reference.objectives import CLS, EOS, masker
from redkey_properties.subjects.batches import Batches
from redkey_properties.subjects.data import Masker

_VOCAB_SIZE = 30_522
_SPECIALS = "[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]"
_SHAPES = (32, 128), (32, 512)
_BATCH, _STREAMS = 32 * 128, (10**6, 10**7)  # tokens: in a batch, and in each stream


def data_groups() -> list[Group]:
    """Beside transformers, where that is installed."""
    masking = {"reference": _masking}
    maskers = [Side("reference", "masker", masker)]
    if find_spec("torch") and find_spec("transformers"):
        masking["transformers"] = _collator_masking
        maskers.append(Side("transformers", "masker", _collator_masker))
    streams = [Side("reference", f"batches, {n:,} tokens", partial(_stream, n)) for n in _STREAMS]
    alone = partial(verdicts, alone=True)
    return [
        *(Group(f"masking: {side}", [make], paired=True) for side, make in masking.items()),
        *(Group(f"verdict: {s.name}", [partial(alone, s)], paired=True) for s in maskers),
        *(Group("a stream of batches", [partial(alone, side)]) for side in streams),
    ]


def parquet_groups(folder: Path, read: Callable[..., Batches]) -> list[Group]:
    """The files are written here, so that the timed process only reads them."""
    groups = []
    for tokens in _STREAMS if find_spec("pyarrow") else ():
        path = folder / f"{tokens}.parquet"
        _save_packed_chats(path, tokens)
        load = partial(read, path, reply=REPLY, bos_id=CLS, eos_id=EOS)
        side = Side("reference", f"packed chats in Parquet, {tokens:,} tokens", load)
        groups.append(Group("a file of batches", [partial(verdicts, side, alone=True)]))
    return groups


def _save_packed_chats(path: Path, tokens: int) -> None:
    """As one row group, which is pyarrow's default and the hardest to stream."""
    columns: dict[str, list[Any]] = {"input_ids": [], "labels": [], "position_ids": []}
    rows = packed_chats(tokens)  # more than enough
    while tokens > 0:
        row = next(rows)
        for name, column in columns.items():
            column.append(row[name][0])
        tokens -= row["input_ids"].size
    table = import_optional("pyarrow", "arrow").table(columns)
    import_optional("pyarrow.parquet", "arrow").write_table(table, path)


def bert_tokenizer() -> Any:
    """With a vocabulary of BERT's size, made up so that nothing is downloaded."""
    tokens = [*_SPECIALS, *map(str, range(_VOCAB_SIZE - len(_SPECIALS)))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return import_optional("transformers", "hf").BertTokenizer(vocab=vocabulary)


def _collator() -> Any:
    return import_optional("transformers", "hf").DataCollatorForLanguageModeling(bert_tokenizer())


def _batches() -> Iterator[tuple[Any, Any]]:
    """Ids, and where they are ordinary. Both sides are told that, and leave the ids as they are."""
    rng = np.random.default_rng(0)
    for rows, length in _SHAPES:
        ids = rng.integers(len(_SPECIALS), _VOCAB_SIZE, (rows, length))
        yield ids, np.pad(np.ones((rows, length - 2), bool), ((0, 0), (1, 1)))


def _masking() -> Iterator[Benchmark]:
    rng = np.random.default_rng(0)
    for ids, eligible in _batches():
        run = partial(mask_tokens, ids, eligible, rng, vocab_size=_VOCAB_SIZE, mask_id=3)
        yield Benchmark("masking", "masker", "reference", run, *ids.shape)


def _collator_masking() -> Iterator[Benchmark]:
    mask, torch = _collator().torch_mask_tokens, import_optional("torch", "hf")
    for ids, eligible in _batches():
        tensors = map(torch.from_numpy, (ids, ~eligible))
        run = partial(lambda ids, special: mask(ids.clone(), special), *tensors)
        yield Benchmark("masking", "masker", "transformers", run, *ids.shape)


def _collator_masker() -> Masker:
    facts = {"vocab_size": _VOCAB_SIZE, "special_ids": range(len(_SPECIALS))}
    return masker(_collator().torch_mask_tokens, arrays="torch", **facts)


def _stream(tokens: int) -> Batches:
    return Batches(masked_batches(tokens // _BATCH + 1))
