"""From a text to its answer: steady in any company, and the original's."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from redkey_properties.engine.cases import through
from redkey_properties.engine.diagnose import because, diagnose
from redkey_properties.engine.findings import Finding, inconclusive
from redkey_properties.engine.properties import given, one_case
from redkey_properties.engine.registry import has_an_original, holds
from redkey_properties.subjects.text import TextModel
from redkey_properties.texts.caller import Batch, TextCaller
from redkey_properties.texts.cases import (
    empty_texts,
    long_texts,
    mixed_batches,
    odd_texts,
    own_texts,
    paragraphs,
    text_cases,
    usual_texts,
)
from redkey_properties.texts.pair import TextPair
from redkey_properties.texts.text_causes import (
    OF_A_BATCH,
    beyond_the_cuts,
    likeliest_mistake,
    of_a_departure,
    of_a_limit,
)
from redkey_spec.claims import numerics, text
from redkey_spec.relations import Exact, Same

_ROOM = 2  # bounds, by which the answers to different texts must differ for a pass to mean much


@holds(text.output, TextModel, if_held=lambda _, held: replace(held, message="Held on 6 texts."))
@given(through(TextCaller), examples=[usual_texts, lambda model: [model.usual[:1] * 2]])
def output(model: TextCaller, batch: Batch) -> Iterator[Exact]:
    yield text.of_one_width(model.raw(batch).shape[1], model.first.shape[1])
    yield text.varies(model.first)


@holds(text.finite, TextModel)
@given(text_cases(), examples=[usual_texts, empty_texts, odd_texts, long_texts, own_texts])
def finite(model: TextCaller, batch: Batch) -> Iterator[Exact]:
    yield text.finite(model.raw(batch))


def _in_training_mode(model: TextCaller, batch: Batch, failure: Finding) -> Finding:
    drifts = model.gap(model.run(model.usual), model.run(model.usual)).any()
    return failure.plus(note="It differs from call to call. Is its dropout on?" * bool(drifts))


@holds(text.repeats, TextModel, if_broken=_in_training_mode)
@given(text_cases(), examples=[usual_texts, lambda model: long_texts(model)[:1]])
def repeats(model: TextCaller, batch: Batch) -> Iterator[Same]:
    first, before = model.first, model.run(batch)
    yield text.repeats(first[:1], model.run(model.usual)[:1], "this batch")
    yield text.repeats(before, model.run(batch), "another batch")


def _unless_too_coarse(model: TextCaller, held: Finding) -> Finding:
    unrelated = float(np.median(model.gap(model.first, np.roll(model.first, 1, axis=0))))
    if unrelated > _ROOM * model.tolerance.bound:
        return held
    return inconclusive(
        f"The answers to different texts differ by only {unrelated:.0e}, and {model.tolerance}. "
        "So a fault could hide in that."
    )


@holds(
    text.alone,
    TextModel,
    if_broken=lambda model, batch, failure: diagnose(failure, OF_A_BATCH, (model, batch)),
    if_held=_unless_too_coarse,
)
@given(text_cases(fewest=2), examples=[mixed_batches, lambda model: own_texts(model)[::4]])
def alone(model: TextCaller, batch: Batch) -> Iterator[Same]:
    yield text.alone(model.run(batch), model.alone(batch))


def _of_a_slight_mistake(pair: TextPair, case: None, failure: Finding) -> Finding:
    failure = failure.plus(note=str(pair.quality))
    if pair.limit and pair.quality.loss.low > pair.limit.loss:
        return of_a_departure(pair, pair.usual, replace(failure, notes=()))
    return because(failure, *likeliest_mistake(pair)[2:])


def _say_what_is_lost(pair: TextPair, held: Finding) -> Finding:
    held = replace(held, message="", coverage=str(pair.quality) if pair.is_lossy else "")
    return pair.limit.unless_too_close(pair.quality, held) if pair.limit else held


def _say_how_alike(pair: TextPair, held: Finding) -> Finding:
    alike = f"Answers are at most {held.rounding:.1e} from the original's; {pair.tolerance}."
    return held.adding(alike) if pair.limit else _unless_too_coarse(pair, held.adding(alike))


@holds(
    text.original,
    TextModel,
    needs=has_an_original,
    if_broken=of_a_departure,
    if_held=_say_how_alike,
)
@given(
    text_cases(through=TextPair),
    examples=[usual_texts, paragraphs, empty_texts, odd_texts, long_texts, own_texts],
)
def original(pair: TextPair, batch: Batch) -> Iterator[Same]:
    """What the original refuses is no valid input."""
    rows, originals = pair.originals(batch)
    if rows:
        answers = np.zeros_like(originals)
        run = pair.alone if pair.trial.has_failed(text.alone) else pair.run  # one fault, one alarm
        answers[rows] = run([batch[row] for row in rows])
        yield text.original(answers, originals)


@holds(
    text.original,
    TextModel,
    if_broken=of_a_limit,
    if_held=lambda _, held: replace(held, message=""),
)
@given(through(TextPair), examples=[one_case])
def reads_as_far(pair: TextPair, case: None) -> Iterator[Exact]:
    """Coarse rounding may be as large as what another limit does."""
    if pair.is_lossy:
        yield from (text.same_reach(*moves) for moves in beyond_the_cuts(pair))


@holds(text.original, TextModel, if_broken=_of_a_slight_mistake, if_held=_say_what_is_lost)
@given(through(TextPair), examples=[one_case])
def loses_only_by_rounding(pair: TextPair, case: None) -> Iterator[Exact]:
    if pair.limit:
        yield numerics.quality(
            pair.quality.loss.low, pair.limit.loss, str(pair.quality), pair.limit.keyword
        )
    if pair.is_lossy:
        yield text.nearest(*likeliest_mistake(pair)[:2])
