"""GPT's next-token prediction: each position is scored against the token that follows it.

`inputs` and `labels` are [B,T]. `text` has each row's tokens in the columns where the inputs should
have them, and UNSCORED around them; it may be wider than the inputs. If the batcher `shifts`, a
label is the next column's token. If not, it is its own, and the loss shifts.

A batcher's text is the one that it was given. That of recorded batches is read off their inputs, so
`untold` marks the labels of which it tells nothing, such as one whose token was cut off.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.claims import loss
from redkey_spec.contracts import NEXT_TOKEN
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask
from redkey_spec.relations import Exact, Same
from redkey_spec.tokens import FEWEST_ROWS, ahead, in_vocabulary, one_label_each, one_shape, parts

_PAPER = "GPT, section 3.1"


@claim("clm.output", source=_PAPER)
def output(returned: Any, shifts: bool, vocab_size: int, ignore_label: int) -> Iterator[Exact]:
    """Inputs and labels are ids of the vocabulary, in two arrays of one shape.

    A batcher that shifts may leave out the label of the last input.
    """
    yield from parts(returned, {"inputs": 2, "labels": 2})
    inputs, labels = returned
    yield in_vocabulary(inputs, "inputs", vocab_size)
    yield in_vocabulary(labels, "labels", vocab_size, ignore_label)
    if not (shifts and labels.shape == (len(inputs), inputs.shape[1] - 1)):
        yield one_shape(inputs=inputs, labels=labels)


aligned = output.clause(one_label_each)


@output.clause
def every_row(rows: int, inputs: Ids) -> Exact:
    """Unless the rows are found packed, each has a line of its own."""
    return Exact(
        len(inputs) == rows and inputs.size > 0,
        f"It was given {rows} rows, but the inputs are {list(inputs.shape)}, and do not hold each "
        "of them whole",
    )


@claim("clm.inputs", source=_PAPER, rests_on=["clm.output"])
def inputs(text: Ids, inputs: Ids, pad_id: int, bos: Mask) -> Iterator[Exact]:
    """Each row of the inputs is its text, whole and in order, and then only padding.

    `bos` marks a start token before a row.
    """
    own, following, after = (ahead(text, steps, inputs.shape[1]) for steps in (0, 1, 2))
    needed = (own != UNSCORED) & (following != UNSCORED)  # EOS predicts nothing, and may go
    cut_off = (after != UNSCORED) & (np.arange(inputs.shape[1]) == inputs.shape[1] - 1)
    yield Exact((inputs == own) | ~needed, "the input is not the row's token")
    yield Exact(~cut_off, "the inputs end before the text")
    yield Exact((inputs == own) | (inputs == pad_id) | bos, "a token stands where padding should")


@claim(
    "clm.shift",
    source=_PAPER,
    rests_on=["clm.inputs"],
    despite=["clm.inputs"],
    figures=NEXT_TOKEN.figures,
)
def shift(text: Ids, inputs: Ids, labels: Ids, shifts: bool, untold: Mask | bool) -> Exact:
    """Every position is scored against the next token: the labels are shifted exactly once."""
    before, due, after = (ahead(text, shifts + steps, labels.shape[1]) for steps in (-1, 0, 1))
    # The first token need not be scored; and whether the last is, is the next claim.
    excused = (labels == UNSCORED) & ((before == UNSCORED) | (after == UNSCORED))
    return Exact(
        (labels == due) | (due == UNSCORED) | excused | untold,
        "the label is {labels}, but should be {expected}",
        {"inputs": inputs, "labels": labels, "expected": due},
    )


@shift.clause
def not_again(columns: Mapping[str, str], found_shifted: bool) -> Exact:
    """Labels that turn out to be shifted are not handed to a model that shifts them."""
    of_transformers = {"inputs": "input_ids", "labels": "labels"}.items() <= columns.items()
    return Exact(
        not (found_shifted and of_transformers),
        "The labels are shifted once. But the columns are transformers', input_ids and labels, "
        "and its models would shift them again. If your loss does not, declare shifts=True",
    )


@claim(
    "clm.eos",
    source=f"{_PAPER} (every token is predicted)",
    rests_on=["clm.shift"],
    despite=["clm.inputs", "clm.shift"],
)
def eos(text: Ids, labels: Ids, shifts: bool, eos_id: int | None, untold: Mask | bool) -> Exact:
    """A real EOS keeps its label, also when the same id pads."""
    due, after = (ahead(text, shifts + steps, labels.shape[1]) for steps in (0, 1))
    last = due == eos_id
    last[:, -1] |= after[:, -1] != UNSCORED  # the labels end too soon to hold it
    return Exact(~last | (labels == eos_id) | untold, f"the label should be EOS ({eos_id})")


@eos.clause
def stops(ended: int, eoses: int, eos_id: int | None) -> Exact:
    """Recorded texts that are scored to their end have an EOS there, or some of them do."""
    return Exact(
        eoses > 0 or ended < FEWEST_ROWS or eos_id is None,
        f"{ended:,} texts are scored to their end, but EOS ({eos_id}) is never a label. The model "
        "does not learn to stop",
    )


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
def padding(text: Ids, labels: Ids, shifts: bool, untold: Mask) -> Exact:
    """Padding is not scored."""
    due = ahead(text, shifts, labels.shape[1])
    complaint = "a label outside the text is scored"
    return Exact((labels == UNSCORED) | (due != UNSCORED) | untold, complaint)


@claim("clm.no_wrap", source=_PAPER, rests_on=["clm.shift"])
def no_wrap(first_inputs: Ids, last_labels: Ids) -> Exact:
    """A window's last label is the token after it, and does not wrap around to its first input.

    Each is [rows]. A few are equal by chance.
    """
    equal = first_inputs == last_labels
    return Exact(
        equal.mean() <= 1 / 2,
        f"The last label is the first input in {equal.sum():,} of {len(equal):,} rows. Rolling "
        "the inputs by one does that",
    )


@claim(
    "clm.with_loss",
    source=_PAPER,
    rests_on=["clm.eos", "clm.padding"],
    despite=["clm.inputs", "clm.eos", "clm.padding"],
)
def with_loss(value: float, inputs: loss.LossInputs, batcher_shifts: bool) -> Same:
    """Batcher and loss together shift exactly once, and agree on what is scored."""
    return loss.cross_entropy(value, replace(inputs, shifts=not batcher_shifts))
