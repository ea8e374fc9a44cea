"""BERT's masked language modelling: select 15% of the tokens, and hide them 80/10/10.

`ids` is the text, `inputs` what the model is shown, and `labels` what it is scored against, all
[B,T]. A token is selected if its label is not UNSCORED, and `ordinary` if it is neither special
nor padding.
"""

from collections.abc import Container, Hashable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.contracts import MASKED
from redkey_spec.facts import RATE, SPLIT, UNSCORED
from redkey_spec.inputs import Ids, Mask
from redkey_spec.relations import Share
from redkey_spec.row_counts import COUNT_VARIANTS, Count, counts, percent
from redkey_spec.tokens import in_vocabulary

_PAPER = "BERT, section 3.1"
_CODE = "BERT's create_pretraining_data.py"
_MODULO_BIAS = 0.2  # how far from even a draw may be, as a random number modulo the size is

SENTENCE = (
    "the transformer decoder is responsible for generating the output sequence "
    "one token at a time using the encoder output and the previously generated tokens"
)
_SEED = 1  # of the worked example


class Masked(NamedTuple):
    inputs: list[str]
    labels: dict[int, str]


def mask_sentence() -> Masked:
    """The rule at its plainest: on words, with no special tokens, floor or cap."""
    rng = np.random.default_rng(_SEED)
    words = SENTENCE.split()
    places = sorted(rng.choice(len(words), round(RATE * len(words)), replace=False).tolist())

    def hide(word: str) -> str:
        branch = np.searchsorted(np.cumsum(SPLIT), rng.random(), side="right")
        return "[MASK]" if branch == 0 else word if branch == 2 else rng.choice(sorted({*words}))

    inputs = [str(hide(word)) if place in places else word for place, word in enumerate(words)]
    return Masked(inputs, {place: words[place] for place in places})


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
def output(ids: Ids, inputs: Ids, labels: Ids, vocab_size: int | None, ignore_label: int) -> bool:
    """Inputs and labels are ids of the vocabulary, one of each for every position."""
    return ids.shape == inputs.shape == labels.shape and bool(
        (in_vocabulary(inputs, vocab_size) & in_vocabulary(labels, vocab_size, ignore_label)).all()
    )


@claim("mlm.labels", source=_PAPER, rests_on=["mlm.output"], figures=MASKED.figures)
def labels(ids: Ids, labels: Ids) -> Mask:
    """The label at a selected position is the original token."""
    return np.asarray((labels == UNSCORED) | (labels == ids))


@claim("mlm.specials", source=_CODE, rests_on=["mlm.labels"], despite=["mlm.labels"])
def specials(ids: Ids, inputs: Ids, labels: Ids, ordinary: Mask) -> Mask:
    """Special tokens and padding are never selected or changed."""
    return np.asarray(ordinary | ((labels == UNSCORED) & (inputs == ids)))


@claim(
    "mlm.untouched",
    source=_PAPER,
    rests_on=["mlm.specials"],
    despite=["mlm.labels", "mlm.specials"],
)
def untouched(ids: Ids, inputs: Ids, labels: Ids) -> Mask:
    """A token that is not scored is not changed."""
    return np.asarray((labels != UNSCORED) | (inputs == ids))


@claim(
    "mlm.independent",
    source="RoBERTa, section 4.1",
    rests_on=["mlm.untouched"],
    despite=["mlm.labels", "mlm.specials", "mlm.untouched"],
)
def independent(selection: Hashable, earlier: Container[Hashable]) -> bool:
    """Each row, call and worker draws a mask of its own.

    So the positions that are selected repeat no earlier selection, except by chance.
    """
    return selection not in earlier


@claim(
    "mlm.rate",
    source=f"{_PAPER}; {_CODE}",
    rests_on=["mlm.independent"],
    despite=["mlm.labels", "mlm.specials", "mlm.independent"],
    variants=COUNT_VARIANTS,
    as_declared=lambda subject: {"15%": percent(subject.rate)},
    figures=_worked_example,
)
def rate(ordinary: Ids, specials: Ids, rate: float, max_predictions: int | None) -> list[Count]:
    """15% of the tokens are selected, at every length and with any padding.

    `ordinary` and `specials` say how many such tokens each row has. There are several accepted ways
    to make a whole number of the rate, and one of them must fit all rows.
    """
    return list(counts(ordinary, specials, rate, cap=ordinary.clip(0, max_predictions)))


