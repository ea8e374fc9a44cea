"""A model that computes its own loss, held against its own logits."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from redkey_properties.data.clm import shift_found
from redkey_properties.data.loss_sample import one_number
from redkey_properties.data.runner import try_cases
from redkey_properties.engine.findings import (
    Finding,
    Stop,
    failed,
    inconclusive,
    passed,
    skipped,
    variant,
)
from redkey_properties.engine.registry import probe
from redkey_properties.engine.slips import Mend, call_of, lambda_for, naming_slips
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.evidence import show
from redkey_properties.models.harness.writing import declared_with_start
from redkey_properties.subjects.models import Decoder, Encoder, EncoderDecoder, Model
from redkey_spec.claims import loss, span
from redkey_spec.evidence import Rows
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, ModelInputs
from redkey_spec.tokens import ahead


class _Case(NamedTuple):
    rows: int
    length: int
    unscored: int  # labels at the end of the first row
    draw: int  # seeds the tokens


class _Agreement(NamedTuple):
    telling: bool  # whether a wrong shift would have shown
    added: float  # the auxiliary loss, if the two agree only with it


_PLANNED = _Case(1, 8, 0, 0), _Case(3, 8, 0, 0), _Case(3, 8, 3, 3)
_SUM_ROUNDING = 1e-4  # of a loss in float32, beyond what the logits' own precision allows


def _mends(trial: Trial[Model]) -> Iterator[Mend]:
    """For a loss that comes in a tuple, of which it is the only number."""
    runner, model = ModelCaller(trial), trial.subject
    with suppress(Stop):
        returned = _call_loss(runner, *_example(runner, _PLANNED[1]))
        items = enumerate(returned if isinstance(returned, tuple) else ())
        numbers = [at for at, item in items if getattr(item, "ndim", 1) == 0 or type(item) is float]
        if len(numbers) == 1:
            wrapper = lambda_for(
                model,
                "loss",
                call_of(model, "loss").then(f"%[{numbers[0]}]", itemgetter(numbers[0])),
            )
            yield Mend("loss", ("returns the loss in a tuple",), wrapper)


def _gives_numbers(trial: Trial[Model]) -> Finding:
    """The proof of a mend. Whether the loss is the right one is for the next run to say."""
    runner = ModelCaller(trial)
    for case in _PLANNED:
        _own_loss(runner, *_example(runner, case))
    return passed("")


@probe(loss.own_logits, Encoder, Decoder, EncoderDecoder, needs=declared_with_start("loss"))
@naming_slips(_mends, proof=_gives_numbers)
def own_logits(trial: Trial[Model]) -> Finding:
    runner, model = ModelCaller(trial), trial.subject
    if runner.profile.width < model.vocab_size:
        if not np.isfinite(value := _own_loss(runner, *_example(runner, _PLANNED[-1]))):
            return failed(f"The model's loss is {value}.")
        return skipped("Let `forward` return logits.")
    agreements: list[_Agreement] = []

    def test(case: _Case) -> None:
        agreements.append(_compare(runner, *_example(runner, case)))

    planned = _PLANNED if runner.small or trial.options.profile != "quick" else _PLANNED[-1:]
    rows, longest = (4, 24) if runner.small else (2, 8)
    sizes = st.integers(1, rows), st.integers(4, longest), st.integers(0, 6), st.integers(0, 999)
    cases = st.tuples(*sizes).map(lambda drawn: _Case(*drawn))
    examples = trial.effort(3, 8, 200) if runner.small else trial.effort(1, 1, 40)
    held = f"Held on {sum(case.rows for case in planned)} rows, with and without unscored labels."
    finding = try_cases(trial, cases, planned, test, held, examples)
    if not finding.verdict.held:
        return finding
    telling = any(agreement.telling for agreement in agreements)
    if not telling and not _compare(runner, *_favourites(runner)).telling:
        return inconclusive("The logits are so flat that a wrong shift would give this loss too.")
    if added := max((agreement.added for agreement in agreements), key=abs):
        message = f"It is the cross-entropy plus the model's auxiliary loss, of up to {added:.3g}."
        return variant("auxiliary_loss", f"{message} {finding.message}")
    return finding


def _as_given(model: Model, labels: Ids) -> Ids:
    return np.where(labels == UNSCORED, model.ignore_label, labels)


def _call_loss(runner: ModelCaller, inputs: ModelInputs, labels: Ids) -> Any:
    theirs = _as_given(runner.subject, labels)
    if runner.has_source:
        return runner.call("loss", inputs, inputs.source, theirs, keep=inputs.source_keep)
    return runner.call("loss", inputs, inputs.ids, theirs)


def _own_loss(runner: ModelCaller, inputs: ModelInputs, labels: Ids) -> float:
    return one_number(_call_loss(runner, inputs, labels))


def _auxiliary_loss(runner: ModelCaller, inputs: ModelInputs) -> float:
    """It is not shown the labels, so it can't make up for a wrong use of them."""
    if runner.subject.auxiliary_loss is None:
        return 0
    given = (inputs.source, inputs.ids) if runner.has_source else (inputs.ids,)
    return one_number(runner.call("auxiliary_loss", inputs, *given))


