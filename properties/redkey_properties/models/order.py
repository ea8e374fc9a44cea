"""Probes for the signals that attention lacks by itself: order, positions and segments."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

import numpy as np

from redkey_properties.engine.findings import Finding, failed, inconclusive, variant
from redkey_properties.engine.registry import named, probe
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness import noise
from redkey_properties.models.harness.cases import ModelCase, Stream
from redkey_properties.models.harness.counterexample import find_counterexample
from redkey_properties.models.harness.evidence import show
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_properties.models.harness.positions import order_at_distance
from redkey_properties.models.harness.search_space import (
    SearchSpace,
    aimed_slots,
    every_path,
    one_row_if_rows_mix,
)
from redkey_spec.claims import positions, segments
from redkey_spec.evidence import Rows
from redkey_spec.inputs import Floats, ModelInputs
from redkey_spec.relations import Moved
from redkey_spec.subjects.models import Decoder, Encoder, Model

_SHORT = 8  # tokens: in a longer row, one swap may be too small a part of what an output reads
_CLEAR = 1000  # roundings: beside swaps with such an effect, one without any is no faint one
_ROWS = 8  # in each of the draws that must all show exactly no effect
# A float32 product may round a row otherwise for its place in the matrix. Over a coarse format's
# rounding, `_TIPPED` is the share of outputs in which that tips some number by a whole step.
_BY_PLACE, _TIPPED = 16 * 2**-24, 1000 * 2**-24
# `order_at_distance` is at most 1 without positions, and 2 to 20 with relative ones.
_MASK_ALONE, _DISTANCES = 1.2, 1.4


def _swap(runner: ModelCaller, case: ModelCase, in_source: bool, slot: int) -> Moved:
    """The rule, on inputs whose tokens at `slot` and after it differ."""
    inputs = runner.build_inputs(case)
    tokens = inputs.source if in_source else inputs.ids
    tokens[:, slot + 1], inputs.segments[:] = tokens[:, slot], 0
    second, rng = np.arange(tokens.shape[1]) == slot + 1, runner.generator(Stream.SWAP)
    inputs = runner.vary(inputs, rng, *((False, second) if in_source else (second, False)))
    return positions.order(inputs, slot, runner.causal, in_source)


def _rounding(runner: ModelCaller) -> float:
    """How far a swap may move outputs only by changing the order of sums."""
    if runner.precision.coarse:
        return 2 * runner.precision.rounding
    return max(16 * runner.precision.rounding, 4 * noise.cross_shape_noise(runner))


def _effect(runner: ModelCaller, case: ModelCase, in_source: bool, slot: int, draws: int) -> float:
    """The effect of a swap, in the first draw that shows anything."""
    for draw in range(draws):
        effect = float(runner.movement(_swap(runner, case.redrawn(draw), in_source, slot)).max())
        # Measuring the rounding costs calls, which a gross effect does not need.
        if effect > 4 * runner.precision.ceiling or effect > _rounding(runner):
            return effect
    return 0.0


def _twins(runner: ModelCaller, case: ModelCase) -> list[int]:
    """Slots whose output equals the next one's if their tokens do: they may share a position."""
    inputs, slots = runner.build_inputs(case), np.arange(case.length)
    twins = []
    for first in (0, 1):
        doubled = inputs.ids[:, (slots + first) // 2]
        outputs = runner.run(replace(inputs, ids=doubled, segments=inputs.segments * 0))
        apart = runner.gap(outputs[:, :-1], outputs[:, 1:]).max(axis=0)  # [T-1]
        twins += [slot for slot in range(first, len(apart), 2) if apart[slot] <= _rounding(runner)]
    return twins


def _any_effect(runner: ModelCaller, gaps: Callable[[int], Floats]) -> bool:
    """Even a faint effect tips the rounding of more rows than the order of sums does.

    `gaps(draw)` has one gap for each of `_ROWS` rows.
    """
    draws = runner.patience // 2
    tipped = _TIPPED / runner.precision.rounding if runner.precision.coarse else 0
    counts = accumulate((gaps(draw) > _BY_PLACE).sum() for draw in range(draws))
    return any(count > tipped * draws * _ROWS for count in counts)


def _ignores_order(runner: ModelCaller, case: ModelCase, in_source: bool) -> Finding | None:
    length = case.source if in_source else case.length
    # Far away, a decoder's outputs show too little of one swap.
    first = 0 if in_source else runner.first_free
    if length < first + 3 or (length > _SHORT and runner.causal):
        return None
    last = length - (3 if runner.causal and not in_source else 2)
    slots = aimed_slots(runner, case, first, last)[: max(runner.rounds(case) // 4, 2)]
    if length > _SHORT and not in_source:
        slots += _twins(runner, case)[:1]
    effects = {slot: _effect(runner, case, in_source, slot, draws=2) for slot in slots}
    slot = min(effects, key=effects.__getitem__)
    faint_everywhere = length > _SHORT and max(effects.values()) < _CLEAR * _rounding(runner)
    if (
        effects[slot]
        or faint_everywhere
        or _effect(runner, case, in_source, slot, runner.patience // 2)
    ):
        return None

    swap = f"Swapping {'source tokens' if in_source else 'tokens'} {slot} and {slot + 1}"

    def moves(draw: int) -> Floats:
        drawn = replace(case, rows=_ROWS).redrawn(draw)
        return np.asarray(runner.movement(_swap(runner, drawn, in_source, slot)).max(axis=1))

    if runner.precision.coarse and _any_effect(runner, moves):
        return inconclusive(f"{swap} had no effect beyond {runner.precision.name} rounding.")
    before, after, *_ = _swap(runner, case, in_source, slot)
    outcome = "moved no later output" if runner.causal else "only swapped their outputs"
    return _order_blind(runner, f"{swap} {outcome}.", show(before, after))


def _order_blind(runner: ModelCaller, message: str, shown: Rows) -> Finding:
    advice = (
        f"An untrained model's positions can be lost in {runner.precision.name} rounding. "
        "If a float32 copy passes, that is what happened."
    )
    return failed(message, shown, notes=[advice] if runner.precision.coarse else [])


def _copies_are_alike(runner: ModelCaller) -> Finding | None:
    """An encoder without positions gives two copies of a token one output, in any precision."""
    # Where each token has few in reach, the ends of a longer row tell if it reads them all alike.
    length = min(2 * _SHORT, runner.full_attention) if runner.full_attention > 2 else 2 * _SHORT
    case = runner.small_case(length, rows=_ROWS)
    if case.length < 4:  # the two ends would be mirror images
        return None

    def with_copy(draw: int) -> ModelInputs:
        inputs = runner.build_inputs(case.redrawn(draw))
        inputs.ids[:, -1], inputs.segments[:] = inputs.ids[:, 0], 0
        return inputs

    def apart(draw: int) -> Floats:
        outputs = runner.run(with_copy(draw))
        return runner.gap(outputs[:, 0], outputs[:, -1])

    if _any_effect(runner, apart):
        return None
    message = "The encoder gives one output for a token at the start of a row and at its end."
    return _order_blind(runner, message, show(with_copy(0).part([0]), marked=(0, case.length - 1)))


@probe(positions.order, Model)
def order_matters(trial: Trial[Model]) -> Finding:
    runner = ModelCaller(trial)
    encoder = ModelCaller(trial, "encode") if "encode" in runner.model.extras else runner
    if runner.full_attention < runner.first_free + 3:
        doubt = inconclusive("A swap tells nothing unless three tokens are in reach.")
        return doubt if encoder.causal else _copies_are_alike(encoder) or doubt
    if runner.precision.coarse and not encoder.causal and (blind := _copies_are_alike(encoder)):
        return blind

    def test(case: ModelCase) -> Finding | None:
        of_ids = _ignores_order(runner, case, in_source=False)
        return of_ids or _ignores_order(runner, case, in_source=True)

    # Outputs beyond the chunk rightly ignore a swap.
    up_to = runner.model.chunk or runner.model.max_length
    up_to = min(up_to, _SHORT) if runner.causal else up_to
    space = SearchSpace(shortest=min(4, up_to), up_to=up_to, try_longest=not runner.causal)
    return find_counterexample(runner, one_row_if_rows_mix(runner, space), test)


def _uses_positions(runner: ModelCaller, case: ModelCase, row: int, slot: int) -> bool:
    case = replace(case, optional=("positions",))
    gap = 1 if case.length < runner.model.max_length else -1  # without room, they close up
    draws = (runner.build_inputs(case.redrawn(draw)) for draw in range(runner.patience // 4))
    moves = (runner.movement(positions.given(inputs, row, slot, gap)) for inputs in draws)
    return any(not noise.unmoved(runner, moved.max()) for moved in moves)


def _any_gap_is_used(runner: ModelCaller) -> Finding:
    def test(case: ModelCase) -> Finding | None:
        row = aimed_slots(runner, case, 0, case.rows - 1)[0]
        slot = int(runner.generator(Stream.SLOTS, case.layout).integers(1, case.length))
        if _uses_positions(runner, case, row, slot):
            return None
        message = f"A gap in the positions of row {row}, before token {slot}, moved no output."
        if runner.precision.coarse:
            return inconclusive(f"{message} In {runner.precision.name} it may be lost in rounding.")
        return failed(message, show(runner.build_inputs(case), marked=(slot,), about=row))

    up_to = max(min(_SHORT, runner.full_attention), 2)
    space = SearchSpace(shortest=min(4, up_to), up_to=up_to, budget_weight=0.2)
    return find_counterexample(runner, space, test)


@probe(positions.given, Model, needs=named("forward", "positions"))
def positions_used(trial: Trial[Model]) -> Finding:
    runner = ModelCaller(trial)
    case = runner.small_case(min(4, max(runner.model.max_length - 1, 2)), rows=2)
    # One row's positions must not serve both.
    used = [_uses_positions(runner, case, row, case.length // 2) for row in (0, 1)]
    if all(used):
        return _any_gap_is_used(runner)
    inputs = runner.build_inputs(replace(case, optional=("positions",)))
    ignored = f"A gap in the positions of a row, before token {case.length // 2}, moved no output."
    same = runner.run(replace(inputs, ids=inputs.ids[:, [0] * case.length]))
    if any(used) or not noise.tolerated(runner, runner.gap(same[:, 1:], same[:, :1]).max()):
        return failed(ignored, show(inputs))
    return _knows_distances(runner, failed(ignored, show(inputs)))


def _knows_distances(runner: ModelCaller, ignored: Finding) -> Finding:
    """It has no absolute positions. It has relative ones if it tells order other than by a mask."""
    if not runner.causal:  # an encoder has no other way to tell order
        left = np.inf if runner.trial.verdict(positions.order).held else None
    else:
        left = order_at_distance(runner)
    if left is not None and left > _DISTANCES:
        return variant("distance_by_slot", "A gap in the positions moved no output.")
    if left is not None and left < _MASK_ALONE:
        return ignored.plus(note="It shows no sign of positions: only its causal mask tells order.")
    return inconclusive(f"{ignored.message} Whether it knows distances by itself can't be told.")


@probe(segments.matter, Encoder, Decoder, needs=named("forward", "segments"))
def segments_matter(trial: Trial[Model]) -> Finding:
    runner = ModelCaller(trial)

    def test(case: ModelCase) -> Finding | None:
        inputs = runner.build_inputs(replace(case, optional=(*case.optional, "segments")))
        affordable = max(runner.rounds(case) // 2, 1)
        for slot in aimed_slots(runner, case, 1, case.length - 1)[:affordable]:
            relation = segments.matter(inputs, slot)
            unmoved = noise.unmoved(runner, runner.movement(relation), relation.watched)[:, slot]
            if unmoved.any():
                token = f"Token {slot} of row {unmoved.argmax()}"
                message = f"{token} gives one output in either segment."
                return failed(message, show(inputs, marked=(slot,)))
        return None

    space = every_path(runner, SearchSpace(shortest=2, budget_weight=0.5))
    return find_counterexample(runner, space, test)
