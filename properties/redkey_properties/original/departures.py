"""Telling a fault from rounding, and from a near tie between experts, on one input.

Both of those strike at slots that change with the tokens. So a departure counts if it returns when
the tokens are drawn anew: at the same slot, at many slots, or wherever one token stands.
"""

from dataclasses import replace

import numpy as np

from redkey_properties.engine.findings import Finding, Stop, failed, inconclusive
from redkey_properties.models.harness import stepping
from redkey_properties.models.harness.cases import ModelCase
from redkey_properties.models.harness.evidence import show
from redkey_properties.original.noise import Noise
from redkey_properties.original.pair import Sample
from redkey_properties.original.tally import Tally
from redkey_spec.claims import numerics
from redkey_spec.inputs import Floats, ModelInputs
from redkey_spec.results import Verdict

_GROSS = 100  # bounds: no rounding reaches so far, unless it tips a router
_FAINT = 1 / 30  # of the largest gap: a near tie moves the later tokens less than this
# In a fine format and in a lossy one: how often a departure must return, at what share of the slots
# if they are not the same ones, and how many bounds make it clear.
_REDRAWS, _MANY = {False: 2, True: 6}, {False: numerics.STRAY_SHARE, True: 1 / 4}
_CLEAR = {False: 4, True: 2}
_CHUNK, _SINGLES = 3, 3  # tokens after a prompt: at once, and then one at a time
_CONTEXTS, _CONTEXT_LENGTH = 6, 6  # the rows that a suspect token is put at the end of
# Near ties that any run may meet, and further ones for each token, layer and unit of the bound.
_FREE_TIES, _TIE_RATE = 2, 4
_DEEP = 48  # layers, of a model that declares none


