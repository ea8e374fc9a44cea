"""What is measured on the held-out records. Each metric is a total over a stated denominator."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any, NamedTuple

from redkey_properties.lab import grammar
from redkey_properties.lab.baselines import scored_targets
from redkey_properties.lab.objectives import TaskExample
from redkey_properties.lab.tokenisers import END, TOKENISERS

Predictor = Any  # a `Trained`, or a `Baseline` that can answer the question
Ratio = tuple[float, int]

_OPENING = 4  # the tokens that a model is given to write on from


def _loss(predictor: Predictor, examples: list[TaskExample]) -> Ratio:
    return predictor.nats(), len(scored_targets(examples))


def _prefix_only_loss(predictor: Predictor, examples: list[TaskExample]) -> Ratio:
    return predictor.prefix_only_nats(), len(scored_targets(examples))


def _loss_per_byte(predictor: Predictor, examples: list[TaskExample]) -> Ratio:
    return predictor.nats(), len("".join(grammar.splits().held_out).encode())


def _well_formed(predictor: Predictor, examples: list[TaskExample]) -> Ratio:
    """Whether an opening is written on to a record of the grammar, and then ended."""
    answers = predictor.write(_OPENING)
    whole = [words[-2:] == [".", END] and grammar.count(words[:-1]) > 0 for words in answers]
    return sum(whole), len(whole)


def _exact(predictor: Predictor, examples: list[TaskExample]) -> Ratio:
    words = TOKENISERS[predictor.experiment.tokeniser].words
    pairs = zip(predictor.answers, examples, strict=True)
    return sum(answer == words(example.target) for answer, example in pairs), len(examples)


def _words_right(predictor: Predictor, examples: list[TaskExample], *, edited: bool) -> Ratio:
    """Of the places where the right answer differs from the source, or of all the others."""
    words = TOKENISERS[predictor.experiment.tokeniser].words
    right = [
        written == wanted
        for answer, (source, target) in zip(predictor.answers, examples, strict=True)
        for written, given, wanted in zip_longest(answer, words(source[:-1]), words(target[:-1]))
        if wanted and (given != wanted) == edited
    ]
    return sum(right), len(right)


class Metric(NamedTuple):
    measure: Callable[[Predictor, list[TaskExample]], Ratio]
    unit: str  # of its denominator
    is_loss: bool = False  # in nats, and the lower the better; or else a share
    one_pass: bool = False  # with all targets in the input, as in training


METRICS = {
    "loss": Metric(_loss, "scored tokens", is_loss=True, one_pass=True),
    "prefix-only loss": Metric(_prefix_only_loss, "scored tokens", is_loss=True),
    "loss per byte": Metric(_loss_per_byte, "bytes", is_loss=True, one_pass=True),
    "well formed": Metric(_well_formed, "records"),
    "exact": Metric(_exact, "records"),
    "edits made": Metric(lambda *both: _words_right(*both, edited=True), "misplaced words"),
    "content kept": Metric(lambda *both: _words_right(*both, edited=False), "other words"),
}
