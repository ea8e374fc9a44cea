"""GPT's next-token prediction: each position is scored against the token that follows it.

`inputs` and `labels` are [B,T]. `text` has each row's tokens, EOS last, in the columns where the
inputs should have them, and UNSCORED around them; it may be wider than the inputs. If the batcher
`shifts`, a label is the next column's token. If not, it is its own, and the loss shifts.
`bos` marks a start token before a row.
"""

from dataclasses import replace

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.claims import loss
from redkey_spec.contracts import NEXT_TOKEN
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask
from redkey_spec.relations import Same
from redkey_spec.tokens import ahead, in_vocabulary

_PAPER = "GPT, section 3.1"


@claim("clm.output", source=_PAPER)
def output(inputs: Ids, labels: Ids, vocab_size: int | None, ignore_label: int) -> bool:
    """Inputs and labels are ids of the vocabulary, in two arrays of one shape."""
    return inputs.shape == labels.shape and bool(
        (in_vocabulary(inputs, vocab_size) & in_vocabulary(labels, vocab_size, ignore_label)).all()
    )


@claim("clm.inputs", source=_PAPER, rests_on=["clm.output"])
def inputs(text: Ids, inputs: Ids, pad_id: int, bos: Mask) -> Mask:
    """Each row of the inputs is its text, whole and in order, and then only padding."""
    own, following, after = (ahead(text, steps, inputs.shape[1]) for steps in (0, 1, 2))
    needed = (own != UNSCORED) & (following != UNSCORED)  # EOS predicts nothing, and may go
    holds: Mask = (inputs == own) | (~needed & ((inputs == pad_id) | bos))
    holds[:, -1] &= after[:, -1] == UNSCORED  # nothing else is cut off
    return holds


@claim(
    "clm.shift",
    source=_PAPER,
    rests_on=["clm.inputs"],
    despite=["clm.inputs"],
    figures=NEXT_TOKEN.figures,
)
def shift(text: Ids, labels: Ids, shifts: bool) -> Mask:
    """Every position is scored against the next token: the labels are shifted exactly once."""
    before, due, after = (ahead(text, shifts + steps, labels.shape[1]) for steps in (-1, 0, 1))
    # The first token need not be scored; and whether the last is, is the next claim.
    excused = (labels == UNSCORED) & ((before == UNSCORED) | (after == UNSCORED))
    return np.asarray((labels == due) | (due == UNSCORED) | excused)


@claim(
    "clm.eos",
    source=f"{_PAPER} (every token is predicted)",
    rests_on=["clm.shift"],
    despite=["clm.inputs", "clm.shift"],
)
def eos(text: Ids, labels: Ids, shifts: bool, eos_id: int) -> Mask:
    """A real EOS keeps its label, also when the same id pads."""
    due, after = (ahead(text, shifts + steps, labels.shape[1]) for steps in (0, 1))
    last = due == eos_id
    last[:, -1] |= after[:, -1] != UNSCORED  # the labels end too soon to hold it
    return np.asarray(~last | (labels == eos_id))


@claim(
    "clm.padding",
    source="GPT's train.py",
    rests_on=["clm.shift"],
    despite=["clm.inputs", "clm.shift"],
    variants={
        "first_token": "After left padding, the last pad is scored against the first token, "
        "as happens inside transformers' models."
    },
)
def padding(text: Ids, labels: Ids, shifts: bool, bos: Mask | bool = False) -> Mask:
    """Padding is not scored."""
    due = ahead(text, shifts, labels.shape[1])
    return np.asarray((labels == UNSCORED) | (due != UNSCORED) | bos)


@claim("clm.no_wrap", source=_PAPER, rests_on=["clm.shift"])
def no_wrap(first_inputs: Ids, last_labels: Ids) -> bool:
    """A window's last label is the token after it, and does not wrap around to its first input.

    Each is [rows]. A few are equal by chance.
    """
    return bool((first_inputs == last_labels).mean() <= 1 / 2)


@claim(
    "clm.with_loss",
    source=_PAPER,
    rests_on=["clm.eos", "clm.padding"],
    despite=["clm.inputs", "clm.eos", "clm.padding"],
)
def with_loss(value: float, inputs: loss.LossInputs, batcher_shifts: bool) -> Same:
    """Batcher and loss together shift exactly once, and agree on what is scored."""
    return loss.cross_entropy(value, replace(inputs, shifts=not batcher_shifts))
