"""Finding the smallest case that breaks a claim."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from redkey_properties.attention.cases import AttentionCase, drawn, planned
from redkey_properties.attention.explain import chance, likely_cause
from redkey_properties.attention.runner import AttentionRunner
from redkey_properties.engine.drawing import falsify
from redkey_properties.engine.findings import Finding, Stop, passed
from redkey_properties.subjects.base import compiles_each_shape
from redkey_spec.results import Verdict

Test = Callable[[AttentionCase], Finding | None]
Vary = Callable[[AttentionCase], Iterable[AttentionCase]]  # the cases to try on one shape

_MOST_SHRINKS = 200  # calls
_LIMITS = "If it takes only some shapes, declare head_widths, equal_lengths or max_length."
_ARRAYS = 'It was given NumPy arrays. If it takes others, declare arrays="torch" or arrays="jax".'


@dataclass
class Search:
    runner: AttentionRunner
    test: Test
    vary: Vary = lambda shape: [shape]
    large: bool = False  # whether the shapes that cost most are tried too
    explains: bool = True  # whether a cause is sought among wrong equations
    tried: list[AttentionCase] = field(default_factory=list)

    def run(self) -> Finding:
        trial, subject = self.runner.trial, self.runner.subject
        examples = 0 if compiles_each_shape(subject) else trial.effort(3, 10, 200)
        found = falsify(
            trial, drawn(subject), self._try_shape, examples, 0, planned(trial, self.large)
        )
        if found is None:
            return passed(self._how_hard())
        first = self.tried[-1]
        if found[1].verdict is Verdict.FAIL and (random := chance(self.runner, first)):
            return random
        smallest, finding = self._shrink(first, found[1])
        if finding.verdict is Verdict.ERROR:
            return finding.plus(note=f"On {smallest}. {self._advice(finding)}")
        cause = likely_cause(self.runner, smallest, first) if self.explains else ""
        return finding.plus(note=cause and f"Likely cause: {cause}.")

    def _try_shape(self, shape: AttentionCase) -> Finding | None:
        for case in self.vary(shape):
            self.tried.append(case)
            if finding := self.test(case):
                return finding
        return None

    def _shrink(self, case: AttentionCase, finding: Finding) -> tuple[AttentionCase, Finding]:
        """Planned cases need it too, so it is not left to Hypothesis."""
        subject, seen = self.runner.subject, {case}
        waiting = case.smaller(subject)
        while (smaller := next(waiting, None)) and len(seen) < _MOST_SHRINKS:
            if smaller in seen or not smaller.suits(subject):
                continue
            seen.add(smaller)
            try:
                again = self.test(smaller)
            except Stop as stop:
                again = stop.finding
            if again and again.verdict is finding.verdict:
                case, finding, waiting = smaller, again, smaller.smaller(subject)
        return case, finding

    def _advice(self, error: Finding) -> str:
        """If the very first call raises, the arrays may be at fault rather than their shape."""
        if self.runner.subject.arrays != "numpy" or len(self.tried) > 1:
            return _LIMITS
        return _ARRAYS if "ndarray" in error.message else f"{_ARRAYS} {_LIMITS}"

    def _how_hard(self) -> str:
        queries, keys = (max(getattr(c, side) for c in self.tried) for side in ("queries", "keys"))
        widths = ", ".join(map(str, sorted({case.width for case in self.tried})))
        sizes = f"up to {queries:,} queries and {keys:,} keys, at widths {widths}"
        return f"Held on {len(self.tried):,} cases: {sizes}."
