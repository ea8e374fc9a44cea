"""Whether batches hold preference pairs. The signs must survive the faults that pairs may have."""

from collections import Counter
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from scipy.special import bdtr

from redkey_properties.batches import guesses
from redkey_properties.batches.columns import has_sides
from redkey_properties.batches.guesses import NEARLY_ALWAYS
from redkey_properties.batches.records import Record, real_tokens
from redkey_spec.inputs import Ids
from redkey_spec.tokens import FEWEST_ROWS, shared_end, shared_start

_BY_CHANCE = 1e-4


class Row(NamedTuple):
    """Or a document of a packed row."""

    text: Ids
    prompt: Ids  # what stands before the first label; empty if that is a start token at most

    def kinship(self, other: "Row") -> int:
        """How many tokens of its prompt the other has: at its start, or else at its end."""
        start = shared_start(self.prompt if len(self.prompt) else self.text, other.text)
        return max(start, shared_end(self.prompt, other.prompt))


def loads_pairs(source: Any) -> bool:
    """A loader's data set shows it, whatever its collator then does."""
    names = getattr(getattr(source, "dataset", None), "column_names", None)
    return isinstance(names, list) and has_sides(names)


def holds_pairs(head: list[Record], pad_id: int | None) -> bool | None:
    """None if each prompt comes twice, but not as pairs do: supervised data may have that too."""
    related = max(guesses.agreement(head, steps) for steps in (0, 1)) > 1 / 2
    if not related or any(
        record.whereabouts.gathered or not record.aligned or record.decoder_inputs is not None
        for record in head
    ):
        return False
    pad_id = guesses.pad_id(head) if pad_id is None else pad_id
    batches = [rows for record in head if _may_be_pairs(rows := _rows(record, pad_id))]
    if not batches:
        return False
    # TRL's pairs have a mask in place of labels, or neither.
    as_trl = not any("labels" in record.names or not record.names for record in head)
    if _halves_match(batches, as_trl) or _halves_balance(batches):
        return True
    return None if _twice_each(batches, as_trl) else False


def _rows(record: Record, pad_id: int | None) -> list[Row]:
    real = real_tokens(record.inputs, record.keep, pad_id)
    firsts = np.any([real.cumsum(axis=1) == 1, *record.edges.values()], axis=0)
    cuts = np.flatnonzero(firsts[real])[1:]
    texts, scored = np.split(record.inputs[real], cuts), np.split(record.scored[real], cuts)
    lengths = (int(each.argmax()) if len(each) else 0 for each in scored)
    return [Row(text, text[: n * (n > 1)]) for text, n in zip(texts, lengths, strict=True)]


def _may_be_pairs(rows: list[Row]) -> bool:
    """Where one row fills a batch, it is no more like its partner than like any other."""
    return len(rows) == 2 or len({row.text.tobytes() for row in rows}) > 1


def _halves(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    half = len(rows) // 2
    return rows[:half], rows[len(rows) - half :]


def _halves_match(batches: list[list[Row]], as_trl: bool) -> bool:
    """Whether a row is more like its partner than like the partners a row and a batch before.

    In other data the opposite is at least as likely, whatever system prompts it has, and also if
    it is sorted, or its sources take turns.
    """
    chosen, rejected = ([*chain(*side)] for side in zip(*map(_halves, batches), strict=True))
    own = np.array([*map(Row.kinship, chosen, rejected)])
    others = np.zeros_like(own)
    for back in 1, len(batches[0]) // 2:
        for n, (row, partner) in enumerate(zip(chosen, rejected, strict=True)):
            if not np.array_equal((other := rejected[n - back]).text, partner.text):
                others[n] = max(others[n], row.kinship(other))
    lengths = np.array([len(row.prompt) for row in chosen])
    # With one pair in a batch, the other row is another batch's, which may have another source.
    whole = own >= np.maximum(lengths - 1, 2)
    nearer = (own > np.maximum(others, 1)) & (whole | (max(map(len, batches)) > 2))
    wins, losses = int(nearer.sum()), int((own < others).sum())
    if (nearer & whole & ((lengths > 0) | as_trl)).all():  # however few they are
        return len(chosen) > 3 or bool(lengths.any() and (own >= lengths).all())
    usually = (nearer | (whole & (lengths > 0))).mean() > 1 / 3
    return bool(usually and wins > 4 * losses and bdtr(losses, wins + losses, 1 / 2) < _BY_CHANCE)


def _prompts(rows: list[Row], copies: bool = False) -> Counter[bytes]:
    """How many rows have each: distinct ones, or with their `copies`."""
    counted = rows if copies else {row.text.tobytes(): row for row in rows}.values()
    return Counter(row.prompt.tobytes() for row in counted if len(row.prompt))


def _halves_balance(batches: list[list[Row]]) -> bool:
    """Whether the first halves have the prompts of the second ones, in some other order."""
    chosen, rejected = ([*chain(*side)] for side in zip(*map(_halves, batches), strict=True))
    one, other, both = _prompts(chosen), _prompts(rejected), _prompts(chosen + rejected)
    paired = sum(one[key] == other[key] == both[key] / 2 for key in both)
    return paired >= FEWEST_ROWS // 2 and 2 * paired > NEARLY_ALWAYS * both.total()


def _twice_each(batches: list[list[Row]], as_trl: bool) -> bool:
    """Beside labels, copies of a row are left to `stream.advances`."""
    counts = (_prompts(rows, copies=as_trl) for rows in batches)
    twice = [key for prompts in counts for key, count in prompts.items() if count == 2]
    return len(set(twice)) > 3 and 2 * len(twice) > NEARLY_ALWAYS * sum(map(len, batches))
