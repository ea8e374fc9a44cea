"""BERT's masked language modelling: select 15% of the tokens, and hide them 80/10/10.

`ids` is the text, `inputs` what the model is shown, and `labels` what it is scored against, all
[B,T]. A token is selected if its label is not UNSCORED, and `ordinary` if it is neither special
nor padding.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.contracts import MASKED
from redkey_spec.facts import RATE, SPLIT, UNSCORED
from redkey_spec.inputs import Ids, Mask
from redkey_spec.relations import BANDS, Exact, Share, band
from redkey_spec.row_counts import (
    COUNT_VARIANTS,
    Count,
    Histogram,
    counted,
    counts,
    percent,
    unrounded,
)
from redkey_spec.tokens import in_vocabulary, one_label_each, one_shape, parts, rarely_repeated

_PAPER = "BERT, section 3.1"
_CODE = "BERT's create_pretraining_data.py"
_MODULO_BIAS = 0.2  # how far from even a draw may be, as a random number modulo the size is
OUTERMOST = 2  # ids at each end of the vocabulary, which code mistakes for special
_ID_RANGES, _PLACES = 16, 512  # that are tested one by one
_TELLING = 40  # random tokens due to a range of ids, for it to fail if it gets none
_WORD = 2  # tokens in a run of pieces, on average
_ABOVE_A_FLOOR = 7  # words due to a row, which is then empty less than once in a thousand

SENTENCE = (
    "the transformer decoder is responsible for generating the output sequence "
    "one token at a time using the encoder output and the previously generated tokens"
)
_SEED = 1  # of the worked example


class MaskedSentence(NamedTuple):
    inputs: list[str]
    labels: dict[int, str]


def mask_sentence() -> MaskedSentence:
    """The rule at its plainest: on words, with no special tokens, floor or cap."""
    rng = np.random.default_rng(_SEED)
    words = SENTENCE.split()
    places = sorted(rng.choice(len(words), round(RATE * len(words)), replace=False).tolist())

    def hide(word: str) -> str:
        branch = np.searchsorted(np.cumsum(SPLIT), rng.random(), side="right")
        return "[MASK]" if branch == 0 else word if branch == 2 else rng.choice(sorted({*words}))

    inputs = [str(hide(word)) if place in places else word for place, word in enumerate(words)]
    return MaskedSentence(inputs, {place: words[place] for place in places})


def _worked_example() -> list[str]:
    inputs, labels = mask_sentence()
    return [
        f"{RATE:.0%} of {len(inputs)} tokens rounds to {len(labels)}; with generator seed {_SEED} "
        f"they are at {', '.join(map(str, labels))}, and the other {len(inputs) - len(labels)} are "
        "not scored",
        f"input:  {' '.join(inputs)}",
        f"labels: {', '.join(f'{place} {word}' for place, word in labels.items())}",
    ]


def _shares() -> list[str]:
    branches = ("become [MASK]", "become a random token", "stay as they are")
    return [
        f"{share:.0%} of the selected tokens {branch}: {RATE * share:.1%} of all tokens"
        for branch, share in zip(branches, SPLIT, strict=True)
    ]


@claim("mlm.output", source=_PAPER)
def output(ids: Ids, returned: Any, vocab_size: int, ignore_label: int) -> Iterator[Exact]:
    """Inputs and labels are ids of the vocabulary, one of each for every position."""
    yield from parts(returned, {"inputs": 2, "labels": 2})
    inputs, labels = returned
    yield in_vocabulary(inputs, "inputs", vocab_size)
    yield in_vocabulary(labels, "labels", vocab_size, ignore_label)
    yield one_shape(ids=ids, inputs=inputs, labels=labels)


aligned = output.clause(one_label_each)


@claim("mlm.labels", source=_PAPER, rests_on=["mlm.output"], figures=MASKED.figures)
def labels(ids: Ids, inputs: Ids, labels: Ids, ordinary: Mask, mask_id: Any) -> Iterator[Exact]:
    """The label at a selected position is the original token.

    Of recorded batches the text is known only by the labels, but it held no mask token.
    """
    rows = {"ids": ids, "inputs": inputs, "labels": labels}
    complaint = "the label is {labels}, but the token was {ids}"
    yield Exact((labels == UNSCORED) | (labels == ids), complaint, rows)
    yield Exact((ids != mask_id) | ~ordinary, "a mask token has no label, or itself as one")


@claim("mlm.specials", source=_CODE, rests_on=["mlm.labels"], despite=["mlm.labels"])
def specials(ids: Ids, inputs: Ids, labels: Ids, ordinary: Mask, real: Mask) -> Iterator[Exact]:
    """Special tokens and padding are never selected or changed."""
    rows = {"ids": ids, "inputs": inputs, "labels": labels}
    spared = (labels == UNSCORED) & (inputs == ids)
    outcome = "was not spared: the input is {inputs}, and the label {labels}"
    yield Exact(spared | ordinary | ~real, "the special token {ids} " + outcome, rows)
    yield Exact(spared | real, "padding " + outcome, rows)


@claim(
    "mlm.untouched",
    source=_PAPER,
    rests_on=["mlm.specials"],
    despite=["mlm.labels", "mlm.specials"],
)
def untouched(ids: Ids, inputs: Ids, labels: Ids, ordinary: Mask) -> Exact:
    """A token that is not scored is not changed."""
    return Exact(
        (labels != UNSCORED) | (inputs == ids) | ~ordinary,
        "the token {ids} became {inputs}, but has no label",
        {"ids": ids, "inputs": inputs, "labels": labels},
    )


@claim(
    "mlm.independent",
    source="RoBERTa, section 4.1",
    rests_on=["mlm.untouched"],
    despite=["mlm.labels", "mlm.specials", "mlm.untouched"],
)
def independent(repeats: Mapping[str, tuple[int, int]]) -> Iterator[Share]:
    """Each row, call and worker draws a mask of its own.

    So the positions that are selected repeat no earlier selection, except by chance.
    """
    yield from rarely_repeated(repeats)


@independent.clause
def varies(selections: Mask, ordinary: Mask) -> Exact:
    """However short the rows, a mask that could have been another recurs at most every other time.

    `selections` [calls,B,T] are those of one batch.
    """
    first = selections[0]
    had_a_choice = (first.any(axis=1) & (first != ordinary).any(axis=1)).any()
    complaint = f"{len(selections)} calls on one batch all selected the same tokens"
    return Exact(not had_a_choice or (selections != first).any(), complaint)


def ways_to_count(seen: Histogram, rate: float, max_predictions: int | None) -> list[Count]:
    return list(counts(seen.eligible, seen.specials, rate, seen.eligible.clip(0, max_predictions)))


def _capped(selected: Ids, cap: int | None) -> Exact:
    """No row has more than `max_predictions`."""
    complaint = f"A row had {selected.max()} selected tokens, but max_predictions is {cap}"
    return Exact(selected.max() <= (cap or np.inf), complaint)


@claim(
    "mlm.rate",
    source=f"{_PAPER}; {_CODE}",
    rests_on=["mlm.independent"],
    despite=["mlm.labels", "mlm.specials", "mlm.independent"],
    variants=COUNT_VARIANTS,
    as_declared=lambda subject: {"15%": percent(subject.rate)},
    figures=_worked_example,
)
def rate(
    seen: Histogram, count: Count, rate: float, cap: int | None, what: str, spared: float
) -> Iterator[Exact | Share]:
    """15% of the tokens are selected, at every length and with any padding.

    There are several accepted ways to make a whole number of the rate. One `count` must fit all.
    """
    yield _capped(seen.selected, cap)
    yield from counted(seen, count, rate, what, spared)


@rate.clause
def rough_rate(seen: Histogram, rate: float, cap: int | None, what: str, fresh: float) -> Share:
    """Where a row's count is known only to within a word. A part `fresh` of the masks are new."""
    tokens, due = seen.total(seen.eligible), unrounded(ways_to_count(seen, rate, cap))
    mean, slack = seen.total(due) / tokens, seen.rows.sum() / tokens
    share = Share(what, seen.total(seen.selected), mean - slack, mean + slack, tokens, rate / 2)
    return share.clumped(_WORD).thinned(fresh)


