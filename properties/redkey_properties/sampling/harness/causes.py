"""Explanations of a sampler's draws. One is offered only if the draws of every design fit it."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from math import inf
from typing import Any

import numpy as np

from redkey_properties.engine.diagnose import Cause, because, diagnose
from redkey_properties.engine.findings import Finding
from redkey_properties.engine.judges import judged
from redkey_properties.engine.statistics import BinomialTest, tests_of
from redkey_properties.sampling.harness.caller import RepeatingCaller, SamplerCaller
from redkey_properties.sampling.harness.counts import explains, fits
from redkey_properties.sampling.harness.designs import WHOLE_VOCABULARY
from redkey_properties.sampling.harness.draws import Draws
from redkey_properties.sampling.harness.expected import (
    Expected,
    Steps,
    expect,
    in_words,
    unfiltered,
    value_of,
)
from redkey_properties.sampling.harness.sample import other_orders
from redkey_spec.claims import sampling
from redkey_spec.claims.sampling import Step
from redkey_spec.evidence import Rows
from redkey_spec.inputs import Floats, Ids
from redkey_spec.softmax import softmax

_STRICT = 1e-4  # the level at which a cause is dropped: to name none is better than a wrong one
_FEWEST_ALIKE = 10  # stray draws, for their all being one id to be no coincidence
_FEWEST_MATCHES = 40  # of neighbours, likewise
_DRAWS_FOR_EDGE = 200  # tell a filter's sharp edge from draws that only thin out with the rank
_TOP_PS = [thousandths / 1000 for thousandths in range(1, 1000)]
_ENDS = {"first": 0, "last": -1}  # of the ids

Sampled = tuple[Steps, Sequence[Draws]]  # an order of the declared settings, and the evidence


def _changed(steps: Steps, keyword: str, **changes: Any) -> Steps:
    return [step._replace(**changes) if step.keyword == keyword else step for step in steps]


def _without(steps: Steps, keyword: str) -> Steps:
    return [step for step in steps if step.keyword != keyword]


def _with_top_k(steps: Steps, k: float) -> Steps:
    return [Step("top_k", sampling.top_k, k), *_without(steps, "top_k")]


def _with_top_p(steps: Steps, p: float) -> Steps:
    return _changed(steps, "top_p", value=p)


def _with_temperature(steps: Steps, value: float) -> Steps:
    if len(_without(steps, "temperature")) == len(steps):
        return [Step("temperature", sampling.temperature, value), *steps]
    return _changed(steps, "temperature", value=value)


def _top_p_with(more: int) -> Callable[[Floats, float], Floats]:
    def top_p(logits: Floats, p: float) -> Floats:
        kept = int(np.isfinite(sampling.top_p(logits, p)).sum())
        return sampling.top_k(logits, max(kept + more, 1))

    return top_p


def _absolute_min_p(logits: Floats, p: float) -> Floats:
    return sampling.min_p(logits, min(p / softmax(logits).max(), 1))


def _if_it_has(*keywords: str) -> Callable[[Sampled], list[None]]:
    return lambda sampled: [None] * ({*keywords} <= {step.keyword for step in sampled[0]})


def _k(steps: Steps) -> float:
    return value_of(steps, "top_k", inf)


def _temperature(steps: Steps) -> float:
    return value_of(steps, "temperature", 1)


# In these tables, a body gives the steps that have the mistake.
MISTAKES = (
    Cause(
        "sampling.ignored",
        "{value} is ignored",
        _without,
        lambda sampled: [step.keyword for step in sampled[0] if _k(sampled[0]) > 1],
    ),
    Cause(
        "sampling.temperature_multiplies",
        "the temperature multiplies the logits",
        lambda steps, _: _with_temperature(steps, 1 / _temperature(steps)),
        _if_it_has("temperature"),
    ),
    Cause(
        "sampling.temperature_twice",
        "the temperature twice divides the logits",
        lambda steps, _: _with_temperature(steps, _temperature(steps) ** 2),
        _if_it_has("temperature"),
    ),
    Cause(
        "sampling.top_k_off_by_one",
        "top_k is off by one, and keeps {value:.0f} tokens",
        _with_top_k,
        lambda sampled: sorted({_k(sampled[0]) - 1, _k(sampled[0]) + 1} - {0, inf}),
    ),
    Cause(
        "sampling.greedy",
        "it always takes the likeliest token, as at temperature 0",
        _with_top_k,
        lambda sampled: [1] * (_k(sampled[0]) > 2),
    ),
    Cause(
        "sampling.crossing_dropped",
        "top_p drops the token that crosses p",
        lambda steps, _: _changed(steps, "top_p", apply=_top_p_with(-1)),
        _if_it_has("top_p"),
    ),
    Cause(
        "sampling.top_p_one_more",
        "top_p keeps one token too many",
        lambda steps, _: _changed(steps, "top_p", apply=_top_p_with(+1)),
        _if_it_has("top_p"),
    ),
    Cause(
        "sampling.top_p_before_top_k",
        "the chances are not renormalised after top_k, or top_p comes before it",
        lambda steps, _: sorted(steps, key=lambda step: step.keyword == "top_k"),
        _if_it_has("top_k", "top_p"),
    ),
    Cause(
        "sampling.absolute_min_p",
        "min_p is taken as a chance, not as a share of the likeliest token's",
        lambda steps, _: _changed(steps, "min_p", apply=_absolute_min_p),
        _if_it_has("min_p"),
    ),
)


def _narrowest(sampled: Sampled, values: Sequence[float], changed: Any) -> Sequence[float]:
    """The first of these values of a filter that keeps every token drawn, if one does."""
    steps, evidence = sampled
    untied = [draws for draws in evidence if draws.design.logits[0] > draws.design.logits[1]]

    def keeps_all(value: float) -> bool:
        chances = (sampling.chances(draws.design.logits, changed(steps, value)) for draws in untied)
        pairs = zip(untied, chances, strict=True)
        return all(np.append(due, 0)[draws.counts > 0].all() for draws, due in pairs)

    return values[bisect_left(values, True, key=keeps_all) :][:1]


def _top_ks(is_declared: bool) -> Callable[[Sampled], Sequence[float]]:
    def values(sampled: Sampled) -> Sequence[float]:
        most = max(len(draws.design.logits) for draws in sampled[1]) // 2
        applies = is_declared == (_k(sampled[0]) < inf)
        return _narrowest(sampled, range(1, most), _with_top_k) if applies else ()

    return values


OTHER_FILTERS = (
    Cause(
        "sampling.other_top_k",
        "it has another top_k: the draws fit {value:,}",
        _with_top_k,
        _top_ks(is_declared=True),
    ),
    Cause(
        "sampling.default_top_k",
        "it keeps only about {value:,} tokens, as a default top_k would",
        _with_top_k,
        _top_ks(is_declared=False),
    ),
    Cause(
        "sampling.other_top_p",
        "it has another top_p: the draws fit {value:g}",
        _with_top_p,
        lambda sampled: _if_it_has("top_p")(sampled) and _narrowest(sampled, _TOP_PS, _with_top_p),
    ),
)


def _temperatures(sampled: Sampled) -> Sequence[float]:
    """The likeliest gives the mean logit of the first design's draws, among those tokens."""
    steps, (draws, *_) = sampled
    logits = draws.design.logits[: draws.ranks.max() + 1].astype(np.float64)
    if len(logits) < 2 or draws.counts[-1]:
        return ()
    mean, values = logits[draws.ranks].mean(), _temperature(steps) * np.geomspace(0.01, 100, 2**16)
    index = bisect_left(
        values[:-1], True, key=lambda value: softmax(logits / value) @ logits < mean
    )
    # A filter's edge may hang on a finer difference than the estimate can tell.
    return [values[index] * (1 + 0.005 * step) for step in sorted(range(-6, 7), key=abs)]


