"""The shapes on which an operation is tried. One axis at a time leaves the usual shape."""

from collections.abc import Iterator
from itertools import chain, repeat
from math import prod

from redkey_properties.engine.trial import Trial
from redkey_properties.operations.case import OperationCase
from redkey_properties.subjects.base import compiles_each_shape
from redkey_properties.subjects.operation import Operation

BLOCKS = tuple(2**power for power in range(2, 17))
# The usual sizes differ, so that no two axes can be confused. Most kernels take these widths.
_USUAL_ROWS, _USUAL_WIDTHS = (3, 2, 5, 4), (64, 32, 16, 128)
_ROWS = 1, 2, 5, 9, 16, 17, 33, 65, 128, 129, 257, 1025
# On 1 or 2 features a norm is nearly constant, and its results are little but rounding.
_NARROW = 3, 4, 5, *(n for b in BLOCKS[1:9] for n in (b - 1, b, b + 1, b + b // 2))
_WIDE = 2049, 4096, 4097, 6144, 8193, 12288, 50257, 65537, 128256  # GPT-2's and Llama 3's are here
_FEW_ROWS, _FEW_WIDTHS = (1, 130), (7, 1100, 128256)  # where each shape is compiled
_MOST_VALUES = 2**18  # in an argument, unless its declared sizes make more
_GROWTH = 32  # times that, or times the usual shape, to which an axis may take it


class Shapes:
    def __init__(self, trial: Trial[Operation]) -> None:
        subject = self.subject = trial.subject
        self.are_few = compiles_each_shape(subject)
        self._widest = trial.effort(_WIDE[2], _WIDE[-1], _WIDE[-1])
        self.widths = [axis for axis in subject.axes if self._is_a_width(axis)]
        self.rows = [axis for axis in subject.axes if axis not in self.widths]
        usual = dict(zip(self.rows, chain(_USUAL_ROWS, repeat(2)), strict=False))
        usual |= zip(self.widths, chain(_USUAL_WIDTHS, repeat(8)), strict=False)
        self.usual = self.fitted({axis: usual[axis] for axis in subject.axes})
        self._most = max(self.values(self.usual), _MOST_VALUES)

    def few(self) -> list[OperationCase]:
        """For a claim about contents: the usual shape, a narrow row, and several wide ones."""
        others = [self._of(1, 8), self._of(5, 1100)]
        return [self.usual] if self.are_few else list(dict.fromkeys([self.usual, *others]))

    def thinnest(self) -> list[OperationCase]:
        return [] if self.are_few else [self._of(1, 1), self._of(2, 1)]

    def every(self) -> list[OperationCase]:
        """The usual one, and then the smallest first."""
        corners = [] if self.are_few else [self._of(1, 3), self._of(32, 32), self._of(131, 769)]
        shapes = [*corners, *(case for axis in self.subject.axes for case in self.along(axis))]
        return list(dict.fromkeys([self.usual, *sorted(shapes, key=self.values)]))

    def along(self, axis: str) -> Iterator[OperationCase]:
        rows, widths = (_FEW_ROWS, _FEW_WIDTHS) if self.are_few else (_ROWS, _NARROW + _WIDE)
        sizes = [min(n, self._widest) for n in (widths if axis in self.widths else rows)]
        for size in sorted(self.subject.sizes.get(axis, sizes)):
            case = self.fitted(self.usual.sizes | {axis: size}, kept=axis)
            if axis in self.subject.sizes or self.values(case) <= _GROWTH * self._most:
                yield case

    def values(self, case: OperationCase) -> int:
        """Of the largest argument."""
        return max(prod(each.shape(case.sizes)) for each in self.subject.arguments.values())

    def fitted(self, sizes: dict[str, int], kept: str = "") -> OperationCase:
        """The nearest shape that is declared, with the other axes halved until it is not large."""
        case = OperationCase(tuple((axis, self._nearest(axis, n)) for axis, n in sizes.items()))
        while self.values(case) > _MOST_VALUES:
            others = {axis: n for axis, n in case.shape if axis != kept and self._less(axis, n)}
            if not others:
                break
            axis = max(others, key=others.__getitem__)
            case = case.resized({axis: self._less(axis, others[axis])})
        return case

    def _of(self, rows: int, width: int) -> OperationCase:
        return self.fitted({x: width if x in self.widths else rows for x in self.subject.axes})

    def _nearest(self, axis: str, size: int) -> int:
        declared = map(int, self.subject.sizes.get(axis, [size]))
        return min(declared, key=lambda n: max(n / size, size / n))

    def _less(self, axis: str, size: int) -> int:
        """0 if it is the least."""
        declared = self.subject.sizes.get(axis, [size // 2])
        return max((int(n) for n in declared if n < size), default=0)

    def _is_a_width(self, axis: str) -> bool:
        """It is a bound, the last axis of a matrix of floats, or the last wherever it is."""
        arguments = self.subject.arguments.values()
        if any(each.bound and each.bound.name == axis for each in arguments):
            return True
        ends = (each for each in arguments if each.axes and each.axes[-1].name == axis)
        is_outer = any(outer.name == axis for each in arguments for outer in each.axes[:-1])
        return any(not each.bound and (len(each.axes) > 1 or not is_outer) for each in ends)
