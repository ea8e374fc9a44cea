"""A model that computes its own loss, held against its own logits."""

from collections.abc import Iterator

import numpy as np

from redkey_properties.engine.cases import through
from redkey_properties.engine.diagnose import Cause, because
from redkey_properties.engine.findings import Finding, variant
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds
from redkey_properties.losses.harness.caller import read_loss
from redkey_properties.models.harness.own_loss import (
    LabelledCase,
    LabelledCases,
    OwnLossCaller,
    loss_mends,
    with_and_without_unscored,
)
from redkey_properties.models.harness.writing import declared_with_start
from redkey_properties.subjects.models import Decoder, Encoder, Writer
from redkey_spec.claims import loss
from redkey_spec.relations import Exact, Same

# By the steps from a position's logits to the label that they are scored against.
SHIFTS = (
    Cause("loss.not_shifted", "the labels are not shifted", None),
    Cause("loss.shifted", "the labels are shifted once, but shifts=False is declared", None),
    Cause("loss.shifted_twice", "the labels are shifted twice", None),
)
OTHER_SHIFT = Cause("loss.other_shift", "the labels are shifted otherwise than is declared", None)
_FOR_A_DECODER = {
    0: "If your batches shift them, as nanoGPT's do, declare shifts=False. If nothing does, the "
    "model learns to copy its input.",
    1: "Shifted batches would be shifted twice.",
}


def _gives(model: OwnLossCaller, case: LabelledCase, due: float, added: float) -> bool:
    gap = abs(model.own_loss(case) - added - due)
    return bool(np.isfinite(added)) and model.rounding(case, added).explains(gap)


def _by_its_auxiliary_loss(
    model: OwnLossCaller, case: LabelledCase, failure: Finding
) -> Finding | None:
    if not model.gives_logits or not (added := model.auxiliary_loss(case)):
        return failure
    if not _gives(model, case, model.beside_its_logits(case).cross_entropy, added):
        return failure.adding(f"Its auxiliary loss of {added:.6g} is not the difference.")
    model.auxiliary_losses.append(added)
    return None


def _name_the_auxiliary_loss(model: OwnLossCaller, held: Finding) -> Finding:
    if not (added := max(model.auxiliary_losses, key=abs, default=0)):
        return held
    message = f"It is the cross-entropy plus the model's auxiliary loss, of up to {added:.3g}."
    return variant("auxiliary_loss", f"{message} {held.message}")


def _of_another_shift(model: OwnLossCaller, case: LabelledCase, failure: Finding) -> Finding:
    if not model.gives_logits:
        return failure
    added, others = model.auxiliary_loss(case), model.under_other_shifts(case)
    if not (fitting := [steps for steps in others if _gives(model, case, others[steps], added)]):
        return failure
    advice = _FOR_A_DECODER.get(fitting[0], "") if isinstance(model.subject, Decoder) else ""
    return because(failure, OTHER_SHIFT if fitting[1:] else SHIFTS[fitting[0]]).plus(note=advice)


@given(through(OwnLossCaller), examples=[with_and_without_unscored])
def is_one_number(model: OwnLossCaller, case: LabelledCase) -> Iterator[Exact]:
    """The proof of a mend. Whether the loss is the right one is for the next run to say."""
    yield loss.output(read_loss(model.returned(case)))


@holds(
    loss.own_logits,
    Encoder,
    Writer,
    needs=declared_with_start("loss"),
    unless=_by_its_auxiliary_loss,
    if_broken=_of_another_shift,
    if_held=_name_the_auxiliary_loss,
    mends=loss_mends,
    proof=is_one_number,
)
@given(LabelledCases, examples=[with_and_without_unscored])
def own_logits(model: OwnLossCaller, case: LabelledCase) -> Iterator[Same | Exact]:
    if model.gives_logits:
        yield loss.own_logits(model.own_loss(case), model.beside_its_logits(case))
    else:
        yield loss.finite(model.own_loss(case), "on ordinary tokens")
