"""Measuring which tokens move which outputs."""

from dataclasses import dataclass

import numpy as np

from redkey_properties.engine.judges.moved import movement
from redkey_properties.models.harness import noise
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase
from redkey_spec.claims import bidirectional, causal, cross
from redkey_spec.inputs import Floats, Mask, ModelInputs
from redkey_spec.relations import Moved


@dataclass(frozen=True)
class Influence:
    model: ModelCaller
    in_source: bool = False  # whether the changed tokens are the source's

    def relation(self, case: ModelCase, key: int) -> Moved:
        """What the spec says of the token in one slot, for this kind of attention."""
        return self._relation(*self.model.draw(case), key)

    def moved(self, case: ModelCase, key: int) -> Floats:
        """How far each output [B,T] moves when the token in one slot changes."""
        return self._everywhere(self.relation(case, key))

    def of_each(self, case: ModelCase, row: int = 0) -> Floats:
        """How far each output of a row moves for each of its tokens, noise aside: [T,keys]."""
        drawn = self.model.draw(case)
        relations = (self._relation(*drawn, key) for key in range(self.keys(case)))
        moved = np.stack([self._everywhere(relation)[row] for relation in relations], axis=1)
        return np.where(moved > self.threshold, moved, 0)

    def keys(self, case: ModelCase) -> int:
        return case.source if self.in_source else case.length

    @property
    def first_key(self) -> int:
        return 0 if self.in_source else self.model.first_free

    def real_keys(self, inputs: ModelInputs) -> Mask:
        """Neither padding nor a fixed start."""
        if self.in_source:
            return inputs.source_keep
        return inputs.keep & (inputs.slots >= self.first_key)

    def name(self, key: int) -> str:
        return f"source token {key}" if self.in_source else f"token {key}"

    @property
    def threshold(self) -> float:
        return noise.at_one_shape(self.model).bound

    def _relation(self, inputs: ModelInputs, others: ModelInputs, key: int) -> Moved:
        if self.in_source:
            return cross.whole_source(inputs, others, key)
        one_way = causal.prefix if inputs.prefix else causal.reads_past
        rule = one_way if self.model.causal else bidirectional.both_sides
        moved = rule(inputs, others, key, self.model.subject.window, self.model.subject.chunk)
        return moved._replace(watched=moved.watched & (key >= self.first_key))

    def _everywhere(self, relation: Moved) -> Floats:
        return movement(self.model, relation._replace(watched=np.ones_like(relation.watched)))
