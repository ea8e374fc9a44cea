"""From a text, or a pair of them, to an answer: with all that lies between the two."""

from typing import Any

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.claims.output import one_for_each_row
from redkey_spec.inputs import Floats
from redkey_spec.relations import Exact, Same

Item = str | tuple[str, ...]  # a text, or a pair

_SOURCE = "Sentence-BERT, section 3"
_CLEARLY = 1.25  # times nearer, which rounding that favours neither does not give


def parts(item: Item) -> tuple[str, ...]:
    return (item,) if isinstance(item, str) else item


@claim("text.output", source=_SOURCE)
def output(answers: Any, count: int) -> Exact:
    """There is one answer for each text, and it depends on the text."""
    return one_for_each_row("predict", answers, count)


@output.clause
def of_one_width(width: int, usual: int) -> Exact:
    return Exact(width == usual, f"These answers are {width:,} wide, and others {usual:,}")


@output.clause
def varies(answers: Floats) -> Exact:
    return Exact((answers != answers[0]).any(), "Every text gets the same answer")


@claim("text.finite", source=_SOURCE, rests_on=["text.output"])
def finite(answers: Floats) -> Exact:
    """Answers are finite for any text, even one that is empty or longer than the model reads."""
    sound = np.isfinite(answers).all(axis=1)
    which = f" to text {sound.argmin()}" * (len(answers) > 1)
    return Exact(sound.all(), f"The answer{which} holds NaN or infinity")


@claim("text.repeats", source=_SOURCE, rests_on=["text.output"])
def repeats(before: Floats, after: Floats, since: str) -> Same:
    """The same texts get the same answers again, whatever was asked in between."""
    return Same(before, after, f"the calls before and after {since}")


@claim("text.alone", source=_SOURCE, rests_on=["text.repeats"])
def alone(together: Floats, each_alone: Floats) -> Same:
    """A text's answer is the same alone, in any batch and in any order."""
    return Same(each_alone, together, "that text alone and the batch")


@claim(
    "text.original",
    source="The original itself",
    rests_on=["text.repeats"],
    consults=["text.alone"],
)
def original(answers: Floats, originals: Floats) -> Same:
    """A text's answer is the original's, up to rounding."""
    return Same(originals, answers, "the original and the model")


@original.clause
def same_width(width: int, originals: int) -> Exact:
    return Exact(
        width == originals, f"Answers are {width:,} wide, and the original's {originals:,}"
    )


@original.clause
def same_reach(least: float, most: float, rounding: float) -> Exact:
    """What one of the two never reads moves it by nothing at all, however coarsely it rounds."""
    return Exact(
        least > 0 or most <= rounding,
        f"Part of a long text moves one model's answer by {most:.1e}, and the other's not at all",
    )


@original.clause
def nearest(gap: float, mistaken: float) -> Exact:
    """Coarse rounding may be as large as a mistake. But it does not lead towards that mistake."""
    return Exact(
        gap <= _CLEARLY * mistaken,
        f"Answers are {gap:.1e} from the original's, and only {mistaken:.1e} from what it gives "
        "with a known mistake",
    )
