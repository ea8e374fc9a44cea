"""Timings of the data side: masking itself, checking a masker, and checking a stream of batches."""

import re
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from redkey_impl.objectives.masking import mask_tokens
from redkey_properties.benchmarks.cases import Case
from redkey_properties.benchmarks.measure import Job
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.reference.objectives import masker
from redkey_properties.selftest.catalogue.data.pipelines import masked_batches
from redkey_spec.errors import import_optional
from redkey_spec.subjects.base import Subject
from redkey_spec.subjects.data import Batches

_VOCAB_SIZE = 30_522
_SPECIALS = "[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]"
_SHAPES = (32, 128), (32, 512)
_BATCH = 32 * 128  # tokens, in the stream


def data_jobs() -> list[Job]:
    """Beside transformers, where that is installed."""
    peer = find_spec("torch") and find_spec("transformers")
    sides = ["reference", "transformers"] if peer else ["reference"]
    jobs = [
        Job(f"{work}: {side}", [(f"{__name__}:{work}_cases", {"side": side})], paired=True)
        for work in ("masking", "verdict")
        for side in sides
    ]
    streams = [(f"{__name__}:stream_cases", {"tokens": tokens}) for tokens in (10**6, 10**7)]
    return jobs + [Job("a stream of batches", [call]) for call in streams]


def bert_tokenizer() -> Any:
    """With a vocabulary of BERT's size, made up so that nothing is downloaded."""
    tokens = [*_SPECIALS, *map(str, range(_VOCAB_SIZE - len(_SPECIALS)))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return import_optional("transformers", "hf").BertTokenizer(vocab=vocabulary)


def _collator() -> Any:
    return import_optional("transformers", "hf").DataCollatorForLanguageModeling(bert_tokenizer())


def masking_cases(side: str) -> Iterator[Case]:
    """Both sides are given the special tokens' places, and leave their input as it was."""
    rng = np.random.default_rng(0)
    for shape in _SHAPES:
        ids = rng.integers(len(_SPECIALS), _VOCAB_SIZE, shape)
        eligible = np.pad(np.ones((shape[0], shape[1] - 2), bool), ((0, 0), (1, 1)))
        run = partial(mask_tokens, ids, eligible, rng, vocab_size=_VOCAB_SIZE, mask_id=3)
        if side == "transformers":
            tensors = map(import_optional("torch", "hf").from_numpy, (ids, ~eligible))
            run = partial(_torch_mask, _collator(), *tensors)
        yield Case("masking", "masker", side, run, *shape)


def _torch_mask(collator: Any, ids: Any, special: Any) -> Any:
    return collator.torch_mask_tokens(ids.clone(), special)


def verdict_cases(side: str) -> Iterator[Case]:
    subject = masker()
    if side == "transformers":
        facts = {"vocab_size": _VOCAB_SIZE, "special_ids": range(len(_SPECIALS))}
        subject = masker(_collator().torch_mask_tokens, arrays="torch", **facts)
    yield Case("time to a verdict", "masker", side, partial(_check, subject), warm=False)


def stream_cases(tokens: int) -> Iterator[Case]:
    run = partial(_check, Batches(masked_batches(tokens // _BATCH + 1)))
    yield Case("time to a verdict", f"batches, {tokens:,} tokens", "reference", run, warm=False)


def _check(subject: Subject) -> dict[str, float]:
    """Returns the process's peak memory, which only Linux tells."""
    SubjectRun(subject, Options()).run()
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text() if status.exists() else "")
    return {"peak_mb": int(peak[1]) / 1024} if peak else {}
