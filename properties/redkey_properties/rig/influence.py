"""Tests that a change is felt wherever it must be.

Influence that is allowed can still be too faint to see. So silence is a fault only if it lasts
over many draws, and only in a short row or right beside an influence that is strong.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from redkey_properties.findings import Finding, inconclusive
from redkey_properties.rig import noise
from redkey_properties.rig.plans import aimed_slots
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Floats, Inputs, Mask, Scene
from redkey_spec import visibility

_SHORT = 8  # in a row this short, every token gets a fair part of the attention


@dataclass(frozen=True)
class Silence:
    scene: Scene
    before: Inputs
    after: Inputs
    row: int
    slot: int  # of the output that stayed
    key: int | None  # of the token that changed; None if all but the output's own did
    beside: int | None  # in a long row, the neighbour of `key` that is heard


@dataclass(frozen=True)
class Listener:
    rig: Rig
    field: str = "ids"  # or "source": where the changes are made

    def must_feel(self, inputs: Inputs, key: int) -> Mask:
        """The outputs [B,T] that the token in one slot must move."""
        if self.field == "source":
            return inputs.keep
        model, slots = self.rig.model, np.arange(inputs.ids.shape[1])
        rule = visibility.reads(
            slots, key, causal=self.rig.causal, prefix=inputs.prefix, window=model.window
        )
        chunk = visibility.same_chunk(inputs.positions, inputs.positions[:, [key]], model.chunk)
        return np.asarray(rule & chunk & (inputs.documents == inputs.documents[:, [key]]))

    def test(self, scene: Scene, report: Callable[[Silence], Finding]) -> Finding | None:
        rig, inputs = self.rig, self.rig.stage(scene)
        real = self._real(inputs)
        short = max(scene.length, scene.source) <= _SHORT
        keys = aimed_slots(rig, scene, 0, real.shape[1] - 1)
        one_way = rig.causal and self.field == "ids"
        if one_way:  # the first token has the most outputs to reach
            keys.sort(key=bool)
        if scene.prefix:  # and the prefix's last token has the farthest to go back
            keys.sort(key=lambda key: key != scene.prefix - 1)
        outputs = None if rig.precision.shared_scales else rig.run(inputs)
        doubt = None
        for key in keys[: rig.rounds(scene, least=1 if one_way else 2)]:
            silent = self.must_feel(inputs, key) & inputs.keep & real[:, [key]]
            for draw in range(rig.patience if short else 4):
                if silent.any():
                    moved = self.moved(scene.redrawn(draw), key, None if draw else outputs)
                    silent = noise.unmoved(rig, moved, silent)
            if not silent.any():
                continue
            cells = sorted(np.argwhere(silent).tolist(), key=lambda cell: -abs(cell[1] - key))
            if silence := (self._in_short_row if short else self._in_long_row)(scene, key, cells):
                return report(silence)
            if doubt:  # doubts cost calls, which the other scenes need too
                break
            doubt = inconclusive(
                f"Output {cells[0][1]} did not feel {self.name(key)}. At this range, in "
                f"{rig.precision.name}, its influence may only be too faint to see."
            )
        return doubt

    def moved(self, scene: Scene, key: int, outputs: Floats | None = None) -> Floats:
        """How far each output [B,T] moves when the token in one slot changes."""
        before, after = self._changed(scene, key)
        if outputs is None:
            return self.rig.gap(*self.rig.run_both(before, after))
        return self.rig.gap(outputs, self.rig.run(after))

    def edge(self, scene: Scene, slot: int, key: int) -> Silence | None:
        """Where an output's hearing ends sharply, on the way to a token that it does not hear."""
        if self.moved(scene, key)[0, slot] > self._quiet:
            return None
        return next(self._edges(scene, 0, slot, key), None)

    def influence(self, scene: Scene, row: int = 0) -> Floats:
        """How far each output of a row moves for each of its tokens, noise aside: [T,keys]."""
        rig, inputs = self.rig, self.rig.stage(scene)
        outputs = None if rig.precision.shared_scales else rig.run(inputs)
        keys = range(self._real(inputs).shape[1])
        moved = np.stack([self.moved(scene, key, outputs)[row] for key in keys], axis=1)
        return np.where(moved > self._quiet, moved, 0)

    def name(self, key: int) -> str:
        return f"source token {key}" if self.field == "source" else f"token {key}"

    @property
    def _quiet(self) -> float:
        return noise.quiet(self.rig)

    @property
    def _loud(self) -> float:
        precision = self.rig.precision
        return max(precision.rounding * (2 if precision.coarse else 30), 4 * self._quiet)

    def _real(self, inputs: Inputs) -> Mask:
        return inputs.source_keep if self.field == "source" else inputs.keep

    def _changed(self, scene: Scene, key: int) -> tuple[Inputs, Inputs]:
        inputs = self.rig.stage(scene)
        real = self._real(inputs)
        marked = {self.field: real & (np.arange(real.shape[1]) == key)}
        return inputs, self.rig.vary(inputs, self.rig.generator(4, scene.draw, key), **marked)

    def _in_short_row(self, scene: Scene, key: int, cells: list[list[int]]) -> Silence | None:
        """Coarse numbers can lose a faint effect, but not the only one or one among strong ones."""
        rig, (row, slot) = self.rig, cells[0]
        inputs = rig.stage(scene)
        two_tokens = max(inputs.keep[row].sum(), inputs.source_keep[row].sum()) <= 2
        plain = replace(scene, rows=1, padding="none", optional=(), documents=1, prefix=0)
        sure = not rig.precision.coarse or (
            (two_tokens or self._others_are_loud(scene, row) or self._others_are_loud(plain, 0))
            and self._is_only_drift(scene, key, row, slot)
        )
        return Silence(scene, *self._changed(scene, key), row, slot, key, None) if sure else None

    def _others_are_loud(self, scene: Scene, row: int) -> bool:
        influence = self.influence(scene, row)
        if self.field == "ids":
            np.fill_diagonal(influence, 0)
        return bool(influence.max() > self._loud)

    def _is_only_drift(self, scene: Scene, key: int, row: int, slot: int) -> bool:
        """Whether the change moves an output no more than calling twice does, which is often 0."""
        if not self._quiet:
            return True
        rig, changed, repeated = self.rig, 0.0, 0.0
        for draw in range(rig.patience // 2):
            before, after = self._changed(scene.redrawn(draw), key)
            changed += rig.gap(*rig.run_both(before, after))[row, slot]
            repeated += rig.gap(*rig.run_both(before, before))[row, slot]
        return bool(changed <= 1.5 * repeated)

    def _in_long_row(self, scene: Scene, key: int, cells: list[list[int]]) -> Silence | None:
        """The farthest output may open a block, and so show no edge where its neighbour does."""
        spread = dict.fromkeys((0, 1, len(cells) - 1))
        chosen = [cells[index] for index in spread if index < len(cells)]
        for row, slot in chosen:
            for edge in self._edges(scene, row, slot, key):
                # The edge of a declared window is no fault.
                if edge.key is not None and self.must_feel(edge.before, edge.key)[row, slot]:
                    return edge
        return self._cut_off(scene, *cells[0])

    def _edges(self, scene: Scene, row: int, slot: int, key: int) -> Iterator[Silence]:
        """Adjacent tokens that one output hears always and never, if its hearing ends that way."""

        def moves(key: int, draws: range) -> list[float]:
            return [float(self.moved(scene.redrawn(draw), key)[row, slot]) for draw in draws]

        def heard(key: int) -> bool:
            return moves(key, range(1))[0] > self._quiet

        real = np.flatnonzero(self._real(self.rig.stage(scene))[row]).tolist()
        own = slot if self.field == "ids" else None
        starts = dict.fromkeys([real[0], real[-1]] if own is None else [own, real[0], real[-1]])
        for near in filter(heard, (start for start in starts if start != key)):
            far = key
            while abs(far - near) > 1:
                middle = (near + far) // 2
                near, far = (middle, far) if heard(middle) else (near, middle)
            # An output always hears its own token, by the residual path: that proves nothing.
            if near == own:
                continue
            draws = range(1, 1 + self.rig.patience // 4)
            loud = np.median(moves(near, draws[:3])) > self._loud
            if loud and min(moves(near, draws)) > self._quiet >= max(moves(far, draws)):
                yield Silence(scene, *self._changed(scene, far), row, slot, far, near)

    def _cut_off(self, scene: Scene, row: int, slot: int) -> Silence | None:
        """An output that no other token moves, though in a short row they matter a lot."""
        rig = self.rig
        for draw in range(rig.patience // 4):
            before = rig.stage(scene.redrawn(draw))
            others = self._real(before).copy()
            if self.field == "ids":
                others[:, slot] = False
            after = rig.vary(before, rig.generator(4, scene.draw, draw), **{self.field: others})
            if rig.gap(*rig.run_both(before, after))[row, slot] > self._quiet:
                return None
        if not self._others_are_loud(rig.small_scene(4), 0):
            return None
        return Silence(scene, before, after, row, slot, None, None)
