"""What the rules about training data ask of rows of ids."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from redkey_spec.errors import brief
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask
from redkey_spec.relations import Exact, Share

FEWEST_ROWS = 16  # for what most rows do to be no coincidence
# Masks are compared only if evenly drawn ones would repeat with this chance. A thousand times as
# much is allowed, since whole words and spans leave fewer choices.
REPEAT_CHANCE, _REPEATS_ALLOWED = 1e-6, 1e-3


def parts(returned: Any, axes: Mapping[str, int], optional: int = 0) -> Iterator[Exact]:
    """It is a tuple of whole numbers, each with so many axes. The last few may be left out."""
    if not isinstance(returned, tuple | list) or not 0 <= len(axes) - len(returned) <= optional:
        wanted = ", ".join(list(axes)[: len(axes) - optional])
        yield Exact(False, f"It should return ({wanted}), but returned {brief(returned)}")
        return
    for name, part in zip(axes, returned, strict=False):
        yield whole_numbers(part, name, axes[name])


def whole_numbers(array: Any, name: str, axes: int) -> Exact:
    """It is an array of them, with so many axes."""
    if not isinstance(array, np.ndarray) or array.ndim != axes:
        wanted = ("one number", "one row of numbers", "rows of numbers, all of one length")[axes]
        return Exact(False, f"The {name} should be {wanted}, not {brief(array)}")
    if array.size and array.dtype.kind not in "iu":
        return Exact(False, f"The {name} should be whole numbers, not {array.dtype}")
    return Exact(True)


def in_vocabulary(
    ids: Ids, name: str, vocab_size: int | None, ignore_label: int | None = None
) -> Exact:
    """Each is an id of the vocabulary or, among labels, the one that means unscored."""
    known = (ids >= 0) & (ids < vocab_size) if vocab_size else ids >= 0
    complaint = f"there is {{{name}}} in the {name}, which is no id of the vocabulary"
    if ignore_label is not None and ids.size:
        known |= ids == ignore_label
        if ids.flat[known.argmin()] < 0:
            complaint += f". If it means unscored, declare ignore_label={{{name}}}"
    return Exact(known, complaint, {name: ids})


def one_shape(**arrays: Any) -> Exact:
    """The arrays have one shape."""
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
    alike = len({array.shape for array in arrays.values()}) == 1
    return Exact(alike, f"These should have one shape: {shapes}")


def one_label_each(lengths: Ids) -> Exact:
    """In recorded rows of any lengths, too. `lengths` [2,B] counts their inputs and labels."""
    inputs, labels = np.arange(lengths.max()) < lengths[..., None]
    counts = lengths[:, (inputs != labels).any(axis=1).argmax()]
    return Exact(
        inputs == labels,
        f"an input or a label is left over: the row has {counts[0]} and {counts[1]} of them. Each "
        "input needs a label, if only one that means unscored",
    )


def ends_in_one_token(eos_id: int | None) -> Exact:
    """Where EOS is not declared, it is the token in which the recorded targets end."""
    complaint = "The targets end in no one token, so no EOS is scored."
    return Exact(eos_id is not None, f"{complaint} The model does not learn to stop")


def rarely_repeated(repeats: Mapping[str, tuple[int, int]]) -> Iterator[Share]:
    """For each way to compare masks: how many were an earlier one, and how many were compared."""
    main = max(repeats, key=lambda among: repeats[among][1])
    for among, (hits, trials) in repeats.items():
        needed = 0.5 if among == main else None
        yield Share(f"repeats among {among}", hits, 0, _REPEATS_ALLOWED, trials, needed)


def matches(one: Ids | Sequence[int], other: Ids | Sequence[int]) -> Mask:
    """Where two rows agree. Beyond the end of the shorter, they do not."""
    shared, agree = min(len(one), len(other)), np.zeros(max(len(one), len(other)), bool)
    agree[:shared] = np.equal(one[:shared], other[:shared])
    return agree


def shared_start(one: Ids, other: Ids) -> int:
    """How many tokens open both rows."""
    return int(np.append(matches(one, other), False).argmin())


def shared_end(one: Ids, other: Ids) -> int:
    return shared_start(one[::-1], other[::-1])


def ahead(rows: Ids, steps: int, width: int) -> Ids:
    """[B,width]: in each column, what `rows` has `steps` further on; UNSCORED beyond its ends."""
    moved, first = np.full((len(rows), width), UNSCORED), max(-steps, 0)
    part = rows[:, max(steps, 0) : width + steps]
    moved[:, first : first + part.shape[1]] = part
    return moved