OTHER_TEMPERATURE = Cause(
    "sampling.other_temperature",
    "its temperature is about {value:.3g}",
    _with_temperature,
    _temperatures,
)


def _softmax_twice(sampled: Sampled, _: None) -> bool:
    """Its draws are nearly even, so they must also be told from draws that ignore the logits."""
    steps, evidence = sampled

    def fit(draws: Draws, scale: float) -> bool:
        logits = draws.design.logits
        weights = np.exp(scale * sampling.chances(logits, steps))
        weights = np.append(weights, draws.design.width - len(logits))  # the others weigh exp(0)
        due = weights / weights.sum()
        return fits(draws, Expected(len(due), len(due), due, due, rounding=0), _STRICT)

    return all(fit(each, 1) for each in evidence) and not all(fit(each, 0) for each in evidence)


def _returns_places(sampled: Sampled, _: None) -> bool:
    def as_ranks(draws: Draws) -> Draws:
        ranks = np.minimum(np.arange(draws.design.width), len(draws.design.logits))
        return Draws(draws.design, ranks[None], draws.layout * 0, draws.ids)

    return explains(sampled[0], map(as_ranks, sampled[1]))


def _ends_of_strays(sampled: Sampled) -> list[str]:
    """The end of the ids at which all stray draws are, if there is one."""
    steps, evidence = sampled
    strays = [x.ids[x.ranks >= expect(x.design.logits, steps).possible] for x in evidence]
    pairs = list(zip(evidence, strays, strict=True))
    are_at = {
        end: all((ids == _ENDS[end] % draws.design.width).all() for draws, ids in pairs)
        for end in _ENDS
    }
    return [end for end in _ENDS if are_at[end] and sum(map(len, strays)) >= _FEWEST_ALIKE]


