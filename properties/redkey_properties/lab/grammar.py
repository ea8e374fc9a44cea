"""A language so small that it can be listed, so that its entropy is known exactly.

Every record is as likely as any other. It names the key and one other thing, in either order and
in two different colours: `ann puts the old red key near a blue box .`
"""

import math
from bisect import bisect_left
from functools import cache
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

NAMES = ("ann", "bob", "carla", "dev", "emily", "femi")
VERBS = ("puts", "hides", "finds", "leaves")
ARTICLES = ("the", "a", "the old", "a small")
COLOURS = ("red", "blue", "green", "yellow")
THINGS = ("box", "door", "coin", "table")
PLACES = ("near", "under", "behind")
WORDS = tuple(
    dict.fromkeys(
        " ".join((*NAMES, *VERBS, *ARTICLES, *COLOURS, *THINGS, *PLACES, "key .")).split()
    )
)


class Splits(NamedTuple):
    training: list[str]
    held_out: list[str]


@cache
def records() -> list[str]:
    """The whole language, in alphabetical order."""
    nouns = [pair for thing in THINGS for pair in permutations(("key", thing))]
    choices = product(NAMES, VERBS, ARTICLES, ARTICLES, PLACES, permutations(COLOURS, 2), nouns)
    return sorted(
        f"{name} {verb} {first} {colours[0]} {pair[0]} {place} {second} {colours[1]} {pair[1]} ."
        for name, verb, first, second, place, colours, pair in choices
    )


@cache
def splits() -> Splits:
    """Two samples with no record in common. They are the same whatever a run's seed."""
    order = np.random.default_rng(0).permutation(len(records()))
    return Splits(*([records()[i] for i in part] for part in (order[:8192], order[-256:])))


def count(prefix: list[str]) -> int:
    """How many records start with these words."""
    text = " ".join(prefix)
    return bisect_left(records(), text + " ~" if prefix else "~") - bisect_left(records(), text)


def entropy(prefix: list[str]) -> float:
    """The nats that the rest of a record holds: on average, no honest model needs fewer."""
    return math.log(count(prefix))


def colour_of_key(record: str) -> str:
    return record.partition(" key")[0].split()[-1]


def halves(record: str) -> tuple[str, str]:
    """A record, cut after the first thing that it names."""
    words = record.split()
    cut = next(index for index, word in enumerate(words) if word in PLACES)
    return " ".join(words[:cut]), " ".join(words[cut:])
