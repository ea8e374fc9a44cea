"""Source and target pairs, as in translation and summarising: the decoder predicts the target.

`labels` is [B,U] and holds the targets. `given` is the decoder's input, where it is recorded.
"""

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask
from redkey_spec.tokens import ahead, in_vocabulary

_PAPER = "Transformer, section 3.1"


@claim("seq2seq.output", source=_PAPER)
def output(sources: Ids, labels: Ids, vocab_size: int | None) -> bool:
    """Sources and labels are ids of the vocabulary, with one target for each source."""
    known = in_vocabulary(sources, vocab_size), in_vocabulary(labels, vocab_size, UNSCORED)
    return len(sources) == len(labels) and all(each.all() for each in known)


@claim(
    "seq2seq.padding", source="transformers' DataCollatorForSeq2Seq", rests_on=["seq2seq.output"]
)
def padding(labels: Ids, pad_id: int, eos_id: int | None) -> Mask:
    """A target's padding is not scored, and the attention mask hides only the source's.

    See also `hides_only_padding`.
    """
    pads = labels == pad_id
    if pad_id == eos_id:  # the first of them ends the target
        pads &= ahead(labels, -1, labels.shape[1]) == eos_id
    return np.asarray(~pads)


def hides_only_padding(sources: Ids, hidden: Mask, pad_id: int | None) -> Mask:
    """If the pad is not known, it is at least one and the same token."""
    return np.asarray(~hidden | (sources == (sources[hidden][0] if pad_id is None else pad_id)))


@claim("seq2seq.target", source=_PAPER, rests_on=["seq2seq.padding"])
def target(targets: int, copies: int) -> bool:
    """The labels are a text of their own, and no copy of the source.

    Many may be copies, as when a text is corrected, but not nearly all. See also `is_copy`.
    """
    return copies < 0.9 * targets


def is_copy(source: Ids, target: Ids) -> bool:
    """Either may have been cut short, and may have its own prefix and special tokens."""
    text = target[1:-1]
    if len(text) < 3:
        return np.array_equal(source, target)
    spare = len(source) - len(text)
    starts = {*range(3), *range(spare - 2, spare + 1)}
    return any(np.array_equal(source[at : at + len(text)], text) for at in starts if at >= 0)


@claim("seq2seq.eos", source="T5's released code", rests_on=["seq2seq.padding"])
def eos(labels: Ids, eos_id: int) -> Mask:
    """A target ends in EOS, and that is scored.

    Returns [B]. mBART puts a language's token after it.
    """
    to_come = np.cumsum(labels[:, ::-1] != UNSCORED, axis=1)[:, ::-1]  # with this one
    return np.asarray(((labels == eos_id) & (to_come <= 2)).any(axis=1))


@claim("seq2seq.decoder_input", source=_PAPER, rests_on=["seq2seq.output"])
def decoder_input(given: Ids, labels: Ids) -> Mask:
    """The decoder's input is the target shifted once: each label is the next input."""
    before = ahead(labels, -1, labels.shape[1])
    return np.asarray((given == before) | (before == UNSCORED) | (labels == UNSCORED))
