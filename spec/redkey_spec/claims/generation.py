"""Greedy generation writes the likeliest token, again and again, until the end token."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.claims.cache import WHAT_FORWARD_READS
from redkey_spec.inputs import Floats, Ids
from redkey_spec.relations import Exact

_CODE = "T5's released code (mesh, transformer.py)"
_DESPITE = [*WHAT_FORWARD_READS, "cache.chunks"]


class Writing(NamedTuple):
    """What `generate` wrote in one row, when it was `asked` for so many ids."""

    prompt: Ids
    written: list[int]
    asked: int
    eos_id: int | None
    width: int  # of the logits
    # For this row alone, after its prompt and after each of these tokens: `forward`'s logits [N,V],
    # and by how much rounding may put the best one behind another [N].
    predict: Callable[[list[int]], tuple[Floats, Floats]]
    vocab_size: int  # any logits beyond it only pad the table


@claim("generation.greedy", source="T5, section 3.1.2", rests_on=["cache.chunks"], despite=_DESPITE)
def greedy(writing: Writing) -> Iterator[Exact]:
    """Each generated token is the likeliest after the prompt and the tokens generated so far."""
    prompt, written, count, eos_id, width, predict, vocab_size = writing
    yield only_new_ids(written, count)
    text = written[: written.index(eos_id) + 1] if eos_id in written else written
    rows: dict[str, Any] = {"prompt": prompt, "generated": text}
    is_id = [0 <= token < width for token in text]
    yield Exact(np.array(is_id, bool), "`generate` wrote {generated}, which is no id", rows)

    ended = eos_id in text or len(text) == count
    logits, rounding = predict(text[:-1] if ended else text)
    least = logits[:, :vocab_size].max(axis=1) - rounding
    rows["greedy"] = logits[:, :vocab_size].argmax(axis=1)
    is_best = logits[np.arange(len(text)), text] >= least[: len(text)]
    yield Exact(is_best, "`generate` wrote {generated}, where `forward` prefers {greedy}", rows)
    if not ended:  # the end token itself may be left out
        was_due = eos_id is not None and logits[-1, eos_id] >= least[-1]
        yield Exact(was_due, f"`generate` stopped after {len(text)} of {count} ids", rows)


@greedy.clause
def only_new_ids(written: list[int], count: int) -> Exact:
    """Without the prompt or the start token."""
    return Exact(len(written) <= count, f"`generate` returned {len(written)} ids for count={count}")


@greedy.clause
def rows_of_ids(returned: Any, rows: list[Any] | None, expected: int) -> Exact:
    """`rows` are the arrays in what was returned, if it has any."""
    are_ids = (row.ndim == 1 and (row.dtype.kind in "iu" or not row.size) for row in rows or ())
    holds = rows is not None and len(rows) == expected and all(are_ids)
    return Exact(
        holds,
        "" if holds else f"`generate` did not return {expected} rows of ids: {returned!r:.80}",
    )


@claim("generation.stops", source=_CODE, rests_on=["generation.greedy"], despite=_DESPITE)
def stops(writing: Writing, pad_id: int | None) -> Iterator[Exact]:
    """A row ends at its first end token, and the other rows go on."""
    yield from greedy(writing)
    written, eos_id = writing.written, writing.eos_id
    after = written[written.index(eos_id) + 1 :] if eos_id in written else []
    is_filled = set(after) <= {eos_id, pad_id} or max(after) < 0  # some fill the row with -1
    rows = {"prompt": writing.prompt, "generated": written}
    yield Exact(is_filled, f"`generate` went on writing after the end token {eos_id}", rows)


@claim("generation.batch", source=_CODE, rests_on=["generation.greedy"], despite=_DESPITE)
def batch(writing: Writing) -> Iterator[Exact]:
    """Each row of a batch gets the continuation that it would get alone."""
    yield from greedy(writing)