@claim(
    "mlm.positions",
    source=_PAPER,
    rests_on=["mlm.independent"],
    despite=["mlm.labels", "mlm.specials", "mlm.untouched", "mlm.independent"],
)
def positions(
    tokens: Ids, selected: Mask, segments: Ids, lengths: Ids, vocabulary: Ids, rate: float
) -> Iterator[Share]:
    """All ordinary tokens of a row are equally likely to be selected, alone and in pairs.

    The `tokens` are those of all rows in a line, and `lengths` says how many each row has. The
    chance is by a row's own count, however that came about.
    """
    row = np.arange(len(lengths)).repeat(lengths)
    length, count = lengths[row], np.bincount(row, selected)[row]
    place = np.arange(len(row)) - (lengths.cumsum() - lengths)[row]
    chance, numbers = count / length, [str(number + 1) for number in range(_PLACES)]
    share = Share("selected tokens", selected, chance, chance)

    tenths = share.grouped("tenth of the row", numbers[:10], 10 * place // length)
    yield tenths._replace(needed=rate / 2)
    yield share.grouped("place from the start", BANDS, band(place + 1))
    yield share.grouped("place from the end", BANDS, band(length - place))
    yield share.grouped("place", numbers, place.clip(None, _PLACES - 1))
    yield share.grouped("place in a cycle of 8", numbers[:8], place % 8)
    yield share.grouped("segment", ["0", "1"], segments)
    width = vocabulary[-1] // _ID_RANGES + 1
    ranges = [f"{start}-{start + width - 1}" for start in range(0, _ID_RANGES * width, width)]
    yield share.grouped("ids", ranges, tokens // width)
    for token in sorted({*vocabulary[:OUTERMOST], *vocabulary[-OUTERMOST:]}):
        at = tokens == token
        yield Share(share.name, selected[at], chance[at], chance[at], by="id", groups=[str(token)])
    alike = {"neighbours": row, "equal tokens of a row": row * (vocabulary[-1] + 1) + tokens}
    for what, keys in alike.items():
        first, second = _pairs_alike(keys)
        both = chance[first] * (count[first] - 1) / (length[first] - 1)
        hits = selected[first] & selected[second]
        yield Share(f"{what} that are selected together", hits, both, both)


def _pairs_alike(keys: Ids) -> tuple[Ids, Ids]:
    """The indexes of pairs of equal keys. No index is in two pairs."""
    order = keys.argsort(kind="stable")
    first, second = order[:-1:2], order[1::2]
    alike = keys[first] == keys[second]
    return first[alike], second[alike]


def branches(original: Ids, shown: Ids, mask_id: int | None) -> Ids:
    """What became of each selected token: 0 the mask token, 1 a random one, and 2 it stayed."""
    return np.where(shown == mask_id, 0, 1 + (shown == original))


@claim(
    "mlm.split",
    source=_PAPER,
    rests_on=["mlm.independent"],
    despite=["mlm.labels", "mlm.specials", "mlm.independent"],
    figures=_shares,
    as_declared=lambda subject: {
        "(80%)": f"({percent(subject.split[0])})",
        "token (10%)": f"token ({percent(subject.split[1])})",
        "stays (10%)": f"stays ({percent(subject.split[2])})",
    },
)
def split(
    taken: Ids, neighbours: Ids, split: Sequence[float], choices: int, fresh: float
) -> Iterator[Share]:
    """A selected token becomes the mask token (80%), a random token (10%), or stays (10%).

    `taken` [3,BANDS,BANDS,2] counts the `branches` by the row's length, by position and by padding,
    and `neighbours` [3,3] counts their pairs. A random token is one of at least `choices`, and may
    happen to be the mask token or the original. A part `fresh` of the masks are no repeats.
    """
    (masked, random, kept), overlap = split, split[1] / choices
    due = {
        "mask tokens": (masked, masked + overlap),
        "random tokens": (random - 2 * overlap, random),
        "unchanged tokens": (kept, kept + overlap),
    }
    cells = length, position, padded = np.nonzero(trials := taken.sum(axis=0))
    for name, hits in zip(due, taken, strict=True):
        share = Share(name, hits[cells], *due[name], trials[cells], needed=0.1).thinned(fresh)
        yield share
        yield share.grouped("length", BANDS, length)
        yield share.grouped("position", BANDS, position)
        yield share.grouped("padding", ["none", "some"], padded)
    # One draw for a whole row or batch has the right shares, but makes neighbours agree.
    chance, name = sum(most**2 for _, most in due.values()), "neighbours that take one branch"
    yield Share(name, neighbours.trace(), 0, chance, neighbours.sum()).thinned(fresh)


@claim(
    "mlm.random_tokens",
    source=_CODE,
    rests_on=["mlm.split"],
    despite=["mlm.labels", "mlm.specials", "mlm.untouched", "mlm.independent", "mlm.split"],
)
def random_tokens(drawn: Ids, original: Ids, vocabulary: Ids, vocab_size: int) -> Iterator[Share]:
    """Random tokens are drawn evenly from the whole vocabulary.

    So any range of the ordinary ids gets its share. A draw of the original can't be seen.
    """
    size, ordinary = len(vocabulary), np.isin(drawn, vocabulary)
    drawn, original = np.searchsorted(vocabulary, (drawn[ordinary], original[ordinary]))

    def within(start: int, stop: int, where: str = "") -> Share:
        hits, own = ((start <= ranks) & (ranks < stop) for ranks in (drawn, original))
        chance = (stop - start - own) / (size - 1)
        least, most = (1 - _MODULO_BIAS) * chance, (1 + _MODULO_BIAS) * chance
        return Share(f"random tokens {where}".strip(), hits, least, most)

    half = (size + 1) // 2
    yield within(0, half, "in the lower half of the vocabulary")._replace(needed=0.25)
    for start, stop in pairwise(np.unique(np.linspace(0, size, _ID_RANGES + 1).astype(int))):
        yield within(start, stop).grouped("ids", [f"{vocabulary[start]}-{vocabulary[stop - 1]}"], 0)
    end = min(half, 1 + _TELLING * size // max(len(drawn), 1))
    yield within(0, end, f"among the {end} lowest ids")
    yield within(size - end, size, f"among the {end} highest ids")
    same_half = (drawn < half) == (original < half)
    yield Share("random tokens like the text's own", same_half, 0, 0.5 + 1 / size)
    yield Share("random tokens that repeat", drawn[:-1:2] == drawn[1::2], 0, 3 / size)
    yield Share("reserved random tokens", ~ordinary, 0, (vocab_size - size) / (vocab_size - 1))


class WordCounts(NamedTuple):
    """Each has a number for each row."""

    tokens: Ids
    words: Ids
    specials: Ids
    longest: Ids  # the tokens of its longest word
    selected_tokens: Ids
    selected_words: Ids

    def budget(self, rate: float, max_predictions: int | None) -> str:
        """What each row gets its share of, if anything: "tokens" or "words".

        A budget of tokens is met to within a word, and a budget of words to within rounding.
        """
        cap = max_predictions or np.inf
        full = self.selected_tokens > cap - self.longest  # it has no room for another word
        for unit, size, selected, slack in (
            ("tokens", self.tokens, self.selected_tokens, self.longest),
            ("words", self.words, self.selected_words, 1),
        ):
            enough = full | (selected >= np.minimum(rate * size, cap) - slack)
            if (enough & (selected <= rate * (size + self.specials) + slack)).all():
                return unit
        return ""


@claim(
    "mlm.whole_words",
    source=f"{_CODE} (do_whole_word_mask)",
    rests_on=["mlm.rate"],
    despite=["mlm.labels", "mlm.specials", "mlm.independent", "mlm.rate"],
)
def whole_words(selected: Mask, words: Ids) -> Exact:
    """The pieces of a word are selected together, and at the same rate as single tokens.

    `words` numbers each token's word, and is -1 where there is none.
    """
    later_piece = (words >= 0) & (np.diff(words, axis=1, prepend=-1) == 0)
    parted = later_piece & np.diff(selected, axis=1, prepend=False)
    return Exact(~parted, "only a part of a word is selected")


@whole_words.clause
def word_rate(rows: WordCounts, rate: float, cap: int | None) -> Iterator[Exact | Share]:
    """Each row meets a budget, or else each word has a draw of its own."""
    yield _capped(rows.selected_tokens, cap)
    if rows.budget(rate, cap):
        return
    room = (cap or np.inf) / 3  # keep to rows that no floor or cap touches
    free = (rate * rows.words >= _ABOVE_A_FLOOR) & (rate * rows.tokens <= room)
    free = free if free.any() else rate * rows.tokens <= max(room, 1)
    words = rows.words[free]
    most = rate + ((1 - rate) ** words).sum() / max(words.sum(), 1)
    yield Share("selected words", rows.selected_words[free], rate, most, words, needed=rate / 3)


@claim("mlm.hidden", source=_PAPER, rests_on=["mlm.labels"])
def hidden(selected: int, unchanged: int, split: Sequence[float]) -> Exact:
    """The answers are not all in the input: selected tokens are hidden.

    Recorded batches show this even if they hold no mask token. `mlm.split` has the exact shares.
    """
    return Exact(
        unchanged <= selected * (1 + split[2]) / 2,
        f"Of {selected:,} selected tokens, {unchanged:,} stand in the input. The model learns to "
        "copy them",
    )
