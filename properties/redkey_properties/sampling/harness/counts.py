"""Whether draws fit some steps. That chooses an order or a cause; the judges decide the claims."""

from collections.abc import Iterable

from redkey_properties.engine.statistics import tests_of
from redkey_properties.sampling.harness.draws import Draws
from redkey_properties.sampling.harness.expected import Expected, Steps, expect
from redkey_spec.claims import sampling
from redkey_spec.relations import all_hold

LENIENT = 1e-12  # for one design, and below the level of any one test of a claim


def fits(draws: Draws, expected: Expected, level: float = LENIENT) -> bool:
    counts = draws.against(expected)
    tests = [*tests_of(sampling.allowed(counts)), *tests_of(sampling.frequencies(counts))]
    is_likely = all(test.p_value > level / len(tests) for test in tests)
    return is_likely and all_hold(sampling.reachable(counts))


def explains(steps: Steps, evidence: Iterable[Draws], level: float = LENIENT) -> bool:
    return all(fits(draws, expect(draws.design.logits, steps), level) for draws in evidence)
