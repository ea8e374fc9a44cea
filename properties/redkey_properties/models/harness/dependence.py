"""Judges `Moved`: outputs must depend on a token.

A dependence can be too faint to see. So its absence is a fault only if it lasts over many draws,
and only in a short row or right beside a dependence that is strong.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from redkey_properties.engine.findings import Finding, inconclusive
from redkey_properties.models.harness import noise
from redkey_properties.models.harness.cases import ModelCase, Stream
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_properties.models.harness.search_space import aimed_slots
from redkey_spec.claims import bidirectional, causal, cross
from redkey_spec.inputs import Floats, Mask, ModelInputs
from redkey_spec.relations import Moved

_SHORT = 8  # in a row this short, every token gets a fair part of the attention
_LONG_ROW_DRAWS = 4  # before a long row's unmoved outputs are looked into, which costs far more
# Roundings that make a movement strong. Coarse numbers leave little room above their rounding.
_STRONG, _STRONG_IF_COARSE = 30, 2


@dataclass(frozen=True)
class MissingDependence:
    before: ModelInputs
    after: ModelInputs
    row: int
    slot: int  # of the output that stayed
    key: int | None  # of the token that changed; None if all but the output's own did
    beside: int | None = None  # in a long row, the neighbour of `key` that does move it


@dataclass(frozen=True)
class DependenceTester:
    runner: ModelCaller
    in_source: bool = False  # whether the changed tokens are the source's

    def relation(self, case: ModelCase, key: int) -> Moved:
        """What the spec says of the token in one slot, for this kind of attention."""
        runner, inputs = self.runner, self.runner.build_inputs(case)
        others = runner.others(inputs, runner.generator(Stream.KEY, case.draw, key))
        if self.in_source:
            return cross.whole_source(inputs, others, key)
        one_way = causal.prefix if case.prefix else causal.reads_past
        rule = one_way if runner.causal else bidirectional.both_sides
        moved = rule(inputs, others, key, runner.model.window, runner.model.chunk)
        return moved._replace(watched=moved.watched & (key >= self.first_key))

    def check(
        self, case: ModelCase, report: Callable[[MissingDependence], Finding]
    ) -> Finding | None:
        runner = self.runner
        short = max(case.length, case.source) <= _SHORT
        keys = aimed_slots(runner, case, self.first_key, self.keys(case) - 1)
        one_way = runner.causal and not self.in_source
        if one_way:  # the first token has the most outputs to reach
            keys.sort(key=lambda key: key != self.first_key)
        if case.prefix:  # and the prefix's last token has the farthest to go back
            keys.sort(key=lambda key: key != case.prefix - 1)
        outputs, doubt = self._outputs(case), None
        affordable = runner.rounds(case, least=1 if one_way else 2)
        for key in keys if case.every_slot else keys[:affordable]:
            relation = self.relation(case, key)
            unmoved, known = relation.watched, outputs
            for draw in range(runner.patience if short else _LONG_ROW_DRAWS):
                if not unmoved.any():
                    break
                if draw:
                    relation, known = self.relation(case.redrawn(draw), key), None
                moved = self._gaps(relation, known)
                unmoved = noise.unmoved(runner, moved, unmoved)
            if not unmoved.any():
                continue
            cells = sorted(np.argwhere(unmoved).tolist(), key=lambda cell: -abs(cell[1] - key))
            if missing := (self._in_short_row if short else self._in_long_row)(case, key, cells):
                return report(missing)
            if doubt:  # doubts cost calls, which the other cases need too
                break
            doubt = inconclusive(
                f"Changing {self.name(key)} did not move output {cells[0][1]}. At this range, in "
                f"{runner.precision.name}, its influence may only be too faint to see."
            )
        return doubt

    def moved(self, case: ModelCase, key: int) -> Floats:
        """How far each output [B,T] moves when the token in one slot changes."""
        return self._gaps(self.relation(case, key), None)

    def boundary(self, case: ModelCase, slot: int, key: int) -> MissingDependence | None:
        """If an output does not depend on this token: the nearest one that it depends on."""
        if self.moved(case, key)[0, slot] > self._threshold:
            return None
        return next(self._boundaries(case, 0, slot, key), None)

    def influence(self, case: ModelCase, row: int = 0) -> Floats:
        """How far each output of a row moves for each of its tokens, noise aside: [T,keys]."""
        outputs = self._outputs(case)
        relations = (self.relation(case, key) for key in range(self.keys(case)))
        moved = np.stack([self._gaps(relation, outputs)[row] for relation in relations], axis=1)
        return np.where(moved > self._threshold, moved, 0)

    def keys(self, case: ModelCase) -> int:
        return case.source if self.in_source else case.length

    @property
    def first_key(self) -> int:
        return 0 if self.in_source else self.runner.first_free

    def real_keys(self, inputs: ModelInputs) -> Mask:
        """Neither padding nor a fixed start."""
        if self.in_source:
            return inputs.source_keep
        return inputs.keep & (inputs.slots >= self.first_key)

    def name(self, key: int) -> str:
        return f"source token {key}" if self.in_source else f"token {key}"

    @property
    def _threshold(self) -> float:
        return noise.threshold(self.runner)

    @property
    def _strong(self) -> float:
        precision = self.runner.precision
        roundings = _STRONG_IF_COARSE if precision.coarse else _STRONG
        return max(roundings * precision.rounding, 4 * self._threshold)

    def _outputs(self, case: ModelCase) -> Floats | None:
        """The unchanged outputs, unless they can only be compared within one batch."""
        runner = self.runner
        return None if runner.precision.shared_scales else runner.run(runner.build_inputs(case))

    def _gaps(self, relation: Moved, outputs: Floats | None) -> Floats:
        if outputs is None:
            return self.runner.gap(*self.runner.run_both(relation.before, relation.after))
        return self.runner.gap(outputs, self.runner.run(relation.after))

    def _in_short_row(
        self, case: ModelCase, key: int, cells: list[list[int]]
    ) -> MissingDependence | None:
        """Coarse numbers can lose a faint effect, but not the only one or one among strong ones."""
        (row, slot), (before, after, *_) = cells[0], self.relation(case, key)
        free = before.keep[row, self.first_key :]
        two_tokens = max(free.sum(), before.source_keep[row].sum()) <= 2
        plain = replace(case, rows=1, padding="none", optional=(), documents=1, prefix=0)
        sure = not self.runner.precision.coarse or (
            (two_tokens or self._others_are_strong(case, row) or self._others_are_strong(plain, 0))
            and self._is_only_drift(case, key, row, slot)
        )
        return MissingDependence(before, after, row, slot, key) if sure else None

    def _others_are_strong(self, case: ModelCase, row: int) -> bool:
        influence = self.influence(case, row)
        if not self.in_source:
            np.fill_diagonal(influence, 0)
        return bool(influence.max() > self._strong)

    def _is_only_drift(self, case: ModelCase, key: int, row: int, slot: int) -> bool:
        """Whether the change moves an output no more than calling twice does, which is often 0."""
        if not self._threshold:
            return True
        runner, changed, repeated = self.runner, 0.0, 0.0
        for draw in range(runner.patience // 2):
            before, after, *_ = self.relation(case.redrawn(draw), key)
            changed += runner.gap(*runner.run_both(before, after))[row, slot]
            repeated += runner.gap(*runner.run_both(before, before))[row, slot]
        return bool(changed <= 1.5 * repeated)

    def _in_long_row(
        self, case: ModelCase, key: int, cells: list[list[int]]
    ) -> MissingDependence | None:
        """The farthest output may open a block, and so show no boundary where the next one does."""
        spread = dict.fromkeys((0, 1, len(cells) - 1))
        for row, slot in (cells[index] for index in spread if index < len(cells)):
            for missing in self._boundaries(case, row, slot, key):
                # The boundary of a declared window is no fault.
                if missing.key is not None and self.relation(case, missing.key).watched[row, slot]:
                    return missing
        return self._cut_off(case, *cells[0])

    def _boundaries(
        self, case: ModelCase, row: int, slot: int, key: int
    ) -> Iterator[MissingDependence]:
        """Adjacent tokens, on the way to `key`: one always moves an output, and one never."""

        def moves(key: int, draws: range) -> list[float]:
            return [float(self.moved(case.redrawn(draw), key)[row, slot]) for draw in draws]

        def matters(key: int) -> bool:
            return moves(key, range(1))[0] > self._threshold

        real = np.flatnonzero(self.real_keys(self.runner.build_inputs(case))[row]).tolist()
        own = None if self.in_source else slot
        starts = dict.fromkeys([real[0], real[-1]] if own is None else [own, real[0], real[-1]])
        for near in filter(matters, (start for start in starts if start != key)):
            far = key
            while abs(far - near) > 1:
                middle = (near + far) // 2
                near, far = (middle, far) if matters(middle) else (near, middle)
            if near == own:  # which moves its output by the residual path: that proves nothing
                continue
            draws = range(1, 1 + self.runner.patience // 4)
            strong = np.median(moves(near, draws[:3])) > self._strong
            if strong and min(moves(near, draws)) > self._threshold >= max(moves(far, draws)):
                before, after, *_ = self.relation(case, far)
                yield MissingDependence(before, after, row, slot, far, near)

    def _cut_off(self, case: ModelCase, row: int, slot: int) -> MissingDependence | None:
        """An output that no other token moves, though in a short row they matter a lot."""
        runner = self.runner
        for draw in range(runner.patience // 4):
            before = runner.build_inputs(case.redrawn(draw))
            rng = runner.generator(Stream.KEY, case.draw, draw)
            if self.in_source:
                after = runner.vary(before, rng, source=before.source_keep)
            else:
                after = runner.vary(before, rng, ids=before.keep & (before.slots != slot))
            if runner.gap(*runner.run_both(before, after))[row, slot] > self._threshold:
                return None
        if not self._others_are_strong(runner.small_case(4), 0):
            return None
        return MissingDependence(before, after, row, slot, None)
