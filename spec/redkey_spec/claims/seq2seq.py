"""Source and target pairs, as in translation and summarising: the decoder predicts the target.

`labels` is [B,U] and holds the targets. `given` is the decoder's input, where it is recorded.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.columns import well_formed
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask
from redkey_spec.relations import Exact
from redkey_spec.tokens import ahead, ends_in_one_token

_PAPER = "Transformer, section 3.1"


@claim("seq2seq.output", source=_PAPER)
def output(
    columns: Mapping[str, Any], lengths: Ids, vocab_size: int | None, ignore_label: int
) -> Iterator[Exact]:
    """Sources and labels are ids of the vocabulary, with one target for each source.

    Every objective asks this much, so every recorded batch is read by this rule.
    """
    yield from well_formed(columns, lengths, vocab_size, ignore_label)


@claim(
    "seq2seq.padding", source="transformers' DataCollatorForSeq2Seq", rests_on=["seq2seq.output"]
)
def padding(
    sources: Ids, hidden: Mask, labels: Ids, pad_id: int | None, eos_id: int | None
) -> Iterator[Exact]:
    """A target's padding is not scored, and the attention mask hides just the source's.

    If the pad is not known, what is `hidden` is at least one and the same token.
    """
    pads = labels == pad_id
    if pad_id == eos_id:  # the first of them ends the target
        pads &= ahead(labels, -1, labels.shape[1]) == eos_id
    yield Exact(~pads, f"padding ({pad_id}) is scored")
    if hidden.any():
        yield Exact(
            ~hidden | (sources == (sources[hidden][0] if pad_id is None else pad_id)),
            "the attention mask hides a token that is not padding",
            {"source": sources, "mask": 1 - hidden},
        )


@claim("seq2seq.target", source=_PAPER, rests_on=["seq2seq.padding"])
def target(targets: int, copies: int) -> Exact:
    """The labels are a text of their own, and no copy of the source.

    Many may be copies, as when a text is corrected, but not nearly all. See also `is_copy`.
    """
    return Exact(
        copies < 0.9 * targets,
        f"Of {targets:,} targets, {copies:,} copy their source. Were the labels taken from the "
        "wrong column?",
    )


def is_copy(source: Ids, target: Ids) -> bool:
    """Either may have been cut short, and may have its own prefix and special tokens."""
    text = target[1:-1]
    if len(text) < 3:
        return np.array_equal(source, target)
    spare = len(source) - len(text)
    starts = {*range(3), *range(spare - 2, spare + 1)}
    return any(np.array_equal(source[at : at + len(text)], text) for at in starts if at >= 0)


def unended(labels: Ids, eos_id: int | None) -> Mask:
    """The last label of each target that lacks its EOS. mBART puts a language's token after it."""
    scored = labels != UNSCORED
    to_come = np.cumsum(scored[:, ::-1], axis=1)[:, ::-1]  # with this one
    ended = ((labels == eos_id) & (to_come <= 2)).any(axis=1, keepdims=True)
    return np.asarray(scored & (to_come == 1) & ~ended)


@claim("seq2seq.eos", source="T5's released code", rests_on=["seq2seq.padding"])
def eos(labels: Ids, eos_id: int | None, longest: int) -> Exact:
    """A target ends in EOS, and that is scored.

    One that is as long as the `longest` of the first ones may have been cut short.
    """
    cut_short = (labels != UNSCORED).sum(axis=1, keepdims=True) >= longest
    complaint = f"the target ends without a scored EOS ({eos_id})"
    return Exact(~unended(labels, eos_id) | cut_short, complaint)


some_eos = eos.clause(ends_in_one_token)


@eos.clause
def mostly_whole(targets: int, cut_short: int, eos_id: int | None) -> Exact:
    """But most are not."""
    return Exact(
        cut_short <= targets / 2,
        f"{cut_short:,} of {targets:,} targets end without a scored EOS ({eos_id}). Are they cut "
        "after it is added?",
    )


@claim("seq2seq.decoder_input", source=_PAPER, rests_on=["seq2seq.output"])
def decoder_input(given: Ids, labels: Ids) -> Exact:
    """The decoder's input is the target shifted once: each label is the next input."""
    before = ahead(labels, -1, labels.shape[1])
    holds = (given == before) | (before == UNSCORED) | (labels == UNSCORED)
    return Exact(holds, "the decoder's input is not the label before it")
