"""Naming a failure's cause. The plain function with that mistake must give its results."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from redkey_properties.engine.diagnose import Cause, diagnose
from redkey_properties.engine.findings import Finding, Stop
from redkey_properties.floats.caller import CALLS_DIFFER
from redkey_properties.floats.strides import CONTIGUOUS, read_as_contiguous
from redkey_properties.operations.caller import OperationCaller
from redkey_properties.operations.calls import gradient_of
from redkey_properties.operations.case import Contents, Inputs, OperationCase
from redkey_properties.operations.expected import Expected
from redkey_properties.operations.shapes import BLOCKS
from redkey_properties.subjects.operation import UPSTREAM
from redkey_spec.claims.operation import Part
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Floats
from redkey_spec.relations import Same

_BEYOND, _NEARBY = 4, 100  # times the failing size, and more, to which a block must fit


class Answer(NamedTuple):
    expected: Expected
    part: Part
    found: Floats

    @property
    def due(self) -> Floats:
        return self.part.of(self.expected.exact)

    @property
    def bound(self) -> float:
        return self.expected.noise(self.part).bound

    @property
    def is_right(self) -> bool:
        return self.is_like(self.due)

    def on(self, inputs: Inputs) -> Floats:
        """The plain function's."""
        return self.part.of(self.expected.plain.exact(inputs))

    def is_like(self, predicted: Floats, factor: float = 1) -> bool:
        """A factor is taken off first, as the noise is that of the right answer."""
        if predicted.shape != self.found.shape:
            return False
        return self.expected.explains(self.part, predicted, self.found / factor)


class Answers:
    """What the subject gives on the smallest failing case, and on others with its features."""

    def __init__(self, kernel: OperationCaller, smallest: OperationCase, part: Part) -> None:
        self.kernel, self.smallest, self.part = kernel, smallest, part
        self.on = cache(self._on)
        shapes = enumerate(kernel.shapes.few()[::-1], smallest.seed + 1)  # the usual one is last
        cases = [smallest, *(replace(smallest, shape=x.shape, seed=seed) for seed, x in shapes)]
        self.like_it = list(filter(None, map(self.on, cases)))
        self.is_gradient = part.names[0] in map(gradient_of, kernel.subject.learned)

    def _on(self, case: OperationCase) -> Answer | None:
        with suppress(Stop):
            if self.kernel.takes(case):
                found = self.part.of(self.kernel.results(case))
                return Answer(self.kernel.expected(case), self.part, found)
        return None

    def along(self, axis: str) -> list[Answer]:
        most = _BEYOND * self.smallest.sizes[axis] + _NEARBY
        shapes = (case for case in self.kernel.shapes.along(axis) if case.sizes[axis] <= most)
        return list(filter(None, (self.on(replace(self.smallest, shape=x.shape)) for x in shapes)))

    def follow(self, mistake: Callable[[Inputs], Inputs]) -> bool:
        """Whether they are the plain function's on inputs with this mistake, and it shows."""
        shows = False
        for each in self.like_it:
            if not each.is_like(predicted := each.on(mistake(each.expected.inputs))):
                return False
            shows = shows or not each.expected.explains(each.part, each.due, predicted)
        return shows


def _is_missing(answers: Answers, _: None) -> bool:
    is_plain = answers.is_gradient and not answers.smallest.of
    return is_plain and not any(each.found.any() for each in answers.like_it)


def _with_upstream(change: Callable[[Floats], Any]) -> Callable[[Answers, None], bool]:
    def mistake(inputs: Inputs) -> Inputs:
        changed = [np.broadcast_to(change(each), each.shape) for each in inputs[UPSTREAM]]
        return inputs | {UPSTREAM: changed}

    return lambda answers, _: answers.is_gradient and answers.follow(mistake)


def _reads_as_contiguous(answers: Answers, _: None) -> bool:
    case = answers.smallest

    def read(item: Any) -> Any:
        is_list = isinstance(item, list)
        return list(map(read, item)) if is_list else read_as_contiguous(item, case.layout)

    def mistake(inputs: Inputs) -> Inputs:
        return inputs | {name: read(inputs[name]) for name in case.of}

    return case.layout is not CONTIGUOUS and answers.follow(mistake)


def _is_times(answers: Answers, factor: Callable[[Answer], float]) -> bool:
    """Any large factor would fit results that are lost in the noise."""
    like_it = answers.like_it
    shows = not all(x.expected.explains(x.part, x.due, 0 * x.due) for x in like_it)
    return shows and all(each.is_like(each.due, factor(each)) for each in like_it)


def _fitted_factor(answers: Answers) -> list[float]:
    due, found = answers.like_it[-1].due, answers.like_it[-1].found
    factor = float((due * found).sum() / (due * due).sum())
    # One within the noise would only move a near miss inside the bound.
    return [factor] if factor and abs(factor - 1) > answers.like_it[-1].bound else []


def _counts_ignored(answers: Answers, _: None) -> bool:
    case = answers.smallest
    return case.contents is Contents.SOME_IGNORED and _is_times(
        answers, lambda each: (each.expected.inputs[case.of[0]] != UNSCORED).mean()
    )


def _at_size(answer: Answer, inputs: Inputs, axis: str, size: int) -> Inputs:
    """The inputs with that axis cut to this size, or filled up to it with zeros."""
    plain = answer.expected.plain
    other = answer.expected.case.resized({axis: size})
    resized: Inputs = {
        name: _resized(inputs[name], argument.shape(other.sizes))
        for name, argument in plain.subject.arguments.items()
    }
    for name in plain.subject.integers:  # a label may lie in what was cut
        bound: Any = plain.subject.arguments[name].bound
        resized[name] = np.asarray(np.minimum(resized[name], bound.size(other.sizes) - 1))
    if other.backward:
        resized[UPSTREAM] = list(map(_resized, inputs[UPSTREAM], plain.output_shapes(other)))
    return resized