class DepartureTester:
    def __init__(self, noise: Noise, tally: Tally, in_steps: bool) -> None:
        self.noise, self.tally, self.in_steps = noise, tally, in_steps
        self.pair, self.runner = noise.pair, noise.pair.subject
        self.lossy = noise.precision.lossy
        self.in_chunks = in_steps and self._takes_chunks()
        self.batched_chunks = getattr(self.runner.model, "batched_chunks", True)

    def _takes_chunks(self) -> bool:
        """A step that refuses several tokens is `cache.chunks`' concern."""
        inputs = self.inputs(self.runner.small_case(3))
        try:
            stepping.feed(self.runner, inputs, [1])
        except Stop as stop:
            return stop.finding.verdict is not Verdict.ERROR
        return True

    def inputs(self, case: ModelCase) -> ModelInputs:
        inputs = self.runner.build_inputs(case)
        return stepping.being_written(self.runner, inputs) if self.in_steps else inputs

    def sample(self, inputs: ModelInputs) -> Sample:
        return self.pair.sample(inputs, self.starts(inputs), self.noise.gap, self.bound(inputs))

    def starts(self, inputs: ModelInputs) -> list[int]:
        """The slots at which its cached steps begin."""
        if not self.in_steps:
            return []
        length = inputs.ids.shape[1]
        prompt = max(length - _CHUNK - _SINGLES, stepping.shortest_prompt(inputs))
        in_chunks = self.in_chunks and (self.batched_chunks or len(inputs.ids) == 1)
        if not in_chunks or length - prompt < _CHUNK:
            return list(range(prompt, length))
        return [prompt, *range(max(length - _SINGLES, prompt + 2), length)]

    def bound(self, inputs: ModelInputs) -> float:
        return self.noise.bound(max(inputs.ids.shape[1], inputs.source.shape[1]))

    def test(self, case: ModelCase) -> Finding | None:
        sample = self.sample(self.inputs(case))
        self.tally.add(sample)
        inputs, gaps, bound = sample.inputs, sample.gaps, self.bound(sample.inputs)
        del sample  # a long row's logits are large
        if gaps.max() <= bound:
            return None
        oracle, gross = self.noise.oracle, gaps.max() > _GROSS * bound
        if gross and oracle and not oracle.outline.routed:
            return self._failure(inputs, gaps, gaps)
        finding = self._returns(case, inputs, gaps)
        if not finding and gaps.max() > _CLEAR[self.lossy] * bound:
            finding = self._follows_its_token(case, inputs, gaps)
        return finding or (self._stray(inputs, gaps) if gross else None)

    def _returns(self, case: ModelCase, inputs: ModelInputs, gaps: Floats) -> Finding | None:
        limit = max(self.bound(inputs), _FAINT * gaps.max())
        least, widespread, draws = gaps, True, [inputs]
        for turn in range(_REDRAWS[self.lossy]):
            draws.append(self.inputs(case.redrawn(1 + turn)))
            again = self.sample(draws[-1]).gaps
            least = np.minimum(least, again)
            widespread &= (again[inputs.keep] > 2 * limit).mean() > _MANY[self.lossy]
            if least.max() <= limit and not widespread:
                return None
        if widespread:
            return self._failure(inputs, gaps, gaps)
        row, slot = divmod(int(least.argmax()), least.shape[1])
        position = int(inputs.keep[row, :slot].sum())
        if least.max() <= self.noise.bound_at([draw.alone(row) for draw in draws[:3]], position):
            return None
        if not self.noise.oracle and least.max() <= _CLEAR[self.lossy] * self.bound(inputs):
            return inconclusive(
                f"Output {slot} stays {least.max():.1e} from the original's: too close to "
                f"{self.noise.precision.name} rounding to call."
            )
        return self._failure(inputs, gaps, least)

    def _follows_its_token(
        self, case: ModelCase, inputs: ModelInputs, gaps: Floats
    ) -> Finding | None:
        token = int(inputs.ids.flat[gaps.argmax()])
        if not self.lasting_gap(self.contexts(token, case.layout + 1)):
            return None
        note = f"The output at the token {token} departs after any other tokens too."
        return self._failure(inputs, gaps, gaps).plus(note=note)

    def contexts(self, token: int | None = None, layout: int = 0) -> ModelInputs:
        """Short rows that end with this token, in the source too."""
        case = self.runner.small_case(_CONTEXT_LENGTH, _CONTEXTS)
        rows = self.inputs(replace(case, layout=layout))
        if token is not None:
            rows.ids[:, -1] = rows.source[:, -1:] = token
        return rows

    def lasting_gap(self, rows: ModelInputs) -> float:
        """The least gap of these rows' last outputs, or 0 if rounding may explain it."""
        least = float(self.sample(rows).gaps[:, -1].min())
        if least <= _CLEAR[self.lossy] * self.bound(rows):
            return 0
        alone = [rows.alone(row) for row in range(_CONTEXTS // 2)]
        return least if least > self.noise.bound_at(alone, -1) else 0

    def _stray(self, inputs: ModelInputs, gaps: Floats) -> Finding | None:
        """Only a near tie excuses a gross departure, and only as often as ties happen."""
        self.tally.near_ties += 1
        layers = self.pair.original.model.layers or self.runner.model.layers or _DEEP
        expected = _TIE_RATE * len(self.tally.gaps) * layers * self.noise.usual_bound
        if self.tally.near_ties > _FREE_TIES + expected:
            note = "Few outputs depart, but too many for near ties between experts."
            return self._failure(inputs, gaps, gaps).plus(note=note)
        if self.noise.oracle:
            return None
        return inconclusive(
            f"One output was {gaps.max():.1e} from the original's, but not again with other "
            "tokens. A near tie between experts does that; without experts it is a fault."
        )

    def _failure(self, inputs: ModelInputs, gaps: Floats, lasting: Floats) -> Finding:
        row, slot = divmod(int(lasting.argmax()), gaps.shape[1])
        where = f"Output {slot}" + (f" of row {row}" if len(gaps) > 1 else "")
        route = " in cached steps" if self.in_steps else ""
        return failed(
            f"{where} is {gaps[row, slot]:.1e} from the original's{route} "
            f"({self.noise.precision.name} rounding explains {self.bound(inputs):.0e}).",
            show(inputs, marked=(slot,), about=row),
        )
