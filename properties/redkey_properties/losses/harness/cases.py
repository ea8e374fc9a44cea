"""Which cases a loss gets: planned ones, others for Hypothesis to draw, and smaller ones."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from hypothesis import strategies as st

from redkey_properties.engine.cases import Cases, towards_one
from redkey_properties.engine.findings import Finding, passed
from redkey_properties.engine.trial import Trial
from redkey_properties.losses.harness.caller import LossCaller
from redkey_properties.losses.harness.case import EVERY_ROW_SCORED, SOME_SCORED, LossCase, Unscored
from redkey_properties.losses.harness.sample import is_wide
from redkey_properties.subjects.base import compiles_each_shape
from redkey_properties.subjects.data import Loss

Range = tuple[int, int]  # the least that a case may have, and the most that is drawn

_SEEDS = st.integers(0, 2**16)


@dataclass
class LossCases(Cases[LossCase]):
    trial: Trial[Loss]
    rows: Range = (1, 4)
    targets: Range = (1, 7)
    classes: Range = (2, 33)
    unscored: Sequence[Unscored] = EVERY_ROW_SCORED
    further: Mapping[str, st.SearchStrategy[Any]] = field(default_factory=dict)  # by a case's field
    drawn: tuple[int, int, int] = (2, 6, 200)  # by profile

    def __post_init__(self) -> None:
        self.caller = LossCaller(self.trial)
        self._planned: Sequence[LossCase] = ()

    def planned(self, examples: Sequence[LossCase]) -> Sequence[LossCase]:
        self._planned = examples
        return examples

    def strategy(self) -> st.SearchStrategy[LossCase] | None:
        if not self.draws():
            return None
        if compiles_each_shape(self.trial.subject):
            return st.builds(replace, st.sampled_from(self._planned), seed=_SEEDS)
        sizes = {name: st.integers(*getattr(self, name)) for name in ("rows", "targets", "classes")}
        fields = {
            **sizes,
            "unscored": st.sampled_from(self.unscored),
            "seed": _SEEDS,
            **self.further,
        }
        return st.fixed_dictionaries(fields).map(lambda drawn: _with_cuts_inside(LossCase(**drawn)))

    def draws(self) -> int:
        return self.trial.effort(*self.drawn)

    def allows(self, case: LossCase) -> bool:
        loss, classes = self.trial.subject, self.trial.subject.vocab_size or case.classes
        return (
            case.rows >= self.rows[0]
            and case.targets >= self.targets[0]
            and case.classes >= self.classes[0]
            and case.unscored in self.unscored
            and (case.label is None or case.label % classes != loss.ignore_label)
        )

    def redrawn(self, case: LossCase, turn: int) -> LossCase:
        return replace(case, seed=case.seed + turn)

    def smaller(self, case: LossCase) -> Iterator[LossCase]:
        if case.label is None:  # whose class would be another
            yield from (replace(case, classes=classes) for classes in towards_one(case.classes))
        yield from (_with_cuts_inside(replace(case, rows=n)) for n in towards_one(case.rows))
        yield from (replace(case, targets=targets) for targets in towards_one(case.targets))
        yield from (replace(case, cuts=(cut,)) for cut in case.cuts)
        yield from (replace(case, unscored=Unscored.NONE), replace(case, confidence=0))

    def neighbours(self, case: LossCase) -> Iterator[tuple[str, list[LossCase]]]:
        for words, other in (
            ("Holds without unscored labels.", replace(case, unscored=Unscored.NONE)),
            ("Holds on one row.", replace(case, rows=1, cuts=())),
        ):
            if other != case:
                yield words, [self.redrawn(other, turn) for turn in range(3)]

    def summary(self, tried: Sequence[LossCase], drawn: int) -> Finding:
        if not self.draws():
            return passed("")
        rows, targets = max(case.rows for case in tried), max(case.targets for case in tried)
        return passed(
            f"Held on {len(tried):,} batches, with up to {rows:,} rows and {targets:,} targets in "
            f"a row. Hypothesis drew {drawn:,} of them."
        )


def _with_cuts_inside(case: LossCase) -> LossCase:
    return replace(case, cuts=tuple(sorted(cut for cut in case.cuts if cut < case.rows)))


def loss_cases(**options: Any) -> Callable[[Trial[Loss]], LossCases]:
    """For `given`. The options are the fields of `LossCases`."""
    return partial(LossCases, **options)


def any_batch(trial: Trial[Loss], shortest: int = 1) -> LossCases:
    """For `given`, with the examples of `the_sample`."""
    targets = shortest, 4 if is_wide(trial.subject) else 32
    return LossCases(trial, (1, 4), targets, (2, 9), SOME_SCORED, drawn=(5, 20, 200))


def the_sample(scorer: LossCaller) -> list[LossCase]:
    return list(scorer.sample)


# For a further property of a claim, which adds nothing to what a pass says.
only_examples = loss_cases(drawn=(0, 0, 0))
