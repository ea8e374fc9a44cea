"""Attention sees a set. Positions are what make it a text."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from redkey_properties.engine.findings import Finding, inconclusive, variant
from redkey_properties.engine.judges.moved import movement
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds, named
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness import noise
from redkey_properties.models.harness.caller import SHORT, ModelCaller
from redkey_properties.models.harness.case import ModelCase, Stream
from redkey_properties.models.harness.cases import model_cases, only_examples
from redkey_properties.models.harness.examples import far_positions
from redkey_properties.models.harness.positions import knows_distances
from redkey_properties.subjects.models import Encoder, Model, Writer
from redkey_spec.claims import positions
from redkey_spec.relations import Different, Moved

_CLEAR = 1000  # roundings: beside swaps with such an effect, one without any is no faint one
_ROWS = 8  # in each of the draws that must show no effect


def _swaps(model: ModelCaller, case: ModelCase, in_source: bool) -> list[int]:
    """The slots whose token is swapped with the next."""
    length, first = (case.source, 0) if in_source else (case.length, model.first_free)
    # Far away, a decoder's outputs show too little of one swap.
    if length < first + 3 or (length > SHORT and model.causal):
        return []
    last = length - (3 if model.causal and not in_source else 2)
    slots = model.aimed(case, first, last)[: max(model.rounds(case) // 4, 2)]
    return slots + (_twins(model, case)[:1] if length > SHORT and not in_source else [])


def _twins(model: ModelCaller, case: ModelCase) -> list[int]:
    """Slots whose output equals the next one's if their tokens do: they may share a position."""
    inputs, twins = model.inputs(replace(case, draw=0, tokens=None)).in_one_segment(), []
    for first in (0, 1):
        outputs = model.run(replace(inputs, ids=inputs.ids[:, (inputs.slots + first) // 2]))
        gaps = model.gap(outputs[:, :-1], outputs[:, 1:]).max(axis=0)  # [T-1]
        alike = model.is_faint(gaps, reordered=True)
        twins += [slot for slot in range(first, len(alike), 2) if alike[slot]]
    return twins


def _swapped(model: ModelCaller, case: ModelCase, slot: int, in_source: bool) -> Moved:
    """The rule, on inputs whose tokens at `slot` and after it differ."""
    inputs, others = model.draw(case)
    own, other = (each.source if in_source else each.ids for each in (inputs, others))
    own[:, slot + 1] = other[:, slot]
    return positions.order(inputs.in_one_segment(), slot, model.causal, in_source)


def _lost_in_rounding(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding | None:
    before, after = failure.relation.before, failure.relation.after
    in_source = bool((before.source != after.source).any())
    slot = int((before.source != after.source if in_source else before.ids != after.ids).argmax())
    draws = [
        replace(case, rows=_ROWS if model.precision.coarse else case.rows, alphabet=0).redrawn(n)
        for n in range(model.draws // 2)
    ]
    effects = (
        movement(model, _swapped(model, each, slot, in_source)).max(axis=1) for each in draws
    )
    if max(case.length, case.source) > SHORT:
        swaps = (_swapped(model, case, each, in_source) for each in _swaps(model, case, in_source))
        clear = _CLEAR * noise.of_reordering(model).bound
        if all(movement(model, swap).max() < clear for swap in swaps):
            return None
    if not model.precision.coarse:
        are_faint = all(model.is_faint(each, reordered=True).all() for each in effects)
        return failure if are_faint else None
    tipped = np.concatenate(list(effects)) > noise.of_sums(model).bound
    if tipped.mean() <= noise.tipping_chance(model, case.length):
        return _in_a_coarse_format(model, case, failure)
    return inconclusive(
        f"{failure.relation.change} had no effect beyond {model.precision.name} rounding."
    )


def _in_a_coarse_format(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
    advice = (
        f"An untrained model's positions can be lost in {model.precision.name} rounding. "
        "If a float32 copy passes, that is what happened."
    )
    return failure.plus(note=advice) if model.precision.coarse else failure


def _where_a_swap_shows(model: ModelCaller) -> int:
    """The longest row. Outputs beyond a chunk rightly ignore a swap."""
    if model.full_attention < model.first_free + 3:
        return 0
    longest = model.subject.chunk or model.subject.max_length
    return min(longest, SHORT) if model.causal else longest


@holds(positions.order, Encoder, Writer, unless=_lost_in_rounding)
@given(
    model_cases(
        shortest=lambda model: min(4, _where_a_swap_shows(model) or 4),
        longest=_where_a_swap_shows,
        to_the_limit="always",
        of_the_weights=True,
    )
)
def order(model: ModelCaller, case: ModelCase) -> Iterator[Moved]:
    for in_source in False, True:
        for slot in _swaps(model, case, in_source):
            yield _swapped(model, case, slot, in_source)


def _its_encoder(trial: Trial[Model]) -> ModelCaller:
    function = "encode" if "encode" in trial.subject.extras else "forward"
    return ModelCaller(trial, function, rounding=noise.of_sums)


def where_a_swap_is_too_little(model: ModelCaller) -> list[ModelCase]:
    """In a coarse format, or where each token has few others in reach."""
    reach = model.full_attention
    case = model.small_case(min(2 * SHORT, reach) if reach > 2 else 2 * SHORT, rows=model.draws)
    is_needed = not model.causal and (model.precision.coarse or reach < 3)
    return [case] if is_needed and case.length >= 4 else []  # or its ends would be mirror images


@holds(positions.order, Encoder, Writer, if_broken=_in_a_coarse_format)
@given(only_examples(through=_its_encoder), examples=[where_a_swap_is_too_little])
def tells_copies_apart(model: ModelCaller, case: ModelCase) -> Iterator[Different]:
    inputs, tipped = model.inputs(case).in_one_segment(), noise.tipping_chance(model, case.length)
    yield positions.tells_copies_apart(model.run, inputs, tipped)


def _gap_before(model: ModelCaller, case: ModelCase, row: int, slot: int) -> Moved:
    inputs = model.inputs(replace(case, optional=(*case.optional, "positions")))
    gap = 1 if case.length < model.subject.max_length else -1  # without room, they close up
    return positions.given(inputs, row, slot, gap)


def two_rows(model: ModelCaller) -> list[ModelCase]:
    """One row's positions must not serve both."""
    return [replace(model.small_case(4, rows=2), every_slot=True)]


def far_away(model: ModelCaller) -> list[ModelCase]:
    """Positions in a coarse format can't tell far neighbours apart."""
    length = min(4, _in_full_reach(model))
    far = [replace(case, length=length) for case in far_positions(model)[-1:]]
    # Only a gap that shows nearby can be lost by being far. Some models use none but a row's first.
    near = (_gap_before(model, replace(case, start=1), 0, length // 2) for case in far)
    return far if any(movement(model, gap).any() for gap in near) else []


def _by_slots_alone(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
    """A model may ignore them if it has no absolute positions, and still knows distances."""
    (case,) = two_rows(model)
    gaps = (
        _gap_before(model, case.redrawn(n), row, case.length // 2)
        for row in (0, 1)
        for n in range(4)
    )
    inputs = model.inputs(replace(case, optional=("positions",)))
    same = model.run(inputs.holding(inputs.ids[:, :1], slice(None)))
    if not all(model.is_faint(movement(model, gap)).all() for gap in gaps):
        doubt = f"{failure.message} In {model.precision.name} it may be lost in rounding."
        is_faint = model.precision.coarse and failure.relation.watched[0].any()
        return inconclusive(doubt) if is_faint else failure
    if not model.agree(same[:, 1:], same[:, :1]):
        return failure
    # An encoder has no other way to tell order.
    knows = (
        knows_distances(model)
        if model.causal
        else model.trial.verdict(positions.order).held or None
    )
    if knows is None:
        return inconclusive(
            f"{failure.message} Whether it knows distances by itself can't be told."
        )
    if knows:
        return variant("distance_by_slot", "A gap in the positions moved no output.")
    return failure.plus(note="It shows no sign of positions: only its causal mask tells order.")


def _in_full_reach(model: ModelCaller) -> int:
    return max(min(SHORT, model.full_attention), 2)


@holds(positions.given, Model, needs=named("forward", "positions"), if_broken=_by_slots_alone)
@given(
    model_cases(
        shortest=lambda model: min(4, _in_full_reach(model)), longest=_in_full_reach, weight=0.2
    ),
    examples=[two_rows, far_away],
)
def given_positions(model: ModelCaller, case: ModelCase) -> Iterator[Moved]:
    slot = int(model.generator(Stream.SLOTS, case.layout).integers(1, case.length))
    for row in range(case.rows) if case.every_slot else model.rows(case)[:1]:
        yield _gap_before(model, case, row, case.length // 2 if case.every_slot else slot)
