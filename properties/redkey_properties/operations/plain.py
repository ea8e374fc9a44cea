"""The plain function: what it gives on a case, and what it shows of the inputs that it takes."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from redkey_properties.engine.findings import OutOfMemory, Stop, errored, inconclusive
from redkey_properties.engine.trial import Trial
from redkey_properties.floats.formats import as_it_runs
from redkey_properties.floats.rounding import ROUNDINGS
from redkey_properties.operations.calls import Calls, PlainCalls, gradient_of
from redkey_properties.operations.case import Inputs, OperationCase, build_inputs, build_upstream
from redkey_properties.operations.shapes import Shapes
from redkey_properties.subjects.operation import UPSTREAM, Operation
from redkey_spec.claims.operation import Results
from redkey_spec.errors import brief
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Floats

_NEEDS = "It gets the same arguments as the function, in float64 and in the declared precision."
_TRACED = "For its gradients on NumPy arrays, write it with `autograd.numpy` or `redkey.ops`."
_TENSORS = 'If both take tensors, declare arrays="torch" or arrays="jax".'
_OF_NUMPY = "If it takes only NumPy arrays, pass `against=Operation(plain, shapes=...)`."
_ALIKE = 1e-2  # a norm's epsilon changes less
_LONG, _SLOW = 2048, 0.5  # a size, and the seconds from which a longer axis might not fit in memory


class Plain:
    """All claims share it, and so draw alike."""

    def __init__(self, trial: Trial[Operation]) -> None:
        self.subject, self.seed, self.shapes = trial.subject, trial.common_seed, Shapes(trial)
        self._trial, self.shares = trial, list[str]()
        self.precision = self.subject.precision
        self.longest: dict[str, int] = {}  # of the axes on which it grew slow
        self._exact, self._rounded = (PlainCalls(trial, x) for x in ("float64", self.precision))
        self._output_shapes = lru_cache(None)(self._shapes_of_outputs)
        self._find_shares()
        usual = self.inputs(self.shapes.usual)
        self.precision = as_it_runs(self.precision, lambda: Calls(trial).returned(usual))

    def inputs(self, case: OperationCase) -> Inputs:
        rounded = ROUNDINGS[self.precision]
        inputs = build_inputs(self.subject, case, self.seed, rounded, self.shares)
        if case.backward:
            shapes = self.output_shapes(case)
            inputs[UPSTREAM] = build_upstream(case, self.seed, rounded, shapes)
        return inputs

    def output_shapes(self, case: OperationCase) -> list[tuple[int, ...]]:
        """Of those that are floats, and so have an upstream gradient."""
        return self._output_shapes(OperationCase(case.shape))

    def exact(self, inputs: Inputs) -> Results:
        return self._results(self._exact, inputs)

    def rounded(self, inputs: Inputs) -> Results:
        """In the declared precision."""
        return self._results(self._rounded, inputs)

    def timed(self, case: OperationCase, inputs: Inputs) -> Results:
        """`exact`. Only the clock shows work that grows with the square of an axis."""
        long = {axis: n for axis, n in case.shape if n > _LONG and axis not in self.subject.sizes}
        for _ in range(2):  # the first call may compile
            began, results = time.perf_counter(), self.exact(inputs)
            if not long or time.perf_counter() - began < _SLOW:
                return results
        self.longest |= long
        return results

    @cached_property
    def logits(self) -> list[str]:
        """The arguments that may be shifted without effect, but, unlike a norm's, not scaled."""
        inputs = self.inputs(self.shapes.usual)
        usual = self.exact(inputs)

        def is_alike(name: str, changed: Floats) -> bool:
            with suppress(Stop):
                found = self.exact(inputs | {name: np.asarray(changed)})
                return all(np.allclose(found[x], usual[x], _ALIKE, _ALIKE**2) for x in usual)
            return False

        rows = {x: inputs[x] for x in self.subject.floats if inputs[x].ndim}
        return [x for x, it in rows.items() if is_alike(x, it + 1) and not is_alike(x, 2 * it)]

    @cached_property
    def ignorable(self) -> list[str]:
        """The arguments of integers in which it ignores -100."""
        return list(filter(self._ignores, self.subject.integers))

    def _ignores(self, labels: str) -> bool:
        """Whether some output no longer depends on a row once its labels are -100.

        That it takes them shows nothing, as an index of -100 may count from the end. This is tried
        on the processor, since an index out of range is the end of a GPU's context.
        """
        arguments, call = self.subject.arguments, PlainCalls(self._trial, "float64", device=None)
        inputs, others = (self.inputs(replace(self.shapes.usual, seed=seed)) for seed in (0, 1))
        rows = arguments[labels].axes[:1]
        beside = [name for name in self.subject.floats if rows and arguments[name].axes[:1] == rows]

        def moved(given: Inputs) -> list[bool]:
            changed = {x: np.concatenate([others[x][:1], given[x][1:]]) for x in beside}
            pairs = zip(call(given), call(given | changed), strict=True)
            return [not np.array_equal(before, after) for before, after in pairs]

        with suppress(Stop):
            ignored = np.array(inputs[labels], ndmin=1)
            ignored[0] = UNSCORED
            pairs = zip(moved(inputs), moved(inputs | {labels: ignored}), strict=True)
            return any(usually and not still for usually, still in pairs)
        return False

    def _results(self, call: Callable[[Inputs], list[Any]], inputs: Inputs) -> Results:
        has_gradients = UPSTREAM in inputs
        try:
            returned = call(inputs)
        except OutOfMemory:
            raise
        except Stop as stop:
            advice = _TRACED if has_gradients else _TENSORS
            advice = advice if self._exact.subject.arrays == "numpy" else _OF_NUMPY
            raise Stop(stop.finding.plus(note=f"{_NEEDS} {advice}")) from None
        gradients = list(map(gradient_of, self.subject.learned)) if has_gradients else []
        count = len(returned) - len(gradients)
        odd = [each for each in returned if not isinstance(each, np.ndarray) or not each.size]
        if odd or count < 1:
            what = brief(odd[0]) if odd else "nothing"
            raise Stop(errored(f"The plain function must return arrays, but returned {what}."))
        outputs = [f"output {index}" for index in range(count)] if count > 1 else ["the output"]
        return dict(zip([*outputs, *gradients], returned, strict=True))

    def _shapes_of_outputs(self, case: OperationCase) -> list[tuple[int, ...]]:
        outputs = self.exact(self.inputs(case)).values()
        return [each.shape for each in outputs if each.dtype.kind == "f"]

    def _find_shares(self) -> None:
        """The fewest arguments that must lie between 0 and 1, for the outputs to be finite."""

        def takes(shares: list[str]) -> bool:
            self.shares = shares
            with suppress(Stop):
                cases = (replace(self.shapes.usual, seed=seed) for seed in range(4))
                return all(are_finite(self.exact(self.inputs(case))) for case in cases)
            return False

        needed = self.subject.floats
        if takes([]):
            return
        if not takes(needed):
            self.exact(self.inputs(self.shapes.usual))  # if it raises, that says more
            on = self.shapes.usual.described(self.subject)
            raise Stop(inconclusive(f"The plain function is not finite on ordinary {on}."))
        for name in self.subject.floats:
            fewer = [other for other in needed if other != name]
            needed = fewer if takes(fewer) else needed
        self.shares = needed


def are_finite(results: Results) -> bool:
    return all(np.isfinite(each).all() for each in results.values())
