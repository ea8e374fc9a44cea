"""An operation: its form, its effects, and then its results, on inputs that hide its faults."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, product

from redkey_properties.engine.diagnose import because
from redkey_properties.engine.findings import Inapplicable, Stop, skipped
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import holds
from redkey_properties.floats.caller import may_not_overwrite
from redkey_properties.floats.strides import EXPANDED, STRIDED
from redkey_properties.operations.caller import OperationCaller
from redkey_properties.operations.calls import gradient_of
from redkey_properties.operations.case import Contents, OperationCase
from redkey_properties.operations.cases import StridedCases, operation_cases
from redkey_properties.operations.causes import RANDOM, with_its_cause
from redkey_properties.subjects.operation import UPSTREAM, Operation
from redkey_spec.claims import operation
from redkey_spec.claims.operation import Part
from redkey_spec.facts import UNSCORED
from redkey_spec.relations import Exact, Same

# In float16, exponentials overflow at the first, squares at the second, honest sums at the last.
_LARGE = 30.0, 300.0, 5000.0
_SMALL = 1e-3, 1e-6  # whose squares are near the usual epsilons
_FAR = 1000.0, -1000.0  # from 0: a variance in one pass cancels, and a maximum can't start at 0


def _has_a_plain_one(subject: Operation) -> str:
    return "" if subject.against else "Give it a plain function to agree with: `against=`."


@holds(operation.output, Operation, needs=_has_a_plain_one)
@given(operation_cases(passes=[False]), examples=[lambda kernel: kernel.shapes.thinnest()])
def output(kernel: OperationCaller, case: OperationCase) -> Iterator[Exact]:
    on = case.described(kernel.subject)
    yield from operation.output(kernel.expected(case).exact, kernel.answer(case), on)


@holds(operation.untouched, Operation, needs=lambda x: _has_a_plain_one(x) or may_not_overwrite(x))
@given(operation_cases())
def untouched(kernel: OperationCaller, case: OperationCase) -> Iterator[Exact]:
    kernel.answer(case)
    on = case.described(kernel.subject) + ", with gradients" * case.backward
    yield operation.untouched(kernel.overwritten(), on)


@holds(
    operation.repeatable,
    Operation,
    needs=_has_a_plain_one,
    if_broken=lambda kernel, case, failure: because(failure, RANDOM),
)
@given(operation_cases())
def repeatable(kernel: OperationCaller, case: OperationCase) -> Iterator[Exact | Same]:
    first, other = kernel.results(case), replace(case, seed=case.seed + 1)
    if has_another := kernel.takes(other):
        kernel.answer(other)
    yield from operation.repeatable(case, first, kernel.results(case))
    # A written backward pass may be a layer's, which follows its own forward pass.
    if has_another and not (case.backward and kernel.subject.backward):
        yield from operation.repeatable(case, first, kernel.results(case, other), interrupted=True)


@holds(operation.values, Operation, needs=_has_a_plain_one, if_broken=with_its_cause)
@given(operation_cases(every_shape=True, passes=[False]))
def values(kernel: OperationCaller, case: OperationCase) -> Iterator[Exact | Same]:
    yield from operation.values(kernel.pair(case))


def _has_gradients(subject: Operation) -> str:
    advice = "" if subject.learned else "Declare gradients=True, or give `backward=`."
    return _has_a_plain_one(subject) or advice


@holds(operation.gradients, Operation, needs=_has_gradients, if_broken=with_its_cause)
@given(operation_cases(every_shape=True, passes=[True]))
def gradients(kernel: OperationCaller, case: OperationCase) -> Iterator[Exact | Same]:
    yield from operation.gradients(kernel.pair(case))


def every_layout(kernel: OperationCaller, shape: OperationCase) -> list[OperationCase]:
    """Each argument alone, or one that is refused would hide the others. Then all of them."""
    ranks = {name: len(argument.axes) for name, argument in kernel.subject.arguments.items()}
    if shape.backward:
        ranks[UPSTREAM] = max(map(len, kernel.plain.output_shapes(shape)), default=0)
    cases = [replace(shape, of=(UPSTREAM,), layout=EXPANDED)] if ranks.get(UPSTREAM) else []
    for layout in STRIDED:
        able = tuple(name for name, rank in ranks.items() if rank >= layout.rank)
        groups = dict.fromkeys([*((name,) for name in able), able])
        cases += [replace(shape, of=group, layout=layout) for group in groups if group]
    return cases


def _has_strides(subject: Operation) -> str:
    if subject.arrays == "jax" or not any(each.axes for each in subject.arguments.values()):
        return Inapplicable("Its arrays have no strides.")
    return _has_a_plain_one(subject)


@holds(operation.strides, Operation, needs=_has_strides, if_broken=with_its_cause)
@given(lambda trial: StridedCases(trial, every_layout))
def strides(kernel: OperationCaller, case: OperationCase) -> Iterator[Exact | Same]:
    yield from operation.strides(kernel.pair(case))


def large_and_small(kernel: OperationCaller, shape: OperationCase) -> list[OperationCase]:
    """One argument at a time, since a tiny gain would hide what a tiny input does."""
    floats = tuple(kernel.subject.floats)
    large = _LARGE[:-1] if kernel.subject.precision == "float16" else _LARGE
    ways = [(Contents.SCALED, size) for size in large + _SMALL]
    ways += [(Contents.SHIFTED, size) for size in _FAR]
    cases = [replace(shape, of=(x,), contents=how, size=size) for x in floats for how, size in ways]
    small = (replace(shape, of=floats, contents=Contents.SCALED, size=size) for size in _SMALL)
    peaked = (replace(shape, of=pair, contents=Contents.PEAKED) for pair in _scored(kernel.subject))
    return list(dict.fromkeys([*cases, *small, *peaked]))


def _scored(subject: Operation) -> Iterator[tuple[str, str]]:
    """Each argument of floats with the integers that pick one value from each of its rows."""
    for scores, labels in product(subject.floats, subject.integers):
        picks = subject.arguments[labels]
        if subject.arguments[scores].axes == (*picks.axes, picks.bound):
            yield scores, labels


@holds(operation.extremes, Operation, needs=_has_a_plain_one, if_broken=with_its_cause)
@given(operation_cases(large_and_small))
def extremes(kernel: OperationCaller, case: OperationCase) -> Iterator[Exact | Same]:
    yield from operation.extremes(kernel.pair(case))


def zeros_and_ties(kernel: OperationCaller, shape: OperationCase) -> list[OperationCase]:
    subject, floats = kernel.subject, tuple(kernel.subject.floats)
    axes = {name: subject.arguments[name].axes for name in floats}
    ways: list[tuple[Contents, tuple[str, ...]]] = []
    ways += [(how, (x,)) for x in subject.shapes for how in (Contents.ZERO, Contents.SOME_ZEROS)]
    ways += [(Contents.LEVEL, (x,)) for x in subject.shapes if subject.arguments[x].axes]
    ways += [(Contents.TIED, (x, y)) for x, y in combinations(floats, 2) if axes[x] == axes[y]]
    ways += [(Contents.TIED, tuple(y for y in floats if axes[y] == axes[x])) for x in floats]
    ways += [(Contents.ZERO, floats), *[(Contents.SOME_ZEROS, (UPSTREAM,))] * shape.backward]
    ways = [(how, of) for how, of in ways if len(of) > 1 or how is not Contents.TIED]
    return [replace(shape, contents=how, of=of) for how, of in dict.fromkeys(ways)]


@holds(operation.ties, Operation, needs=_has_a_plain_one, if_broken=with_its_cause)
@given(operation_cases(zeros_and_ties))
def ties(kernel: OperationCaller, case: OperationCase) -> Iterator[Exact | Same]:
    learned = kernel.subject.learned if case.backward else []
    shares = tuple(gradient_of(name) for name in case.of if name in learned)
    sums = [Part((name,), by_row=True) for name in shares if case.contents is Contents.LEVEL]
    if case.contents is Contents.TIED and len(shares) > 1:
        sums.append(Part(shares))
    yield from operation.ties(kernel.pair(case), sums)


def ignored_labels(kernel: OperationCaller, shape: OperationCase) -> list[OperationCase]:
    if not (labels := kernel.plain.ignorable):
        raise Stop(skipped(f"The plain function ignores no label of {UNSCORED}."))
    kinds = Contents.SOME_IGNORED, Contents.IGNORED
    return [replace(shape, of=(name,), contents=how) for name in labels for how in kinds]


def _has_labels(subject: Operation) -> str:
    if not subject.integers:
        return Inapplicable("It has no argument of integers.")
    return _has_a_plain_one(subject)


@holds(operation.ignored, Operation, needs=_has_labels, if_broken=with_its_cause)
@given(operation_cases(ignored_labels))
def ignored(kernel: OperationCaller, case: OperationCase) -> Iterator[Exact | Same]:
    yield from operation.ignored(kernel.pair(case))
