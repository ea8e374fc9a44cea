"""BERT's masked language modelling: select 15% of the tokens, and hide them 80/10/10."""

from typing import NamedTuple

import numpy as np

from redkey_spec.claims import Claim
from redkey_spec.contracts import MASKED
from redkey_spec.data_subjects import RATE, SPLIT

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


OUTPUT = Claim(
    "mlm.output",
    "Inputs and labels are ids of the vocabulary, one of each for every position.",
    _PAPER,
)
LABELS = Claim(
    "mlm.labels",
    "The label at a selected position is the original token.",
    _PAPER,
    rests_on=(OUTPUT,),
    figures=MASKED.figures,
)
SPECIALS = Claim(
    "mlm.specials",
    "Special tokens and padding are never selected or changed.",
    _CODE,
    rests_on=(LABELS,),
    despite=(LABELS,),
)
UNTOUCHED = Claim(
    "mlm.untouched",
    "A token that is not scored is not changed.",
    _PAPER,
    rests_on=(SPECIALS,),
    despite=(LABELS, SPECIALS),
)
INDEPENDENT = Claim(
    "mlm.independent",
    "Each row, call and worker draws a mask of its own.",
    "RoBERTa, section 4.1",
    rests_on=(UNTOUCHED,),
    despite=(LABELS, SPECIALS, UNTOUCHED),
)
SELECTION_RATE = Claim(
    "mlm.rate",
    "15% of the tokens are selected, at every length and with any padding.",
    f"{_PAPER}; {_CODE}",
    rests_on=(INDEPENDENT,),
    despite=(LABELS, SPECIALS, INDEPENDENT),
    variants=COUNT_RULES,
    figures=_worked_example,
)
EVEN = Claim(
    "mlm.positions",
    "All ordinary tokens of a row are equally likely to be selected, alone and in pairs.",
    _PAPER,
    rests_on=(INDEPENDENT,),
    despite=(LABELS, SPECIALS, UNTOUCHED, INDEPENDENT),
)
BRANCHES = Claim(
    "mlm.split",
    "A selected token becomes the mask token (80%), a random token (10%), or stays (10%).",
    _PAPER,
    rests_on=(INDEPENDENT,),
    despite=(LABELS, SPECIALS, INDEPENDENT),
    figures=_shares,
)
RANDOM_TOKENS = Claim(
    "mlm.random_tokens",
    "Random tokens are drawn evenly from the whole vocabulary.",
    _CODE,
    rests_on=(BRANCHES,),
    despite=(LABELS, SPECIALS, UNTOUCHED, INDEPENDENT, BRANCHES),
)
WHOLE_WORDS = Claim(
    "mlm.whole_words",
    "The pieces of a word are selected together, and at the same rate as single tokens.",
    f"{_CODE} (do_whole_word_mask)",
    rests_on=(SELECTION_RATE,),
    despite=(LABELS, SPECIALS, INDEPENDENT, SELECTION_RATE),
)
