"""Judges `Unmoved`: outputs must not depend on a change.

At one shape most models are exact, so any movement at all is suspect. But a faint leak and a
change of rounding can be equally small. They differ in kind: a leak pushes an output the same way
whatever surrounds the changed tokens, and rounding pushes it anywhere.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from redkey_properties.engine.findings import Finding, failed, inconclusive
from redkey_properties.models.harness import noise
from redkey_properties.models.harness.cases import Stream
from redkey_properties.models.harness.counterexample import (
    Explain,
    Test,
    find_counterexample,
    with_rounding,
)
from redkey_properties.models.harness.evidence import show
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_properties.models.harness.search_space import SearchSpace
from redkey_spec.evidence import Rows
from redkey_spec.inputs import Floats, ModelInputs
from redkey_spec.relations import Unmoved

_MOST_REPLAYS = 120
_FEWEST_REPLAYS = 16  # fewer tell nothing; a longer input will give more
_GIVE_UP = 19  # replays, after which pushes that hardly agree will not reach _SURE
_OFTEN = 3  # large moves: one alone may be a near tie in a router, tipped by rounding
_COARSE_TRIES = 5  # movements that are replayed before coarse rounding, which blurs them, is blamed
_LAST_BITS = 32  # roundings: what a few layers make of one last bit
_SURE = 6.0  # pushes of random sign reach this z-score with a probability of about 1e-8


@dataclass(frozen=True)
class Leak:
    before: ModelInputs
    after: ModelInputs
    row: int
    slot: int  # of the output that moved
    moved: float
    noise: float

    @property
    def output(self) -> str:
        return f"output {self.slot}" + (f" of row {self.row}" if len(self.before.ids) > 1 else "")

    @property
    def rows(self) -> Rows:
        return show(self.before, self.after, about=self.row)

    @property
    def amount(self) -> str:
        return f"by {self.moved:.1e} (noise: {self.noise:.0g})"


class IndependenceTester:
    """Checks one claim's relations, and learns as it goes how far this model's rounding reaches."""

    def __init__(self, runner: ModelCaller, report: Callable[[Leak], Finding]) -> None:
        self._runner, self._report = runner, report
        self._rounding = 0.0  # the largest movement that was put down to rounding
        self._replays = 0  # how many movements were replayed without proving a leak

    def search(self, space: SearchSpace, test: Test, explain: Explain | None = None) -> Finding:
        finding = find_counterexample(self._runner, space, test, explain)
        return with_rounding(finding, self._rounding)

    def check(self, relations: Iterable[Unmoved]) -> Finding | None:
        """The relations are changes to one and the same batch."""
        runner, outputs, doubt = self._runner, None, None
        for before, after, watched in relations:
            if not watched.any():
                continue
            if outputs is None or runner.precision.shared_scales:
                outputs, changed = runner.run_both(before, after)
            else:
                changed = runner.run(after)
            moved = runner.gap(outputs, changed) * watched  # [B,T]
            if not moved.any():
                continue
            row, slot = divmod(int(moved.argmax()), moved.shape[1])
            usual = noise.same_shape_noise(runner)
            leak = Leak(before, after, row, slot, float(moved.max()), usual)
            real = self._is_real(leak, moved)
            if real:
                return self._drift(leak) or self._report(leak)
            if real is None:
                doubt = inconclusive(
                    f"An output that should not move did, {leak.amount}, but not consistently: "
                    f"in {runner.precision.name} that may be rounding."
                )
        return doubt

    def _drift(self, leak: Leak) -> Finding | None:
        runner = self._runner
        runner = ModelCaller(runner.trial, runner.function, runner.seeded, afresh=True)
        drift = runner.gap(*runner.run_both(leak.before, leak.before)).max()
        if drift <= leak.moved / 2:
            return None
        message = f"Outputs that must not move did, by {drift:.1e}, on the same input twice."
        too_far = drift > runner.precision.ceiling
        return failed(message, show(leak.before)) if too_far else inconclusive(message)

    def _is_real(self, leak: Leak, moved: Floats) -> bool | None:
        """True for a leak, False for rounding, None if it can't be told."""
        precision, known = self._runner.precision, max(leak.noise, self._rounding)
        usual = max(noise.MARGIN * known, _LAST_BITS * precision.rounding)
        if known and leak.moved <= min(usual, precision.floor):
            self._rounding = self._rounding or leak.moved
            return False
        large = leak.moved > precision.ceiling
        if large and not known and moved[moved > 0].min() > precision.floor:
            return True

        consistent, sizes, counted = _replay(self._runner, leak, moved)
        near_ties = precision.coarse and known
        often_large = (sizes > precision.ceiling).sum() >= _OFTEN and not near_ties
        # Near ties are rare, so a move beyond rounding in most replays is a leak in any direction.
        usually_beyond = np.quantile(sizes, 0.25) > precision.floor and precision.coarse
        if consistent or often_large or usually_beyond:
            return True
        if counted < _FEWEST_REPLAYS and not large:
            return False
        self._replays += 1
        if not large and (not precision.coarse or self._replays > _COARSE_TRIES):
            self._rounding = leak.moved
        unexplained = (large or not leak.noise) if precision.coarse else (large and not known)
        return None if unexplained else False


def _replay(runner: ModelCaller, leak: Leak, moved: Floats) -> tuple[bool, Floats, int]:
    """Make the same change among other tokens, and watch the outputs that moved most.

    Returns whether they are pushed one way, how far one moved each time, and how many counted.
    """
    rng = runner.generator(Stream.REPLAY)
    largest = np.argsort(-moved, axis=None)[: min(np.count_nonzero(moved), 32)]
    rows, slots = np.unravel_index(largest, moved.shape)
    seen: set[tuple[int, ...]] = set()
    direction = np.zeros((len(rows), runner.output_profile.width))
    agreements: list[float] = []
    sizes: list[float] = []
    for attempt in range(_MOST_REPLAYS):
        before, after = _among_other_tokens(runner, rng, leak)
        one, other = (both[rows, slots] for both in runner.run_both(before, after))  # [cells,D]
        sizes.append(float(runner.gap(one[0], other[0])))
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
        hopeless = attempt >= _GIVE_UP and score < 0.3 * attempt**0.5
        large = sum(size > runner.precision.ceiling for size in sizes)
        if hopeless or (large >= _OFTEN and not runner.precision.coarse):
            break
    return False, np.array(sizes), len(agreements)


def _unit(vectors: Floats) -> Floats:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.where(lengths, lengths, 1))


def _among_other_tokens(
    runner: ModelCaller, rng: np.random.Generator, leak: Leak
) -> tuple[ModelInputs, ModelInputs]:
    before, after = leak.before, leak.after
    ids, source = runner.tokens(rng, before.ids.shape), runner.tokens(rng, before.source.shape)
    free = before.keep & (before.ids == after.ids)
    free_source = before.source_keep & (before.source == after.source)

    def refilled(inputs: ModelInputs) -> ModelInputs:
        return replace(
            inputs,
            ids=runner.with_start(np.where(free, ids, inputs.ids)),
            source=np.where(free_source, source, inputs.source),
        )

    return refilled(before), refilled(after)