def _resized(array: Floats, shape: tuple[int, ...]) -> Floats:
    made, common = np.zeros(shape, array.dtype), tuple(map(slice, map(min, array.shape, shape)))
    made[common] = array[common]
    return made


def _ends_at(answer: Answer, axis: str, end: int) -> bool:
    """What lies past the end is left out, or is read as 0, or is the only thing that is wrong."""
    cut = _at_size(answer, answer.expected.inputs, axis, end)
    zeroed = _at_size(answer, cut, axis, answer.expected.case.sizes[axis])
    shorter, found = answer.on(cut), answer.found
    reached = _resized(np.ones(shorter.shape), found.shape) > 0
    right = answer.expected.gaps(answer.part, answer.due, found) <= answer.bound
    if (tail := found[~reached]).any() and 2 * right[~reached].sum() > tail.size:
        return False  # a few wrong values that happen to lie there
    heads = _resized(shorter, found.shape), answer.on(zeroed), answer.due
    return any(answer.is_like(np.where(reached, head, found)) for head in heads)


def _fills_up(answer: Answer, axis: str, end: int) -> bool:
    longer = answer.on(_at_size(answer, answer.expected.inputs, axis, end))
    return answer.is_like(_resized(longer, answer.found.shape))


def _by_blocks(
    end_of: Callable[[int, int], int], fits: Callable[[Answer, str, int], bool]
) -> Callable[[Answers, Any], bool]:
    """`end_of(size, block)` is how much of an axis the kernel works on."""

    def reproduces(answers: Answers, value: tuple[str, int]) -> bool:
        (axis, block), explained = value, 0
        if end_of(size := answers.smallest.sizes[axis], block) == size:
            return False
        within_a_block = set()  # whether it is right there: it may have a path of its own
        for each in answers.along(axis):
            end, is_right = end_of(size := each.expected.case.sizes[axis], block), each.is_right
            if not end:
                within_a_block.add(is_right)
            elif not is_right:
                if end == size or not fits(each, axis, end):
                    return False
                explained += 1
        return explained > 1 and len(within_a_block) < 2

    return reproduces


def _axes_and_blocks(answers: Answers) -> Iterator[tuple[str, int]]:
    """The largest come first, as a small block has the edges of any larger one."""
    for axis, block in product(answers.kernel.subject.axes, BLOCKS[::-1]):
        if block <= _BEYOND * answers.smallest.sizes[axis] + _NEARBY:
            yield axis, block


def _axes(answers: Answers) -> list[str]:
    return answers.kernel.subject.axes


RANDOM = Cause("operation.random", f"{CALLS_DIFFER}, or it keeps state", None)
CAUSES = (
    Cause(
        "operation.no_gradient",
        "that gradient is missing. If that is meant, list the other arguments in `gradients=`",
        _is_missing,
    ),
    Cause(
        "operation.strides",
        "it ignores the strides, as if all were contiguous",
        _reads_as_contiguous,
    ),
    Cause(
        "operation.upstream_ignored",
        "the upstream gradient is ignored",
        _with_upstream(np.ones_like),
    ),
    Cause(
        "operation.upstream_first",
        "the upstream gradient of the first row is used for all",
        _with_upstream(lambda g: g[:1] if g.ndim else g),
    ),
    Cause("operation.upstream_mean", "the upstream gradient is averaged", _with_upstream(np.mean)),
    Cause("operation.ignored_counted", "ignored labels are counted in the mean", _counts_ignored),
    Cause(
        "operation.sum_for_mean",
        "it is {value} times the right one, as a sum is of a mean",
        lambda answers, axis: _is_times(answers, lambda x: x.expected.case.sizes[axis]),
        _axes,
    ),
    Cause(
        "operation.mean_for_sum",
        "it is the right one over {value}, as a mean is of a sum",
        lambda answers, axis: _is_times(answers, lambda x: 1 / x.expected.case.sizes[axis]),
        _axes,
    ),
    Cause(
        "operation.factor",
        "it is {value:.3g} times the right one",
        lambda answers, factor: _is_times(answers, lambda _: factor),
        _fitted_factor,
    ),
    Cause(
        "operation.one_block",
        "along {value[0]}, only the first block of {value[1]} is handled",
        _by_blocks(min, _ends_at),
        _axes_and_blocks,
    ),
    Cause(
        "operation.tail",
        "along {value[0]}, the tail past the last whole block of {value[1]} is lost",
        _by_blocks(lambda size, block: size - size % block, _ends_at),
        _axes_and_blocks,
    ),
    Cause(
        "operation.filled",
        "along {value[0]}, zeros fill the last block of {value[1]}, and count",
        _by_blocks(lambda size, block: size + -size % block, _fills_up),
        _axes_and_blocks,
    ),
    Cause(
        "operation.filled_to_power",
        "along {value[0]}, zeros fill it up to a power of two, and count",
        _by_blocks(lambda size, _: 1 << (size - 1).bit_length(), _fills_up),
        lambda answers: [(axis, 0) for axis in _axes(answers)],
    ),
)


def with_its_cause(kernel: OperationCaller, case: OperationCase, failure: Finding) -> Finding:
    def reproduces(cause: Cause, value: Any) -> bool:
        with suppress(Stop):  # the plain function may refuse what the mistake gives it
            return bool(cause.body(answers, value))
        return False

    if not isinstance(failure.relation, Same):
        return failure
    answers = Answers(kernel, case, failure.relation.at[1])
    return diagnose(failure, CAUSES, answers, reproduces) if answers.like_it else failure
