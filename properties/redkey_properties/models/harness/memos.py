"""Inputs that a memo would mistake for each other, if its key is only a part of the input."""

from dataclasses import replace

from redkey_properties.engine.diagnose import Cause
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase
from redkey_spec.inputs import Floats, Forward, ModelInputs

BY_IDS = Cause("memo.no_mask", "a memo whose key has the ids but not the mask", None)
BY_START = Cause("memo.by_start", "a memo whose key has only the first row or tokens", None)


def a_padded_batch(model: ModelCaller) -> list[ModelCase]:
    told = model.accepts("keep") or model.accepts("source_keep")
    cases = [replace(model.small_case(5, rows=3), padding=side) for side in model.paddings[:1]]
    return [case for case in cases if told and 3 * model.cost(case) <= model.budget.share]


def met_unpadded(
    model: ModelCaller, case: ModelCase, run: Forward
) -> tuple[ModelInputs, Floats] | None:
    """Padded ids that have just been passed as all real tokens, and the outputs that are due.

    A memo can't be wiped, so those come from other ids in the padding. None if the padding is read.
    """
    inputs, in_source = model.inputs(case), model.has_source and model.accepts("source_keep")

    def repadded() -> ModelInputs:
        pads = False if in_source else ~inputs.keep
        return model.vary(inputs, model.trial.rng, pads, ~inputs.source_keep)

    due, met = run(repadded()), repadded()
    if model.gap(due, run(repadded())).max() > model.precision.floor / 100:
        return None
    unpadded = model.inputs(replace(case, padding="none", optional=inputs.optional))
    run(unpadded.changed(met, ids=not in_source, source=in_source))
    return met, due


def two_long_prompts(model: ModelCaller) -> list[ModelCase]:
    case = model.small_case(min(35, model.budget.longest), rows=2)
    case = replace(case, source=case.length * model.has_source)
    return [case] if case.length >= 4 and 2 * model.cost(case) <= model.budget.share else []


def begins_alike(model: ModelCaller, inputs: ModelInputs, others: ModelInputs) -> ModelInputs:
    """Only the second half of the last row differs, apart from its last token."""
    ending = ~inputs.keep
    ending[-1, len(inputs.slots) // 2 : -1] = True
    return inputs.changed(others, *((False, ending) if model.has_source else (ending, False)))
