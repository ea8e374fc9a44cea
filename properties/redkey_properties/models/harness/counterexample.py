"""Look for a case that breaks a test; if none does, say how hard it was tried."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from math import ceil

from redkey_properties.engine.findings import Finding, Stop, inconclusive, passed
from redkey_properties.engine.search import falsify
from redkey_properties.models.harness.cases import ModelCase
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_properties.models.harness.search_space import (
    SearchSpace,
    any_case,
    long_cases,
    longest_cases,
    short_cases,
)
from redkey_properties.models.harness.shrink import RULED_OUT, shrink
from redkey_spec.results import Verdict

# Shorter rows can show a fault, but too little for a pass, if a known failure leaves no others.
FEWEST_TOKENS = 4
# The parts of a claim's budget. Most faults show on short rows, which are also the cheapest.
_SHORT, _LONGEST, _LONG, _DRAWN = 0.4, 0.25, 1 / 3, 0.3
# The least that Hypothesis draws for an ordinary claim, by profile. A large model's calls are dear.
_FEWEST_DRAWN, _FEWEST_DRAWN_IF_LARGE = (2, 4, 40), (1, 2, 40)
_MAJOR = 1.5  # a heavier budget weight marks a claim that real code often breaks

# Returns nothing if the claim holds in this case.
Test = Callable[[ModelCase], Finding | None]
# Adds grids and likely causes to a failure. It costs calls, so it runs once, at the end.
Explain = Callable[[ModelCaller, ModelCase, Finding], Finding]


def find_counterexample(
    runner: ModelCaller, space: SearchSpace, test: Test, explain: Explain | None = None
) -> Finding:
    search = _Search(runner, space, test)
    if found := search.run():
        case, finding = shrink(runner, search.outcome, *found)
        if explain and finding.verdict is Verdict.FAIL:
            with suppress(Stop):
                return explain(runner, case, finding)
        return finding
    known = " and ".join(search.avoided)
    if known and max((case.length for case in search.tried), default=0) < FEWEST_TOKENS:
        return inconclusive(f"It rests on {known}, which failed.")
    if not search.tried:
        return inconclusive(f"Rows of {runner.budget.longest:,} tokens are too short to try this.")
    left_out = f" Inputs that may break {known} were left out." if known else ""
    return search.doubt or passed(search.coverage() + left_out)


def with_rounding(finding: Finding, rounding: float) -> Finding:
    """A pass says how large a difference was put down to rounding."""
    if finding.verdict is not Verdict.PASS or not rounding:
        return finding
    return finding.adding(f"Rounding moved outputs by up to {rounding:.0e}.")


class _Search:
    def __init__(self, runner: ModelCaller, space: SearchSpace, test: Test) -> None:
        self.runner, self.space, self.test = runner, space, test
        self.allowance = space.budget_weight * runner.budget.share
        self.tried: list[ModelCase] = []
        self.doubt: Finding | None = None  # the first thing that could not be decided
        self.avoided: dict[str, None] = {}  # the known failures that ruled a case out, in order
        self.planned = 0  # how many of the tried cases were not drawn
        self.spent_on_planned = 0.0

    def outcome(self, case: ModelCase) -> Finding | None:
        """Nothing if the claim holds, and RULED_OUT for a case that it is not tried on."""
        if not self.space.allows(self.runner, case):
            return RULED_OUT
        for claim, smallest in self.runner.trial.avoided.items():
            if case.may_trigger(smallest):
                self.avoided[claim.id] = None
                return RULED_OUT
        self.tried.append(case)
        try:
            return self.test(case)
        except Stop as stop:
            return stop.finding

    def run(self) -> tuple[ModelCase, Finding] | None:
        runner, space = self.runner, self.space
        by_profile = _FEWEST_DRAWN if runner.small else _FEWEST_DRAWN_IF_LARGE
        fewest = ceil(runner.trial.effort(*by_profile) * min(space.budget_weight, 1))
        affordable = int(_DRAWN * self.allowance / runner.budget.cost(1, 1))

        def drawn_enough() -> bool:
            spent = runner.spent - self.spent_on_planned
            return len(self.tried) - self.planned >= fewest and spent >= _DRAWN * self.allowance

        return falsify(
            runner.trial,
            any_case(runner, space),
            self._failure,
            max(fewest, affordable),
            shrinks=0,  # left to `shrink`, which takes planned cases too
            explicit=self._planned_cases(),
            until=drawn_enough,
            skip_simplest=True,
        )

    def _failure(self, case: ModelCase) -> Finding | None:
        finding = self.outcome(case)
        if finding is None or finding.verdict.broken:
            return finding
        if finding is not RULED_OUT:
            self.doubt = self.doubt or finding
        return None

    def _planned_cases(self) -> Iterator[ModelCase]:
        runner, space = self.runner, self.space
        # However slow the model, a major claim is tried on two kinds of padding.
        paths = min(len(space.paddings), 2 if space.budget_weight > _MAJOR else 1)
        for cases, part, at_least in (
            (space.try_first, 0, len(space.try_first)),
            (short_cases(runner, space), _SHORT, paths),
            (space.always_try, 0, len(space.always_try)),
            (longest_cases(runner, space), _LONGEST, int(space.try_longest)),
            (long_cases(runner, space), _LONG, 0),
        ):
            limit, due = runner.spent + part * self.allowance, len(self.tried) + at_least
            for case in cases:
                affordable = runner.spent + 2 * runner.cost(case) <= limit  # a test takes two calls
                if (affordable or len(self.tried) < due) and case not in self.tried:
                    yield case
        self.planned, self.spent_on_planned = len(self.tried), runner.spent

    def coverage(self) -> str:
        lengths, limit = [case.length for case in self.tried], self.runner.model.max_length
        span = " to ".join(dict.fromkeys(f"{length:,}" for length in (min(lengths), max(lengths))))
        inputs = "1 input" if len(lengths) == 1 else f"{len(lengths)} inputs"
        words = [f"Held on {inputs} of {span} tokens"]
        if max(lengths) < limit:
            words[0] += f" (of {limit:,})"
        if (rows := max(case.rows for case in self.tried)) > 1:
            words.append(f"in batches of up to {rows}")
        if sides := sorted({case.padding for case in self.tried} - {"none"}):
            words.append(f"with {'/'.join(sides)} padding")
        return f"{', '.join(words)}. Hypothesis drew {len(lengths) - self.planned} of them."
