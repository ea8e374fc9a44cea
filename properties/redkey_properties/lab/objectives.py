"""What a model is given and what it is scored on, whatever its architecture."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from redkey_impl.arrays import Ids
from redkey_impl.objectives import masking, spans
from redkey_properties.lab import grammar
from redkey_properties.lab.tokenisers import EOS, MASK, SENTINELS, SEP, TOKENISERS, Tokeniser


class TaskExample(NamedTuple):
    source: Ids
    target: Ids  # what follows the source; for "mlm", a label for each of its slots


def _mlm(record: str, tokeniser: Tokeniser, rng: Generator) -> TaskExample:
    ids = tokeniser.encode(record)[None]
    count = masking.bert_count(np.array([ids.size]))
    selected = masking.select_count(np.ones(ids.shape, bool), count, rng)
    inputs, labels = masking.hide(
        ids, selected, rng, vocab_size=len(tokeniser.pieces), mask_id=MASK
    )
    return TaskExample(inputs[0], labels[0])


def _next_token(record: str, tokeniser: Tokeniser, rng: Generator) -> TaskExample:
    return TaskExample(tokeniser.encode(""), tokeniser.encode(record, EOS))


def _span(record: str, tokeniser: Tokeniser, rng: Generator) -> TaskExample:
    ids = tokeniser.encode(record)
    # The released sampler always removes the end. Of a short record, it would remove nothing else.
    at_end = spans.random_spans(len(ids), rng, density=0.3, max_spans=1)
    removed = np.roll(at_end, rng.integers(len(ids)))  # which may wrap round into two spans
    return TaskExample(*spans.paper_layout(ids, removed, SENTINELS, EOS))


def _colour(record: str, tokeniser: Tokeniser, rng: Generator) -> TaskExample:
    label = grammar.colour_of_key(record)
    return TaskExample(tokeniser.encode(record, SEP), tokeniser.encode(label, EOS))


def _continuation(record: str, tokeniser: Tokeniser, rng: Generator) -> TaskExample:
    prefix, rest = grammar.halves(record)
    return TaskExample(tokeniser.encode(prefix), tokeniser.encode(rest, EOS))


def _correction(record: str, tokeniser: Tokeniser, rng: Generator) -> TaskExample:
    noisy = record.split()
    at = int(rng.integers(len(noisy) - 1))
    noisy[at], noisy[at + 1] = noisy[at + 1], noisy[at]
    return TaskExample(tokeniser.encode(" ".join(noisy), SEP), tokeniser.encode(record, EOS))


class Objective(NamedTuple):
    pose: Callable[[str, Tokeniser, Generator], TaskExample]
    evidence: str  # what a prediction may rest on
    metrics: tuple[str, ...]
    interfaces: tuple[str, ...] = ("generation",)


OBJECTIVES = {
    "mlm": Objective(_mlm, "the masked record", ("loss",), ("fill-in",)),
    "next token": Objective(
        _next_token, "earlier tokens", ("loss", "prefix-only loss", "loss per byte", "well formed")
    ),
    "span": Objective(_span, "the corrupted record and earlier targets", ("loss",)),
    "colour": Objective(_colour, "the whole record", ("exact",), ("classifier", "generation")),
    "continuation": Objective(_continuation, "the prefix and earlier targets", ("loss",)),
    "correction": Objective(
        _correction, "the record with two words swapped", ("exact", "edits made", "content kept")
    ),
}


@cache
def examples(
    objective: str, tokeniser: str, count: int | None, held_out: bool
) -> list[TaskExample]:
    """The first records of a split. Their noise is frozen too, so every model meets the same."""
    rng = np.random.default_rng(int(held_out))  # a stream for each split
    records = grammar.splits().held_out if held_out else grammar.splits().training
    return [OBJECTIVES[objective].pose(r, TOKENISERS[tokeniser], rng) for r in records[:count]]
