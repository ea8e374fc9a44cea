"""What each kind of subject brings to the engine: a way to call it, and cases to call it on."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from hypothesis.strategies import SearchStrategy

from redkey_properties.engine.findings import Finding, passed
from redkey_properties.engine.noise import FLOAT32, Gap, Noise
from redkey_properties.engine.statistics import ALPHA
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.base import Subject
from redkey_spec.evidence import Evidence
from redkey_spec.inputs import Floats
from redkey_spec.relations import Different, Relation, Same

S = TypeVar("S", bound=Subject, covariant=True)
Case = TypeVar("Case")
Index = tuple[int, ...]  # into a relation's arrays


class Describer:
    """How a failure points into a case."""

    def place(self, case: Any, relation: Relation, at: Index) -> str:
        """Words for an index into a relation, such as "position 3 of row 1"."""
        return " of ".join(
            f"{axis} {n}" for axis, n in zip(("position", "row"), at[::-1], strict=False)
        )

    def show(self, case: Any, relation: Relation, at: Index) -> Sequence[Evidence]:
        """What a failure shows of the case, beside any rows that the relation has."""
        return ()


class Caller(Describer, Generic[S]):
    """What a property is handed in place of the subject. A kind adds a method for each function.

    The methods here serve the judges. A kind whose rules are all exact needs none of them.
    """

    alpha = ALPHA  # the chance of a false alarm that its shares may take

    def __init__(self, trial: Trial[S]) -> None:
        self.trial, self.subject = trial, trial.subject

    def gap(self, one: Floats, other: Floats) -> Floats:
        """How far apart the vectors of two outputs [..., D] are: [...]."""
        return Gap()(one, other)

    def gaps(self, case: Any, relation: Same | Different) -> Floats:
        """That of a relation's two sides, for a kind in which it depends on the case."""
        return self.gap(relation.one, relation.other)

    def noise(self, case: Any, relation: Relation) -> Noise:
        """How much of that gap is rounding."""
        return Noise.stated(FLOAT32, FLOAT32.floor)

    def patience(self, case: Any, relation: Relation) -> int:
        """How many draws of a case must show no effect, for there to be none."""
        return 4


class Cases(Generic[Case]):
    """The inputs of one property, for one subject. A kind overrides what it has.

    A case is a small, hashable description of an input, such as its shape and a seed: Hypothesis
    is 60 times slower on whole arrays. This class has only the examples that are given.
    """

    shrinks = 200  # the most cases that are tried to find a smaller failure
    keeps_clear = False  # whether `allows` rules out what may trigger a failure in `trial.avoided`

    def __init__(self, trial: Trial[Any]) -> None:
        self.trial = trial
        self.caller: Any = Caller(trial)

    def planned(self, examples: Sequence[Case]) -> Iterable[Case]:
        """What is tried first: the property's own examples, and any that all properties share."""
        return examples

    def strategy(self) -> SearchStrategy[Case] | None:
        """Any other case, for Hypothesis to draw."""
        return None

    def draws(self) -> int:
        return self.trial.effort(3, 10, 200)

    def has_drawn_enough(self, drawn: int) -> bool:
        """Whether to stop before `draws`, as a budget is spent."""
        return False

    def allows(self, case: Case) -> bool:
        return True

    def failed_on(self, case: Case) -> None:
        """The search for a smaller failure begins."""

    def affords(self, case: Case) -> bool:
        """Whether that search may still try this case. The verdict must not wait long for it."""
        return True

    def redrawn(self, case: Case, turn: int) -> Case:
        """The same shape with other contents, by which a judge tells a fault from chance."""
        return case

    def smaller(self, case: Case) -> Iterable[Case]:
        """Steps towards the smallest case, the boldest first."""
        return ()

    def simpler(self, case: Case) -> Iterable[Case]:
        """Steps towards the plainest contents. A judge takes these at first sight."""
        return ()

    def neighbours(self, case: Case) -> Iterable[tuple[str, Sequence[Case]]]:
        """Of the smallest failure: what it would tell if the claim held on some nearby cases."""
        return ()

    def summary(self, tried: Sequence[Case], drawn: int) -> Finding:
        """How hard a claim was tried that no case broke. It may have been too little for a pass."""
        of_them = f" Hypothesis drew {drawn:,} of them." if drawn else ""
        return passed(f"Held on {len(tried):,} case{'s' * (len(tried) != 1)}.{of_them}")

    def last_word(self, finding: Finding, fails: Callable[[Case], object]) -> Finding:
        """What the kind adds to any verdict, such as how many of its cases fail."""
        return finding


def through(caller: Callable[[Trial[Any]], Any]) -> Callable[[Trial[Any]], Cases[Any]]:
    """For `given`: only the examples, which are tried through this caller."""

    def cases(trial: Trial[Any]) -> Cases[Any]:
        made = Cases[Any](trial)
        made.caller = caller(trial)
        return made

    return cases


def towards_one(number: int) -> list[int]:
    """For `smaller`: 1 to 4, a power of two and the next, and then ever nearer to the number.

    These are round in binary, so that after a step down most have been tried already.
    """
    less = max(number - 1, 1)
    power, *nearer = (less >> bits << bits for bits in reversed(range(less.bit_length())))
    return [n for n in dict.fromkeys([1, 2, 3, 4, power, power + 1, *nearer]) if n < number]