def _compare(runner: ModelCaller, inputs: ModelInputs, labels: Ids) -> _Agreement:
    """Stop the probe if the loss is wrong."""
    shifts, logits = runner.subject.shifts, runner.raw(inputs)
    value, expected, *_ = loss.own_logits(_own_loss(runner, inputs, labels), logits, labels, shifts)
    tolerance = (_SUM_ROUNDING + 4 * runner.precision.rounding) * (abs(expected) + 1)
    added = 0 if abs(value - expected) <= tolerance else _auxiliary_loss(runner, inputs)
    tolerance += runner.precision.rounding * abs(added)
    length, rest = labels.shape[1], value - added
    others = {
        steps: loss.own_logits(value, logits, ahead(labels, steps, length), False).other
        for steps in set(range(min(3, length))) - {shifts}
    }
    if np.isfinite(added) and abs(rest - expected) <= tolerance:
        telling = all(abs(other - expected) > 2 * tolerance for other in others.values())
        return _Agreement(telling, added)
    theirs = _as_given(runner.subject, labels)
    fitting = [steps for steps, other in others.items() if abs(rest - other) <= tolerance]
    beside = f" Its auxiliary loss of {added:.6g} is not the difference." if added else ""
    raise Stop(
        failed(
            f"The model's loss is {value:.6g}, but the cross-entropy of its logits is "
            f"{expected:.6g}.{beside}",
            show(inputs),
            Rows({f"labels[{index}]": row for index, row in enumerate(theirs.tolist())}),
            notes=[_shift_advice(runner.subject, fitting)],
        )
    )


def _shift_advice(model: Model, fitting: list[int]) -> str:
    """`fitting` are the other shifts that would give the model's loss."""
    if isinstance(model, Decoder) and 0 in fitting:
        return (
            f"{shift_found(0, None)} If your batches shift them, as nanoGPT's do, declare "
            "shifts=False. If not, the model learns to copy its input."
        )
    if isinstance(model, Decoder) and 1 in fitting:
        return f"{shift_found(1, model.shifts)} Shifted batches would be shifted twice."
    return shift_found(fitting[0], None) if len(fitting) == 1 else ""


def _favourites(runner: ModelCaller) -> tuple[ModelInputs, Ids]:
    """Labels that each position favours more than the others do: a wrong shift costs the most."""
    model, ordinary = runner.subject, runner.trial.ordinary_ids
    inputs, labels = _example(runner, _PLANNED[1])
    shifts = model.shifts
    logits = runner.raw(inputs)[..., ordinary]  # [B,T,V]
    for slot in range(labels.shape[1] - shifts):
        lead = np.nan_to_num(logits[:, slot] - logits.mean(axis=1), nan=-np.inf)  # [B,V]
        labels[:, slot + shifts] = ordinary[lead.argmax(axis=1)]
        if runner.has_source:  # the labels are the decoder's input too
            inputs = _teacher_forced(model, inputs, labels)
            logits = runner.raw(inputs)[..., ordinary]
    return inputs, labels


def _teacher_forced(model: Model, inputs: ModelInputs, labels: Ids) -> ModelInputs:
    if not isinstance(model, EncoderDecoder):
        return inputs
    assert model.start_id is not None
    # Only labels that are unscored themselves come after the padding.
    shifted = span.teacher_forced(labels, model.start_id)
    return replace(inputs, ids=np.where(shifted == UNSCORED, model.pad_id or 0, shifted))


def _example(runner: ModelCaller, case: _Case) -> tuple[ModelInputs, Ids]:
    inputs = runner.inputs(runner.small_case(case.length, case.rows, case.draw))
    inputs = replace(inputs, segments=0 * inputs.segments)  # `loss` is told of no segments
    labels = inputs.ids.copy()
    if isinstance(runner.subject, Decoder) and not runner.subject.shifts:  # they come shifted
        labels = np.roll(labels, -1, axis=1)
    if runner.first_free:  # the start token is no label
        labels[:, 0] = inputs.source[:, 0]
    labels[0, max(labels.shape[1] - case.unscored, 2) :] = UNSCORED
    return _teacher_forced(runner.subject, inputs, labels), labels
