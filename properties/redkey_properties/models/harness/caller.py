"""A model as its properties and their judges see it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from math import ceil
from typing import Any

import numpy as np

from redkey_properties.engine.noise import MARGIN, Noise
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness import noise
from redkey_properties.models.harness.calls import ModelCalls
from redkey_properties.models.harness.case import ModelCase, Stream
from redkey_properties.models.harness.stepping import being_written, stepped, writing_sides
from redkey_properties.subjects.models import Model
from redkey_spec.inputs import Floats, Ids, ModelInputs
from redkey_spec.relations import Moved, Relation, Unmoved

SHORT = 8  # tokens: in a row this short, each gets a fair part of the attention
_LONG_ROW_DRAWS = 4  # before a long row's unmoved outputs are looked into, which costs far more
_CASES_IN_A_SHARE = 6  # so that no one case uses up a claim's budget


class ModelCaller(ModelCalls):
    def __init__(
        self,
        trial: Trial[Model],
        function: str = "forward",
        afresh: bool = False,
        rounding: Callable[[ModelCalls], Noise] = noise.across_shapes,
    ) -> None:
        """`function` is `forward`, `encode`, or one that writes and is held against `forward`."""
        self.writer = function if function in ("step", "generate") else ""
        function = "forward" if self.writer else function
        super().__init__(trial, function, noise.needs_seeding(trial, function), afresh)
        self._rounding = rounding

    @cached_property
    def paddings(self) -> tuple[str, ...]:
        """The kinds of padding that all its functions here can be told about."""
        return writing_sides(self, self.writer) if self.writer else self.sides

    def takes(self, argument: str) -> bool:
        return self.accepts(argument) and self.subject.accepts(
            self.writer or self.function, argument
        )

    def inputs(self, case: ModelCase) -> ModelInputs:
        inputs = super().inputs(case)
        return being_written(self, inputs) if self.writer == "step" else inputs

    def draw(self, case: ModelCase) -> tuple[ModelInputs, ModelInputs]:
        """The case's inputs, and the same with another token in every slot."""
        inputs, rng = self.inputs(case), self.generator(Stream.OTHERS, case.layout, case.draw)
        return inputs, self.others(inputs, None if case.tokens else rng)

    def feed(self, inputs: ModelInputs, starts: list[int]) -> Floats:
        """As `run`, through `step`, with a new chunk at each of these slots."""
        return self.cleaned(stepped(self, inputs, starts), inputs)

    def rounds(self, case: ModelCase, least: int = 1) -> int:
        """How many calls of this size one case can afford."""
        allowance = case.effort * self.budget.share / _CASES_IN_A_SHARE
        return max(least, int(allowance / self.cost(case)))

    def aimed(self, case: ModelCase, first: int, last: int) -> list[int]:
        """The numbers from `first` to `last`: the ends, the edges of blocks, and then any other.

        An edge comes with its neighbours, and the end of a row is one.
        """
        powers = range(last.bit_length(), 1, -1)
        edges = [last - 1, last - 2, *(2**power + step for step in (0, 1, -1) for power in powers)]
        edges += range(last // 32 * 32, 0, -32)
        rest = self.generator(Stream.SLOTS, case.layout).permutation(last + 1).tolist()
        return [n for n in dict.fromkeys([last, first, *edges, *rest]) if first <= n <= last]

    def cuts(self, case: ModelCase, first: int = 1) -> Iterator[Ids]:
        """A slot for each row [B,1], call after call: all slots if affordable, else aimed ones."""
        aimed = self.aimed(case, max(first, case.prefix), case.length - 1)
        slots = np.array(list(dict.fromkeys([*case.cuts, *aimed])))
        every = case.every_slot or case.length <= SHORT
        usual = len(case.cuts) or (4 if self.cost(case) < self.budget.share else 1)
        least = ceil(len(slots) / case.rows) if every else usual
        rounds = min(len(slots), self.rounds(case, least))
        for turn in range(rounds):
            yield slots[(turn + rounds * np.arange(case.rows)[:, None]) % len(slots)]

    def keys(self, case: ModelCase, in_source: bool = False) -> list[int]:
        """The slots whose tokens are changed, one at a time."""
        first, count = (0, case.source) if in_source else (self.first_free, case.length)
        keys, one_way = self.aimed(case, first, count - 1), self.causal and not in_source
        if one_way:  # the first token has the most outputs to reach
            keys.sort(key=lambda key: key != first)
        if case.prefix:  # and the prefix's last token has the farthest to go back
            keys.sort(key=lambda key: key != case.prefix - 1)
        return keys if case.every_slot else keys[: self.rounds(case, least=1 if one_way else 2)]

    def rows(self, case: ModelCase, alone: bool = False) -> list[int]:
        """Those to single out, each in a call of the whole batch, or `alone`."""
        affordable = self.rounds(replace(case, rows=1) if alone else case, least=2)
        return self.aimed(case, 0, case.rows - 1)[:affordable]

    # For the judges.

    @cached_property
    def tolerance(self) -> Noise:
        return self._rounding(self)

    def noise(self, case: Any, relation: Relation) -> Noise:
        return self.tolerance

    def agree(self, one: Floats, other: Floats) -> bool:
        return self.tolerance.explains(self.gap(one, other).max())

    @property
    def draws(self) -> int:
        """How many must show no effect. A small model may attend to one token at a time."""
        return 96 if self.small else 12

    def patience(self, case: ModelCase, relation: Relation) -> int:
        """Fewer, where any one output may show the effect."""
        if max(case.length, case.source) > SHORT:
            return _LONG_ROW_DRAWS
        return self.draws if isinstance(relation, Moved) and relation.each else self.draws // 4

    def stillness(self) -> float:
        return noise.measured(self, noise.stillness)

    def is_faint(self, moved: Floats, reordered: bool = False) -> Any:
        """The noise is measured only if it matters."""
        faint = moved <= MARGIN * self.precision.ceiling
        if not (faint & (moved > 0)).any():
            return faint
        return moved <= (noise.of_reordering if reordered else noise.at_one_shape)(self).bound

    def among_other_tokens(
        self, change: Unmoved | Moved, turn: int
    ) -> tuple[ModelInputs, ModelInputs]:
        before, after, rng = change.before, change.after, self.generator(Stream.REPLAY, turn)
        ids, source = (self.tokens(rng, each.shape) for each in (before.ids, before.source))
        other = replace(before, ids=self.with_start(ids), source=source)
        free = before.keep & (before.ids == after.ids)
        free_source = before.source_keep & (before.source == after.source)
        return before.changed(other, free, free_source), after.changed(other, free, free_source)

    def drift(self, inputs: ModelInputs) -> float:
        afresh = ModelCalls(self.trial, self.function, self.seeded, afresh=True)
        return float(self.gap(*afresh.run_both(inputs, inputs)).max())