@claim(
    "mlm.positions",
    source=_PAPER,
    rests_on=["mlm.independent"],
    despite=["mlm.labels", "mlm.specials", "mlm.untouched", "mlm.independent"],
)
def positions(selected: Sequence[Mask], count: Ids, length: Ids) -> Share:
    """All ordinary tokens of a row are equally likely to be selected, alone and in pairs.

    `selected` is [1,N] for single tokens, and [2,N] for pairs in one row. That row has `count`
    selected tokens among `length` ordinary ones, however that count came about.
    """
    chance = prod((count - taken) / (length - taken) for taken in range(len(selected)))
    return Share("selected tokens", np.all(selected, axis=0), chance, chance)


def branches(original: Ids, shown: Ids, mask_id: int) -> Mask:
    """[3,N]: which selected tokens became the mask token, which a random one, and which stayed."""
    masked, kept = shown == mask_id, shown == original
    return np.array([masked, ~masked & ~kept, ~masked & kept])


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
def split(taken: Ids | Mask, split: Sequence[float], choices: int) -> list[Share]:
    """A selected token becomes the mask token (80%), a random token (10%), or stays (10%).

    `taken` is the tokens' `branches`, or their sums. A random token is one of at least `choices`,
    and may happen to be the mask token or the original.
    """
    masked, random, kept = split
    overlap, trials = random / choices, taken.sum(axis=0)
    return [
        Share("mask tokens", taken[0], masked, masked + overlap, trials),
        Share("random tokens", taken[1], random - 2 * overlap, random, trials),
        Share("unchanged tokens", taken[2], kept, kept + overlap, trials),
    ]


@claim(
    "mlm.random_tokens",
    source=_CODE,
    rests_on=["mlm.split"],
    despite=["mlm.labels", "mlm.specials", "mlm.untouched", "mlm.independent", "mlm.split"],
)
def random_tokens(drawn: Ids, original: Ids, start: int, stop: int, size: int) -> Share:
    """Random tokens are drawn evenly from the whole vocabulary.

    So any range of the `size` ordinary ids gets its share. A draw of the original can't be seen.
    """
    hits, own = ((start <= ids) & (ids < stop) for ids in (drawn, original))
    chance = (stop - start - own) / (size - 1)
    return Share("random tokens", hits, (1 - _MODULO_BIAS) * chance, (1 + _MODULO_BIAS) * chance)


@claim(
    "mlm.whole_words",
    source=f"{_CODE} (do_whole_word_mask)",
    rests_on=["mlm.rate"],
    despite=["mlm.labels", "mlm.specials", "mlm.independent", "mlm.rate"],
)
def whole_words(selected: Mask, words: Ids) -> Mask:
    """The pieces of a word are selected together, and at the same rate as single tokens.

    `words` numbers each token's word, and is -1 where there is none. Each word has a draw of its
    own, or else each row has a budget: see `meets_budget`.
    """
    later_piece = (words >= 0) & (np.diff(words, axis=1, prepend=-1) == 0)
    return np.asarray(~(later_piece & np.diff(selected, axis=1, prepend=False)))


def meets_budget(
    selected: Ids, size: Ids, specials: Ids, slack: Ids | int, rate: float, cap: float, full: Mask
) -> Mask:
    """Whether each row's `selected` tokens, or words, are its share of `size`, to within `slack`.

    A row that is `full` has no room for another word under the cap.
    """
    enough = full | (selected >= np.minimum(rate * size, cap) - slack)
    return np.asarray(enough & (selected <= rate * (size + specials) + slack))


@claim("mlm.hidden", source=_PAPER, rests_on=["mlm.labels"])
def hidden(selected: int, unchanged: int, split: Sequence[float]) -> bool:
    """The answers are not all in the input: selected tokens are hidden.

    Recorded batches show this even if they hold no mask token. `mlm.split` has the exact shares.
    """
    return unchanged <= selected * (1 + split[2]) / 2