def _takes_what_was_dropped(token: int, steps: Steps, draws: Draws) -> bool:
    """Whether this id, where it is dropped, is drawn as often as all dropped tokens would be."""
    expected, chances = expect(draws.design.logits, steps), unfiltered(draws.design.logits, steps)
    ids = draws.ids[draws.layouts[draws.layout, token] >= expected.possible]
    hits = int(np.sum(ids == token % draws.design.width))
    least = chances[expected.possible :].sum() - expected.rounding
    most = chances[expected.sure :].sum() + expected.rounding
    return BinomialTest("stray draws", hits, len(ids), least, most).p_value > _STRICT


# Here a body says itself whether the draws fit.
OF_THE_DRAW = (
    Cause(
        "sampling.softmax_twice",
        "the softmax is applied twice, so chances are taken for logits",
        _softmax_twice,
    ),
    Cause(
        "sampling.sorted_place",
        "it returns the token's place in the sorted logits, not its id",
        _returns_places,
    ),
    Cause(
        "sampling.not_renormalised",
        "the chances are not renormalised after filtering, and what the dropped tokens had falls "
        "to the {value} id",
        lambda x, end: all(_takes_what_was_dropped(_ENDS[end], x[0], draws) for draws in x[1]),
        _ends_of_strays,
    ),
)


def _all_that_fit(failure: Finding, causes: Sequence[Cause], sampled: Sampled) -> Finding:
    steps, evidence = sampled
    for cause in causes:
        for value in cause.values(sampled):
            if explains(cause.body(steps, value), evidence, _STRICT):
                failure = because(failure, cause, value)
    return failure.plus(note="The draws fit each of these alone." * (len(failure.causes) > 1))


def _of_a_setting(failure: Finding, sampled: Sampled, wide: Callable[[], Draws]) -> Finding:
    steps, evidence = sampled
    named = _all_that_fit(failure, MISTAKES, sampled)
    # A value that is fitted to a few draws from a wide row may fit them by its very choice.
    if not named.causes and _all_that_fit(failure, OTHER_FILTERS, sampled).causes:
        named = _all_that_fit(failure, OTHER_FILTERS, (steps, [*evidence, wide()]))

    def reproduces(cause: Cause, value: float) -> bool:
        return explains(cause.body(steps, value), evidence, _STRICT)

    return named if named.causes else diagnose(failure, [OTHER_TEMPERATURE], sampled, reproduces)


def of_the_draws(sampler: SamplerCaller, case: Any, failure: Finding) -> Finding:
    failure, sample = sampler.with_stray_draws(failure), sampler.sample
    steps, evidence = sample.steps, sample.evidence
    whole = next(design for design in sample.draws if design.name == WHOLE_VOCABULARY)
    wide = cache(lambda: sample.again(whole, _DRAWS_FOR_EDGE))
    for order in steps, *other_orders(steps):
        if explains(order, evidence):  # what failed is not in the ranks, so no setting is to blame
            return failure
        if (named := _of_a_setting(failure, (order, evidence), wide)).causes:
            return named.plus(note=f"Its order is {in_words(order)}." * (order is not steps))
    if (named := diagnose(failure, OF_THE_DRAW, (steps, evidence))).causes:
        return named
    ends = _ends_of_strays((steps, evidence))
    return failure.plus(note=f"Each stray draw is the {ends[0]} id." if ends else "")


def _always_matching(ids: Ids) -> list[BinomialTest]:
    tests = (test for share in sampling.independent(ids) for test in tests_of(share))
    return [test for test in tests if test.hits == test.trials >= _FEWEST_MATCHES]


OF_THE_NOISE = (
    Cause(
        "sampling.reseeded",
        "it is seeded anew on each call, as all calls gave the same ids",
        lambda ids, _: (ids == ids[0]).all(),
    ),
    Cause(
        "sampling.shared_noise",
        "the rows share their noise, as all rows of a call gave the same id",
        lambda ids, _: (ids == ids[:, :1]).all(),
    ),
    Cause(
        "sampling.noise_repeats",
        "its noise repeats, as draws that are {value.at} {value.by} always match",
        lambda ids, test: True,
        _always_matching,
    ),
)


def of_dependent_draws(sampler: RepeatingCaller, case: Any, failure: Finding) -> Finding:
    # Draws that repeat mislead the other tests too, so the clearest speaks for them all.
    clearest = min(sampling.independent(sampler.ids), key=lambda share: tests_of(share)[0].p_value)
    failure = replace(
        failure, message=(alone := judged([clearest])).message, evidence=alone.evidence
    )
    shown = Rows({f"call {index}": sampler.ids[index, :12].tolist() for index in range(3)})
    note = (
        "Equal logits were sent in every row and call. A draw should match its neighbour as often "
        "as it matches a draw from another row of another call."
    )
    return diagnose(failure.plus(shown, note=note), OF_THE_NOISE, sampler.ids)
