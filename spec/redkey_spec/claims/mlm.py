"""BERT's masked language modelling: select 15% of the tokens, and hide them 80/10/10."""

from typing import NamedTuple

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.contracts import MASKED
from redkey_spec.subjects.data import RATE, SPLIT

_PAPER = "BERT, section 3.1"
_CODE = "BERT's create_pretraining_data.py"

SENTENCE = (
    "the transformer decoder is responsible for generating the output sequence "
    "one token at a time using the encoder output and the previously generated tokens"
)

# The released ways to turn a share of a row into a whole number. A draw for each token, and
# rounding to the nearest, are the plain readings of the papers.
COUNT_RULES = {
    "rounded_up": "The count for each row is rounded up.",
    "rounded_down": "The count for each row is rounded down.",
    "randomly_rounded": "The count is rounded up or down at random, as in RoBERTa's code.",
}


class Masked(NamedTuple):
    inputs: list[str]
    labels: dict[int, str]


def mask_sentence(sentence: str = SENTENCE, seed: int = 1) -> Masked:
    """The rule at its plainest: on words, with no special tokens, floor or cap."""
    rng = np.random.default_rng(seed)
    words = sentence.split()
    places = sorted(rng.choice(len(words), round(RATE * len(words)), replace=False).tolist())

    def hide(word: str) -> str:
        branch = np.searchsorted(np.cumsum(SPLIT), rng.random(), side="right")
        return "[MASK]" if branch == 0 else word if branch == 2 else rng.choice(sorted({*words}))

    inputs = [str(hide(word)) if place in places else word for place, word in enumerate(words)]
    return Masked(inputs, {place: words[place] for place in places})


def _worked_example() -> list[str]:
    inputs, labels = mask_sentence()
    return [
        f"{RATE:.0%} of {len(inputs)} tokens rounds to {len(labels)}; with generator seed 1 they "
        f"are at {', '.join(map(str, labels))}, and the other {len(inputs) - len(labels)} are "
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
def output() -> None:
    """Inputs and labels are ids of the vocabulary, one of each for every position."""


@claim("mlm.labels", source=_PAPER, rests_on=["mlm.output"], figures=MASKED.figures)
def labels() -> None:
    """The label at a selected position is the original token."""


@claim("mlm.specials", source=_CODE, rests_on=["mlm.labels"], despite=["mlm.labels"])
def specials() -> None:
    """Special tokens and padding are never selected or changed."""


@claim(
    "mlm.untouched",
    source=_PAPER,
    rests_on=["mlm.specials"],
    despite=["mlm.labels", "mlm.specials"],
)
def untouched() -> None:
    """A token that is not scored is not changed."""


@claim(
    "mlm.independent",
    source="RoBERTa, section 4.1",
    rests_on=["mlm.untouched"],
    despite=["mlm.labels", "mlm.specials", "mlm.untouched"],
)
def independent() -> None:
    """Each row, call and worker draws a mask of its own."""


@claim(
    "mlm.rate",
    source=f"{_PAPER}; {_CODE}",
    rests_on=["mlm.independent"],
    despite=["mlm.labels", "mlm.specials", "mlm.independent"],
    variants=COUNT_RULES,
    figures=_worked_example,
)
def rate() -> None:
    """15% of the tokens are selected, at every length and with any padding."""


@claim(
    "mlm.positions",
    source=_PAPER,
    rests_on=["mlm.independent"],
    despite=["mlm.labels", "mlm.specials", "mlm.untouched", "mlm.independent"],
)
def positions() -> None:
    """All ordinary tokens of a row are equally likely to be selected, alone and in pairs."""


@claim(
    "mlm.split",
    source=_PAPER,
    rests_on=["mlm.independent"],
    despite=["mlm.labels", "mlm.specials", "mlm.independent"],
    figures=_shares,
)
def split() -> None:
    """A selected token becomes the mask token (80%), a random token (10%), or stays (10%)."""


@claim(
    "mlm.random_tokens",
    source=_CODE,
    rests_on=["mlm.split"],
    despite=["mlm.labels", "mlm.specials", "mlm.untouched", "mlm.independent", "mlm.split"],
)
def random_tokens() -> None:
    """Random tokens are drawn evenly from the whole vocabulary."""


@claim(
    "mlm.whole_words",
    source=f"{_CODE} (do_whole_word_mask)",
    rests_on=["mlm.rate"],
    despite=["mlm.labels", "mlm.specials", "mlm.independent", "mlm.rate"],
)
def whole_words() -> None:
    """The pieces of a word are selected together, and at the same rate as single tokens."""
