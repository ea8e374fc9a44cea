"""Calling a function of floats: in its framework and precision, on its device, with any strides."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np

from redkey_properties.engine.cases import Caller
from redkey_properties.engine.findings import Inapplicable, OutOfMemory, Stop
from redkey_properties.engine.trial import Trial
from redkey_properties.floats.formats import in_format
from redkey_properties.floats.strides import CONTIGUOUS, Layout
from redkey_properties.frameworks import hand_over, to_numpy
from redkey_properties.subjects.base import Function
from redkey_properties.subjects.kernel import KernelSubject

K = TypeVar("K", bound=KernelSubject, covariant=True)

CALLS_DIFFER = (
    "two identical calls differ, so dropout is left on, or there is a race or unwritten memory"
)
_ARRAYS = 'It was given NumPy arrays. If it takes others, declare arrays="torch" or arrays="jax".'


def may_not_overwrite(subject: KernelSubject) -> str:
    """For `needs`."""
    if subject.arrays == "jax":
        return Inapplicable("JAX's arrays can't be written to.")
    return Inapplicable("It is declared to work in place.") if subject.in_place else ""


class KernelCaller(Caller[K]):
    FUNCTION: ClassVar[str]  # the one whose device gets the inputs
    SHAPE_KEYWORDS: ClassVar[str]  # by which a subject declares the shapes that it takes

    def __init__(self, trial: Trial[K]) -> None:
        super().__init__(trial)
        self.device, self._has_answered = trial.devices[self.FUNCTION], False
        self._handed: list[tuple[str, Any, Any]] = []  # in the last call: name, array and our copy

    def run(
        self,
        name: str,
        function: Function,
        given: Mapping[str, Any],
        named: Mapping[str, Any] | None = None,
        layouts: Mapping[str, Layout] | None = None,
    ) -> Any:
        """What it returns for fresh copies of these arguments, by position and by keyword."""
        inputs, self._handed = {**given, **(named or {})}, []
        handed = {
            key: self._hand_over(key, item, (layouts or {}).get(key, CONTIGUOUS))
            for key, item in inputs.items()
        }
        call = partial(function, *map(handed.pop, given), **handed)
        try:
            returned = self.trial.answer(name, self.trial.prepared(call, None, (), {}), inputs)
        except OutOfMemory:
            raise
        except Stop as stop:
            raise Stop(stop.finding.plus(note=self._advice(stop.finding.message))) from None
        self._has_answered = True
        return returned

    def overwritten(self) -> list[str]:
        """The inputs that the last call changed."""
        handed = ((name, to_numpy(array), ours) for name, array, ours in self._handed)
        changed = (n for n, now, ours in handed if not np.array_equal(now, ours.astype(now.dtype)))
        return list(dict.fromkeys(changed))

    def _hand_over(self, name: str, item: Any, layout: Layout) -> Any:
        """The values must be those of the precision already."""
        if isinstance(item, list):
            return [self._hand_over(name, each, layout) for each in item]
        if not isinstance(item, np.ndarray):
            return item
        layout = layout if item.ndim >= layout.rank else CONTIGUOUS
        stored, place = layout.stored(item), (self.subject.arrays, self.device)
        if item.dtype.kind == "f":
            stored = in_format(stored, self.subject.precision, *place)
        array = layout.view(hand_over(stored, *place), item.shape)
        self._handed.append((name, array, item))
        return array

    def _advice(self, error: str) -> str:
        """If the very first call raises, the arrays may be at fault rather than their shape."""
        limits = f"If it takes only some shapes, declare {self.SHAPE_KEYWORDS}."
        if self.subject.arrays != "numpy" or self._has_answered:
            return limits
        return _ARRAYS if "ndarray" in error else f"{_ARRAYS} {limits}"
