"""Exact rules about a random subject: look for a breach in a large sample, then shrink it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from hypothesis.strategies import SearchStrategy

from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Finding, inconclusive, passed
from redkey_properties.engine.search import falsify
from redkey_properties.probes.data.drawing import LONGEST_COMMON, compiles
from redkey_spec.claim import Claim


class Example(Protocol):
    """One call of the subject: what went in, and what came out."""

    @property
    def shape(self) -> tuple[int, int]: ...  # rows and length

    @property
    def traits(self) -> set[str]: ...  # each reads on from "with", such as "left padding"


C = TypeVar("C")
E = TypeVar("E", bound=Example)


@dataclass(frozen=True)
class Experiment(Generic[C, E]):
    """How to call one kind of subject. A case is a plan for one call, such as its lengths."""

    run: Callable[[ProbeContext[Any], C], E]
    survey: Callable[
        [ProbeContext[Any]], Sequence[C]
    ]  # the cases of the large sample, small ones first
    cases: Callable[[Any, int], SearchStrategy[C]]  # any case for this subject, up to a length

    def sample(self, context: ProbeContext[Any]) -> list[E]:
        """Drawn once, for all claims."""
        return context.cached(self._draw)

    def _draw(self, context: ProbeContext[Any]) -> list[E]:
        return [self.run(context, case) for case in self.survey(context)]

    def coverage(self, context: ProbeContext[Any]) -> Finding:
        return _held_on(self.sample(context))

    def hold(
        self,
        context: ProbeContext[Any],
        rule: Callable[[E], Finding | None],
        beneath: Mapping[Claim, Callable[[E], object]] | None = None,
    ) -> Finding:
        """`rule` returns what is wrong with an example, if anything.

        `beneath` has the rules of other claims. If one of those is a known failure, it excuses the
        examples that break it.
        """
        known = [other for claim, other in (beneath or {}).items() if context.known_to_fail(claim)]

        def excused(example: E) -> bool:
            return any(other(example) for other in known) and rule(example) is not None

        sample = [example for example in self.sample(context) if not excused(example)]
        if not sample:
            return inconclusive("Every example is spoilt by a known failure.")
        breaches = [(example, finding) for example in sample if (finding := rule(example))]
        broken = [example for example, _ in breaches]

        def test(case: C) -> Finding | None:
            # Once a breach is known, give a small case several chances to show it.
            for _ in range(8 if broken else 1):
                example = self.run(context, case)
                if (finding := rule(example)) and not excused(example):
                    breaches.append((example, finding))
                    return finding
            return None

        longest = min((example.shape[1] for example in broken), default=32)
        cases = self.cases(context.subject, min(longest, LONGEST_COMMON))
        examples = 40 if broken else context.effort(5, 20, 200)
        # JAX would spend seconds on compiling for each new shape.
        found = None if compiles(context) else falsify(context, cases, test, examples, shrinks=60)
        if not breaches:
            return found[1] if found else _held_on(sample)
        _, smallest = min(breaches, key=lambda breach: np.prod(breach[0].shape))
        return replace(smallest, notes=(*smallest.notes, *_conditions(sample, broken)))


def _held_on(sample: Sequence[Example]) -> Finding:
    rows, lengths = np.transpose([example.shape for example in sample])
    return passed(
        f"Held on {rows.sum():,} rows in {len(rows):,} calls, "
        f"at lengths {lengths.min()} to {lengths.max():,}."
    )


def _conditions(sample: Sequence[Example], broken: Sequence[Example]) -> list[str]:
    """What the breaches have in common, if that sets them apart."""
    if not broken:
        return []
    always = set.intersection(*(example.traits for example in sample))
    common = sorted(set.intersection(*(example.traits for example in broken)) - always)
    conditions = f", always with {' and '.join(common)}" if common and len(broken) > 8 else ""
    lengths = [example.shape[1] for example in broken]
    return [
        f"Broke in {len(broken):,} of {len(sample):,} calls, at lengths {min(lengths):,} "
        f"to {max(lengths):,}{conditions}."
    ]
