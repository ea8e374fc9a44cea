"""Padding lets rows of different lengths share a batch. It must change nothing else."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from redkey_properties.engine.diagnose import Cause, because
from redkey_properties.engine.findings import Finding, Stop, inconclusive
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds, named
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase, Stream
from redkey_properties.models.harness.cases import calling, model_cases
from redkey_properties.models.harness.examples import wide_padded_batches
from redkey_properties.subjects.models import EncoderDecoder, Model
from redkey_spec.claims import bidirectional, causal, cross, padding
from redkey_spec.inputs import Floats, ModelInputs
from redkey_spec.relations import Exact, Same, Unmoved

NO_KEY = Cause("mask.empty_row", "a padded query has no key, so its softmax is 0/0", None)


def _takes_a_mask(subject: Model) -> str:
    argument = "source_keep" if isinstance(subject, EncoderDecoder) else "keep"
    return "" if subject.accepts("forward", "keep") else named("forward", argument)(subject)


def _knows_padding(subject: Model) -> str:
    return "" if subject.knows_padding else _takes_a_mask(subject)


def each_side(model: ModelCaller) -> list[ModelCase]:
    """The left is where it breaks, and a large model's budget might not reach that side."""
    return [replace(model.small_case(5, rows=3), padding=side) for side in model.sides]


def _of_a_query_without_keys(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
    """Only left padding before a causal mask leaves one."""
    if model.causal and case.padding == "left" and "right" in model.sides:
        with suppress(Stop):
            model.run(model.inputs(replace(case, padding="right", tokens=None)))
            return because(failure, NO_KEY)
    return failure


@holds(padding.finite, Model, needs=_knows_padding, if_broken=_of_a_query_without_keys)
@given(model_cases(padded="always", weight=0.5), examples=[each_side])
def finite(model: ModelCaller, case: ModelCase) -> Iterator[Exact]:
    inputs = model.inputs(case)
    yield padding.finite(model.raw(inputs), model.profile.banned, inputs.keep)


_UNREAD: dict[str, Any] = {
    "padded": "always",
    "prefixed": "also",
    "weight": 1.6,
    "to_the_limit": "if small",
}


def _reads_only_its_mask(subject: Model) -> str:
    if subject.IS_POOLED and subject.pad_id is not None:
        return "It has a pad id, by which it may find where a row ends."
    return _takes_a_mask(subject)


def _may_go_by_the_ids(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
    advice = "If it finds a row's end by the ids of its padding, declare `pad_id=`."
    return failure.plus(note=advice * model.subject.IS_POOLED)


@holds(padding.unread, Model, needs=_reads_only_its_mask, if_broken=_may_go_by_the_ids)
@given(model_cases(**_UNREAD), examples=[wide_padded_batches])
def unread(model: ModelCaller, case: ModelCase) -> Iterator[Unmoved]:
    # Neither side holds the pad id: a model may count positions by it, as RoBERTa does.
    inputs, others = model.draw(case)
    inputs = inputs.changed(others, ~inputs.keep, ~inputs.source_keep)
    yield padding.unread(inputs, model.others(inputs, model.generator(Stream.KEY, case.draw)))


def _encodes_with_a_mask(subject: Model) -> str:
    return "" if subject.extras.get("encode") else "Let `encode` take a mask."


# The same again, of an encoder-decoder's encoder.
holds(
    padding.unread,
    EncoderDecoder,
    needs=_encodes_with_a_mask,
    if_broken=lambda model, case, failure: failure.plus(note="This is in `encode`."),
    if_held=lambda model, held: replace(held, message="It held in `encode` too."),
)(replace(unread, cases=model_cases(through=calling("encode"), **_UNREAD)))


def _of_the_amount(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
    # A token that goes unread only under padding is the padding's fault too. Otherwise it is not.
    for claim in bidirectional.both_sides, causal.reads_past, cross.whole_source:
        smallest = model.trial.finding(claim).smallest or ModelCase(0)
        apart = failure.smallest and not failure.smallest.may_trigger(smallest)
        if model.trial.has_failed(claim) and smallest.padding == "none" and not apart:
            return inconclusive(f"It rests on {claim.id}, which failed.")
    if model.trial.verdict(padding.unread).held:
        note = "What the padding holds is not read, so it is its amount that counts."
        failure = failure.plus(note=note)
    if case.padding != "right" and not model.accepts("positions"):
        note = "With absolute positions, left padding needs a `positions` argument."
        failure = failure.plus(note=note)
    return failure


@holds(padding.alone, Model, needs=_knows_padding, if_broken=_of_the_amount)
@given(model_cases(padded="always", weight=2.5))
def alone(model: ModelCaller, case: ModelCase) -> Iterator[Same]:
    inputs = model.inputs(case)

    def forward(rows: ModelInputs) -> Floats:
        """By turns, a row alone gets none of the arguments that padding called for."""
        plain = rows is not inputs and case.layout % 2 and not model.accepts("positions")
        return model.run(replace(rows, optional=case.optional) if plain else rows)

    yield from padding.alone(forward, inputs, model.rows(case, alone=True))
