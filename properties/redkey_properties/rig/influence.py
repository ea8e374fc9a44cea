"""Tests that a change is felt wherever it must be.

Influence that is allowed can still be too faint to see. So silence is a fault only if it lasts
over many draws, and only in a short row or right beside a token that is heard loudly.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from redkey_properties.findings import Finding, inconclusive
from redkey_properties.rig import noise
from redkey_properties.rig.plans import aimed_slots
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Floats, Inputs, Mask, Scene

_SHORT = 8  # in a row this short, every token gets a fair part of the attention


@dataclass(frozen=True)
class Silence:
    scene: Scene
    before: Inputs
    after: Inputs
    row: int
    slot: int  # of the output that stayed
    key: int  # of the token that changed
    beside: int | None  # in a long row, the neighbour of `key` that is heard


@dataclass(frozen=True)
class Listener:
    rig: Rig
    field: str = "ids"  # or "source": where the changes are made

    def test(
        self,
        scene: Scene,
        must_feel: Callable[[Inputs, int], Mask],
        report: Callable[[Silence], Finding],
    ) -> Finding | None:
        """`must_feel` gives the outputs [B,T] that the token in a slot must move."""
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
        for key in keys[: rig.rounds(scene, least=1 if one_way else 2)]:
            silent = must_feel(inputs, key) & inputs.keep & real[:, [key]]
            for draw in range(rig.patience if short else 4):
                if silent.any():
                    moved = self.moved(scene.redrawn(draw), key, None if draw else outputs)
                    silent = noise.unmoved(rig, moved, silent)
            if silent.any() and (short or not rig.doubt):
                return self._judge(scene, key, silent, short, report)
        return None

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
        if not (edge := self._edge(scene, 0, slot, key)):
            return None
        return Silence(scene, *self._changed(scene, edge[1]), 0, slot, edge[1], edge[0])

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

    def _judge(
        self,
        scene: Scene,
        key: int,
        silent: Mask,
        short: bool,
        report: Callable[[Silence], Finding],
    ) -> Finding:
        row, slot = max(np.argwhere(silent).tolist(), key=lambda cell: abs(cell[1] - key))
        beside = None
        if short:
            # Coarse numbers can lose a faint effect, unless the other effects are far from faint.
            sure = not self.rig.precision.coarse or self._others_are_loud(scene, row)
        elif sure := bool(edge := self._edge(scene, row, slot, key)):
            beside, key = edge
        if sure:
            return report(Silence(scene, *self._changed(scene, key), row, slot, key, beside))
        return inconclusive(
            f"Output {slot} did not feel {self.name(key)}. At this range, in "
            f"{self.rig.precision.name}, its influence may only be too faint to see."
        )

    def _others_are_loud(self, scene: Scene, row: int) -> bool:
        influence = self.influence(scene, row)
        if self.field == "ids":
            np.fill_diagonal(influence, 0)
        return bool(influence.max() > self._loud)

    def _edge(self, scene: Scene, row: int, slot: int, key: int) -> tuple[int, ...]:
        """Adjacent tokens that one output hears always and never, if its hearing ends that way."""

        def moves(key: int, draws: range) -> list[float]:
            return [float(self.moved(scene.redrawn(draw), key)[row, slot]) for draw in draws]

        def heard(key: int) -> bool:
            return moves(key, range(1))[0] > self._quiet

        real = np.flatnonzero(self._real(self.rig.stage(scene))[row]).tolist()
        starts = [slot] if self.field == "ids" and slot != key else [real[0], real[-1]]
        near, far = next(filter(heard, starts), None), key
        while near is not None and abs(far - near) > 1:
            middle = (near + far) // 2
            near, far = (middle, far) if heard(middle) else (near, middle)
        # An output always hears its own token, by the residual path: that proves nothing.
        if near is None or (self.field == "ids" and near == slot):
            return ()
        draws = range(1, 1 + self.rig.patience // 4)
        loud = np.median(moves(near, draws[:3])) > self._loud
        sharp = loud and min(moves(near, draws)) > self._quiet >= max(moves(far, draws))
        return (near, far) if sharp else ()
