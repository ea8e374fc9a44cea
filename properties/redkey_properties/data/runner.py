"""Exact rules about a random subject: a large planned sample, and cases that Hypothesis draws."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from hypothesis import strategies as st

from redkey_properties.data.drawing import LONGEST_COMMON, compiles
from redkey_properties.engine.drawing import falsify
from redkey_properties.engine.findings import Finding, inconclusive, passed
from redkey_properties.engine.trial import Trial
from redkey_spec.claim import Claim

_DRAWN = 5, 20, 200  # cases for each claim, in each profile
_LONGEST_DRAWN = 32  # tokens; the planned cases cover the long rows
_SHRINKS = 60
# Once a rule is known to break, more cases are drawn, and each gets several chances to show it.
_DRAWN_TO_SHRINK, _CHANCES = 40, 8
_FEWEST_ALIKE = 9  # failures, for what they have in common to be no coincidence


class Example(Protocol):
    """One call of the subject: what went in, and what came out."""

    @property
    def shape(self) -> tuple[int, int]: ...  # rows and length

    @property
    def conditions(self) -> set[str]: ...  # each reads on from "with", such as "left padding"


C = TypeVar("C")
E = TypeVar("E", bound=Example)


def _among(planned: Sequence[C]) -> st.SearchStrategy[C]:
    """For JAX: only the shapes that are compiled already. The number lets each come again."""
    return st.tuples(st.sampled_from(planned), st.integers()).map(lambda drawn: drawn[0])


def try_cases(
    trial: Trial[Any],
    cases: st.SearchStrategy[C],
    planned: Sequence[C],
    test: Callable[[C], Finding | None],
    held: str,
    examples: int | None = None,
) -> Finding:
    """The first planned case that fails, else the smallest drawn one, else a pass."""
    if first := next(filter(None, map(test, planned)), None):
        return first
    if planned and compiles(trial):
        cases = _among(planned)
    tried: list[C] = []

    def counted(case: C) -> Finding | None:
        tried.append(case)
        return test(case)

    examples = examples or trial.effort(*_DRAWN)
    found = falsify(trial, cases, counted, examples, shrinks=_SHRINKS)
    return found[1] if found else passed(f"{held} Hypothesis drew {len(tried)} more.")


@dataclass(frozen=True)
class DataRunner(Generic[C, E]):
    """How to call one kind of subject. A case describes one call, such as its lengths."""

    run: Callable[[Trial[Any], C], E]
    planned: Callable[[Trial[Any]], Sequence[C]]  # the sample's cases, small ones first
    cases: Callable[[Any, int], st.SearchStrategy[C]]  # any case for this subject, up to a length

    def sample(self, trial: Trial[Any]) -> list[E]:
        """Taken once, for all claims."""
        return trial.cached(self._run_planned)[1]

    def _run_planned(self, trial: Trial[Any]) -> tuple[Sequence[C], list[E]]:
        planned = self.planned(trial)
        return planned, [self.run(trial, case) for case in planned]

    def check(
        self,
        trial: Trial[Any],
        test: Callable[[E], Finding | None] = lambda _: None,
        beneath: Mapping[Claim, Callable[[E], object]] | None = None,
    ) -> Finding:
        """`test` returns what is wrong with an example. `run` itself stops at a malformed one.

        `beneath` has the tests of other claims. If one of those is a known failure, it excuses the
        examples that break it.
        """
        known = [other for claim, other in (beneath or {}).items() if trial.known_to_fail(claim)]

        def excused(example: E) -> bool:
            return any(other(example) for other in known) and test(example) is not None

        planned, examples = trial.cached(self._run_planned)
        sample = [example for example in examples if not excused(example)]
        if not sample:
            return inconclusive("Every example is spoilt by a known failure.")
        failures = [(example, finding) for example in sample if (finding := test(example))]
        broken = [example for example, _ in failures]

        def test_case(case: C) -> Finding | None:
            for _ in range(_CHANCES if broken else 1):
                example = self.run(trial, case)
                if (finding := test(example)) and not excused(example):
                    failures.append((example, finding))
                    return finding
            return None

        longest = min((example.shape[1] for example in broken), default=_LONGEST_DRAWN)
        cases = self.cases(trial.subject, min(longest, LONGEST_COMMON))
        count = _DRAWN_TO_SHRINK if broken else None
        drawn = try_cases(
            trial,
            _among(planned) if compiles(trial) else cases,
            (),
            test_case,
            _held_on(sample),
            count,
        )
        if not failures:
            return drawn
        _, smallest = min(failures, key=lambda failure: np.prod(failure[0].shape))
        return replace(smallest, notes=(*smallest.notes, *_in_common(sample, broken)))


def _held_on(sample: Sequence[Example]) -> str:
    rows, lengths = np.transpose([example.shape for example in sample])
    return (
        f"Held on {rows.sum():,} rows in {len(rows):,} calls, "
        f"at lengths {lengths.min()} to {lengths.max():,}."
    )


def _in_common(sample: Sequence[Example], broken: Sequence[Example]) -> list[str]:
    """What the failures have in common, if that sets them apart."""
    if not broken:
        return []
    always = set.intersection(*(example.conditions for example in sample))
    common = sorted(set.intersection(*(example.conditions for example in broken)) - always)
    telling = common and len(broken) >= _FEWEST_ALIKE
    conditions = f", always with {' and '.join(common)}" if telling else ""
    lengths = [example.shape[1] for example in broken]
    return [
        f"Broke in {len(broken):,} of {len(sample):,} calls, at lengths {min(lengths):,} "
        f"to {max(lengths):,}{conditions}."
    ]
