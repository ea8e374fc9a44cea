"""Telling a dependence that is absent from one that is only too faint to see.

An effect is absent only where it should have shown: in a short row, or right beside one that is
strong. These functions are for a property's `unless`.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from redkey_properties.engine.findings import Finding, inconclusive
from redkey_properties.models.harness.caller import SHORT, ModelCaller
from redkey_properties.models.harness.case import ModelCase, Stream
from redkey_properties.models.harness.evidence import show
from redkey_properties.models.harness.influence import Influence
from redkey_spec import visibility
from redkey_spec.relations import Moved

# Roundings that make a movement strong. Coarse numbers leave little room above their rounding.
_STRONG, _STRONG_IF_COARSE = 30, 2
_DECLARE = "If that is meant, declare a sliding `window=`, or blocks as `chunk=`."


def too_faint(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding:
    influence, key = _changed(model, failure.relation)
    if max(case.length, case.source) <= SHORT:
        found = failure if _should_show(influence, case, key, *failure.at[0]) else None
    else:
        found = _in_a_long_row(influence, case, key, failure)
    return found or inconclusive(
        f"Changing {influence.name(key)} did not move output {failure.at[0][1]}. At this range, "
        f"in {model.precision.name}, its influence may only be too faint to see."
    )


def not_one_short(model: ModelCaller, case: ModelCase, failure: Finding) -> Finding | None:
    """So far away, only a reach that ends just where a narrower window's would is telling."""
    (influence, key), (row, slot) = _changed(model, failure.relation), failure.at[0]
    window, layers = model.subject.window or 0, model.subject.layers or 0
    near, far = next(_boundaries(influence, case, row, slot, key), (slot, slot))
    if near == slot or abs(slot - near) != visibility.reach(window - 1, layers):
        return None
    return _at_a_boundary(influence, case, failure, (row, slot), near, far)


def _changed(model: ModelCaller, moved: Moved) -> tuple[Influence, int]:
    """Where the one token that a relation changes is."""
    in_source = (moved.before.source != moved.after.source).any(axis=0)
    in_ids = (moved.before.ids != moved.after.ids).any(axis=0)
    key = (in_source if in_source.any() else in_ids).argmax()
    return Influence(model, bool(in_source.any())), int(key)


def _should_show(influence: Influence, case: ModelCase, key: int, row: int, slot: int) -> bool:
    """Coarse numbers can lose a faint effect, but not the only one or one among strong ones."""
    if not influence.model.precision.coarse:
        return True
    inputs = influence.model.inputs(case)
    tokens = max(inputs.keep[row, influence.first_key :].sum(), inputs.source_keep[row].sum())
    plain = replace(case, rows=1, padding="none", optional=(), documents=1, prefix=0)
    return (
        tokens <= 2
        or _others_are_strong(influence, case, row)
        or _others_are_strong(influence, plain)
    ) and _is_only_drift(influence, case, key, row, slot)


def _strong(influence: Influence) -> float:
    precision = influence.model.precision
    roundings = _STRONG_IF_COARSE if precision.coarse else _STRONG
    return max(roundings * precision.rounding, 4 * influence.threshold)


def _others_are_strong(influence: Influence, case: ModelCase, row: int = 0) -> bool:
    moved = influence.of_each(case, row)
    if not influence.in_source:
        np.fill_diagonal(moved, 0)
    return bool(moved.max() > _strong(influence))


def _is_only_drift(influence: Influence, case: ModelCase, key: int, row: int, slot: int) -> bool:
    """Whether the change moves an output no more than calling twice does, which is often 0."""
    if not influence.threshold:
        return True
    model, changed, repeated = influence.model, 0.0, 0.0
    for draw in range(model.draws // 2):
        before, after, *_ = influence.relation(case.redrawn(draw), key)
        changed += model.gap(*model.run_both(before, after))[row, slot]
        repeated += model.gap(*model.run_both(before, before))[row, slot]
    return bool(changed <= 1.5 * repeated)


def _in_a_long_row(
    influence: Influence, case: ModelCase, key: int, failure: Finding
) -> Finding | None:
    """The farthest output may open a block, and so show no boundary where the next one does."""
    advice = "" if influence.in_source or influence.model.subject.window else _DECLARE
    for row, slot in dict.fromkeys([*failure.at[:2], failure.at[-1]]):
        for near, far in _boundaries(influence, case, row, slot, key):
            if influence.relation(case, far).watched[row, slot]:  # and not a declared window's
                found = _at_a_boundary(influence, case, failure, (row, slot), near, far)
                return found.plus(note=advice)
    if not _is_cut_off(influence, case, *failure.at[0]):
        return None
    return failure.plus(note=f"No other token moves it either. {advice}".rstrip())


def _at_a_boundary(
    influence: Influence,
    case: ModelCase,
    failure: Finding,
    at: tuple[int, int],
    near: int,
    far: int,
) -> Finding:
    moved = influence.relation(case, far)
    return replace(
        failure,
        message=f"{moved.change} never moved {influence.model.place(case, moved, at)}.",
        notes=(f"Changing {influence.name(near)} always does: it reads no further.",),
        evidence=(show(moved.before, moved.after, about=at[0]),),
    )


def _boundaries(
    influence: Influence, case: ModelCase, row: int, slot: int, key: int
) -> Iterator[tuple[int, int]]:
    """Adjacent tokens, on the way to `key`: one always moves an output, and one never."""
    model, threshold = influence.model, influence.threshold

    def moves(key: int, draws: range) -> list[float]:
        return [float(influence.moved(case.redrawn(draw), key)[row, slot]) for draw in draws]

    def matters(key: int) -> bool:
        return moves(key, range(1))[0] > threshold

    real = np.flatnonzero(influence.real_keys(model.inputs(case))[row]).tolist()
    own = None if influence.in_source else slot
    starts = dict.fromkeys([real[0], real[-1]] if own is None else [own, real[0], real[-1]])
    for near in filter(matters, (start for start in starts if start != key)):
        far = key
        while abs(far - near) > 1:
            middle = (near + far) // 2
            near, far = (middle, far) if matters(middle) else (near, middle)
        if near == own:  # which moves its output by the residual path: that proves nothing
            continue
        draws = range(1, 1 + model.draws // 4)
        strong = np.median(moves(near, draws[:3])) > _strong(influence)
        if strong and min(moves(near, draws)) > threshold >= max(moves(far, draws)):
            yield near, far


def _is_cut_off(influence: Influence, case: ModelCase, row: int, slot: int) -> bool:
    """Whether no other token moves an output, though in a short row they matter a lot."""
    model = influence.model
    for draw in range(model.draws // 4):
        before = model.inputs(case.redrawn(draw))
        rng = model.generator(Stream.KEY, case.draw, draw)
        if influence.in_source:
            after = model.vary(before, rng, source=before.source_keep)
        else:
            after = model.vary(before, rng, ids=before.keep & (before.slots != slot))
        if model.gap(*model.run_both(before, after))[row, slot] > influence.threshold:
            return False
    return _others_are_strong(influence, model.small_case(4))
