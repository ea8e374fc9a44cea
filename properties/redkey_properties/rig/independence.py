"""Tests that a change is not felt where it must not be.

At one shape most models are exact, so any movement at all is suspect. But a faint leak and a
change of rounding can be equally small. They differ in kind: a leak pushes an output the same way
whatever surrounds the changed tokens, and rounding pushes it anywhere.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from redkey_properties.findings import Finding, failed, inconclusive
from redkey_properties.rig import noise
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Floats, Inputs, Mask
from redkey_spec.evidence import Rows

_CONTEXTS = 120
_SURE = 6.0  # pushes of random sign reach this z-score with a probability of about 1e-8


@dataclass(frozen=True)
class Leak:
    before: Inputs
    after: Inputs
    row: int
    slot: int  # of the output that moved
    moved: float
    noise: float

    @property
    def output(self) -> str:
        return f"output {self.slot}" + (f" of row {self.row}" if len(self.before.ids) > 1 else "")

    @property
    def rows(self) -> Rows:
        return self.before.show(self.after, about=self.row)

    @property
    def amount(self) -> str:
        return f"by {self.moved:.1e} (noise: {self.noise:.0g})"


def unfelt(
    rig: Rig,
    before: Inputs,
    changes: Iterable[tuple[Inputs, Mask]],
    report: Callable[[Leak], Finding],
) -> Finding | None:
    """Each change is other inputs of the same shape, and the outputs [B,T] that must stay."""
    outputs = doubt = None
    for after, watched in changes:
        if not watched.any():
            continue
        if outputs is None or rig.precision.shared_scales:
            outputs, changed = rig.run_both(before, after)
        else:
            changed = rig.run(after)
        moved = rig.gap(outputs, changed) * watched  # [B,T]
        if not moved.any():
            continue
        row, slot = divmod(int(moved.argmax()), moved.shape[1])
        leak = Leak(before, after, row, slot, float(moved.max()), noise.jitter(rig))
        real = _is_real(rig, leak, moved)
        if real and (drift := rig.gap(*rig.run_both(before, before)).max()) > leak.moved / 2:
            message = f"Outputs that must not move did, by {drift:.1e}, on the same input twice."
            too_far = drift > rig.precision.ceiling
            return failed(message, before.show()) if too_far else inconclusive(message)
        if real:
            return report(leak)
        if real is None:
            doubt = inconclusive(
                f"An output that should not move did, {leak.amount}, but not consistently: "
                f"in {rig.precision.name} that may be rounding."
            )
    return doubt


def _is_real(rig: Rig, leak: Leak, moved: Floats) -> bool | None:
    """True for a leak, False for rounding, None if it can't be told."""
    precision = rig.precision
    known = max(leak.noise, rig.rounding)
    if known and leak.moved <= min(max(8 * known, 32 * precision.rounding), precision.floor):
        rig.rounding = rig.rounding or leak.moved
        return False
    large = leak.moved > precision.ceiling
    if large and not known and moved[moved > 0].min() > precision.floor:
        return True

    consistent, sizes, contexts = _replay(rig, leak, moved)
    # One large move alone may be a near tie in a router, tipped by rounding.
    often_large = (sizes > precision.ceiling).sum() >= 3 and not (precision.coarse and known)
    # Near ties are rare, so a move beyond rounding in most contexts is a leak in any direction.
    usually_beyond = np.quantile(sizes, 0.25) > precision.floor and precision.coarse
    if consistent or often_large or usually_beyond:
        return True
    if contexts < 16 and not large:  # too few to tell; a longer input will
        return False
    # Coarse rounding blurs the pushes, so it takes several replays to put movement down to that.
    rig.replays += 1
    if not large and rig.replays > 5 * precision.coarse:
        rig.rounding = leak.moved
    unexplained = (large or not leak.noise) if precision.coarse else (large and not known)
    return None if unexplained else False


def _replay(rig: Rig, leak: Leak, moved: Floats) -> tuple[bool, Floats, int]:
    """Make the same change among other tokens, and watch the outputs that moved most.

    Returns whether they are pushed one way, how far one moved each time, and how many counted.
    """
    rng = rig.generator(3)
    largest = np.argsort(-moved, axis=None)[: min(np.count_nonzero(moved), 32)]
    rows, slots = np.unravel_index(largest, moved.shape)
    seen: set[tuple[int, ...]] = set()
    direction = np.zeros((len(rows), rig.gauge.width))
    agreements: list[float] = []
    sizes: list[float] = []
    for attempt in range(_CONTEXTS):
        before, after = _in_new_context(rig, rng, leak)
        one, other = (outputs[rows, slots] for outputs in rig.run_both(before, after))  # [cells,D]
        sizes.append(float(rig.gap(one[0], other[0])))
        # Among the same tokens an output rounds the same way again, which is no new evidence.
        pasts = [
            (r, s, *before.ids[r, max(s - 3, 0) : s + 1]) for r, s in zip(rows, slots, strict=True)
        ]
        push = _unit((other - one) * np.array([[past not in seen] for past in pasts], np.float64))
        seen.update(pasts)
        if push.any():
            agreements.append(float((push * _unit(direction)).sum()))
            direction += push
        score = sum(agreements) / (np.linalg.norm(agreements) or 1)
        if score >= _SURE:
            return True, np.array(sizes), len(agreements)
        hopeless = attempt >= 19 and score < 0.3 * attempt**0.5
        large = sum(size > rig.precision.ceiling for size in sizes)
        if hopeless or (large >= 3 and not rig.precision.coarse):
            break
    return False, np.array(sizes), len(agreements)


def _unit(vectors: Floats) -> Floats:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.where(lengths, lengths, 1))


def _in_new_context(rig: Rig, rng: np.random.Generator, leak: Leak) -> tuple[Inputs, Inputs]:
    before, after = leak.before, leak.after
    ids, source = rig.tokens(rng, before.ids.shape), rig.tokens(rng, before.source.shape)
    free = before.keep & (before.ids == after.ids)
    free_source = before.source_keep & (before.source == after.source)

    def refilled(inputs: Inputs) -> Inputs:
        return replace(
            inputs,
            ids=np.where(free, ids, inputs.ids),
            source=np.where(free_source, source, inputs.source),
        )

    return refilled(before), refilled(after)
