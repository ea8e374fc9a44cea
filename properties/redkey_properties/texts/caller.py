"""A text model as its properties and their judges see it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.engine.cases import Caller, Index
from redkey_properties.engine.findings import Stop
from redkey_properties.engine.judges import require
from redkey_properties.engine.noise import Gap, Noise, size
from redkey_properties.engine.trial import Trial
from redkey_properties.floats.formats import precision_of
from redkey_properties.frameworks.products import coarsest, products_during
from redkey_properties.subjects.text import TextModel
from redkey_spec.claims import text
from redkey_spec.claims.text import Item
from redkey_spec.evidence import Evidence, Text
from redkey_spec.inputs import Floats
from redkey_spec.precision import ALLOWANCE, PRECISIONS, Precision
from redkey_spec.relations import Relation, Same
from redkey_spec.texts import PARAGRAPHS, QUESTIONS, spelt

Batch = tuple[Item, ...]

_SHOWN, _ENTRIES = 4, 4  # texts of a batch, and numbers of an answer


class TextCaller(Caller[TextModel]):
    def item(self, words: str, turn: int = 0) -> Item:
        """For a model of pairs, with a question: by turns before the words, and after them."""
        if not self.subject.pairs:
            return words
        question = QUESTIONS[turn % len(QUESTIONS)]
        return (words, question) if turn % 4 == 3 else (question, words)

    @cached_property
    def usual(self) -> Batch:
        """Short and ordinary. Of pairs, some belong together and some do not."""
        sentences = (" ".join(paragraph.split()[:12]) for paragraph in PARAGRAPHS[:6])
        return tuple(self.item(words, turn % 3) for turn, words in enumerate(sentences))

    def returned(self, batch: Sequence[Item]) -> Any:
        return frameworks.unwrap(self.trial.call("predict", list(batch)), frameworks.ANSWERS)

    def raw(self, batch: Sequence[Item]) -> Floats:
        """[B,D]"""
        try:
            returned = self.returned(batch)
        except Stop as stop:
            raise Stop(stop.finding.plus(_listed(batch))) from None
        if isinstance(returned, list | tuple):  # perhaps of tensors
            returned = [frameworks.as_numbers(row) for row in returned]
        answers = frameworks.as_numbers(returned)
        what = f"a {type(returned).__name__}" if answers is None else answers
        require(text.output(what, len(batch)), self, batch)
        return np.asarray(answers, np.float64).reshape(len(batch), -1)

    def run(self, batch: Sequence[Item]) -> Floats:
        """Answers that are fit to compare."""
        answers = self.raw(batch)
        require(text.of_one_width(answers.shape[1], self.first.shape[1]), self, batch)
        require(text.finite(answers), self, batch)
        return answers

    def alone(self, batch: Sequence[Item]) -> Floats:
        known = self.trial.cached(_answers_alone)
        known |= {item: self.run([item])[0] for item in dict.fromkeys(batch) if item not in known}
        return np.stack([known[item] for item in batch])

    @property
    def first(self) -> Floats:
        """Its answers to the usual texts, before any others were asked."""
        return self.trial.cached(_first_look)

    @property
    def precision(self) -> Precision:
        return self.trial.cached(_precision)

    # For the judges.

    def gap(self, one: Floats, other: Floats) -> Floats:
        return Gap(size(self.first))(one, other)

    def rounding(self) -> float:
        """How far answers move from one shape of batch to another, where neither has padding."""
        return self.trial.cached(_rounding)

    @cached_property
    def tolerance(self) -> Noise:
        """Pooling averages rounding out, so a half format's usual floor would hide a lost mask."""
        precision = self.precision
        if precision.coarse and not (precision.weight_bits or precision.shared_scales):
            precision = replace(precision, floor=ALLOWANCE * precision.rounding)
        return one_text(Noise.sampled(precision, self.rounding))

    def noise(self, case: Any, relation: Relation) -> Noise:
        return self.tolerance

    def place(self, case: Any, relation: Relation, at: Index) -> str:
        return "the answer" + f" to text {at[0]}" * (len(case) > 1)

    def show(self, case: Any, relation: Relation, at: Index) -> Sequence[Evidence]:
        shown = [_listed(case, at[0] if at else 0)] if case else []
        if isinstance(relation, Same):
            sides = {"expected": relation.one[at], "measured": relation.other[at]}
            lines = (f"{name}  {_some(answer)}" for name, answer in sides.items())
            shown.append(Text("\n".join(lines)))
        return shown


def one_text(noise: Noise) -> Noise:
    """A text can't be drawn anew and stay the same case, so a clear gap is a fault at once."""
    return Noise(noise.precision, noise.measure, noise.least, noise.verb, noise.clear, noise.clear)


def _listed(batch: Sequence[Item], about: int = 0) -> Text:
    rows = sorted({*range(min(len(batch), _SHOWN - 1)), about, len(batch) - 1})
    said = (" and ".join(map(spelt, text.parts(batch[row]))) for row in rows)
    names = (f"text {row}" if len(batch) > 1 else "text" for row in rows)
    return Text("\n".join(f"{name:8}  {words}" for name, words in zip(names, said, strict=True)))


def _some(answer: Floats) -> str:
    return "  ".join(f"{x:.5g}" for x in answer[:_ENTRIES]) + "  ..." * (len(answer) > _ENTRIES)


def _answers_alone(trial: Trial[TextModel]) -> dict[Item, Floats]:
    return {}


def _first_look(trial: Trial[TextModel]) -> Floats:
    model = TextCaller(trial)
    model.raw(model.usual[:1])  # a library's very first call may round otherwise
    return model.raw(model.usual)


def _precision(trial: Trial[TextModel]) -> Precision:
    if trial.subject.precision:
        return PRECISIONS[trial.subject.precision]
    model = TextCaller(trial)
    stored = precision_of(frameworks.dtype_name(model.returned(model.usual[:1])), model.first)
    products = products_during(lambda: model.returned(model.usual[:1]))
    return PRECISIONS[coarsest(stored, products.precision)]


def _rounding(trial: Trial[TextModel]) -> float:
    model = TextCaller(trial)
    gaps = [model.gap(model.alone([item]), model.run([item] * 3)).max() for item in model.usual[:3]]
    return max((float(gap) for gap in gaps if gap < model.precision.ceiling), default=0.0)
