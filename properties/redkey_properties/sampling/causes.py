"""Explanations of a sampler's draws. One is offered only if every tally fits it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import permutations
from math import inf
from typing import Any

import numpy as np

from redkey_properties.engine.statistics import BinomialTest
from redkey_properties.sampling.counts import EACH, fits
from redkey_properties.sampling.draws import Tally
from redkey_properties.sampling.expected import Expected, Steps, expect, unfiltered, value_of
from redkey_spec.claims import sampling
from redkey_spec.claims.sampling import Step
from redkey_spec.inputs import Floats
from redkey_spec.softmax import softmax

_STRICT = 1e-4  # the level at which a cause is dropped: to name none is better than a wrong one
_FEWEST_ALIKE = 10  # stray draws, for their all being one id to be no coincidence
_TOP_PS = [thousandths / 1000 for thousandths in range(1, 1000)]


def explains(steps: Steps, tallies: Sequence[Tally], level: float = EACH) -> bool:
    return all(fits(tally, expect(tally.design.logits, steps), level) for tally in tallies)


def other_orders(steps: Steps) -> list[Steps]:
    """Top-k stays first. Only top-p could tell, and top-p before it is top-p not renormalised."""
    first = [step for step in steps if step.keyword == "top_k"]
    orders = list(permutations(step for step in steps if step.keyword != "top_k"))[1:]
    orders.sort(key=lambda order: order[-1].keyword != "temperature")  # llama.cpp's is the usual
    return [(*first, *order) for order in orders]


def in_words(steps: Steps) -> str:
    return ", ".join(step.keyword for step in steps)


def likely_cause(steps: Steps, tallies: Sequence[Tally], more: Callable[[], Tally]) -> str:
    """A sentence, or nothing. `more` gives further draws from a whole vocabulary."""
    for order in steps, *other_orders(steps):
        if explains(order, tallies):  # what failed is not in the ranks, so no setting is to blame
            return ""
        mistakes = _mistakes(order)
        named = [words for words, wrong in mistakes if explains(wrong, tallies, _STRICT)]
        # A value that is fitted to a few draws from a wide row may fit them by its very choice.
        if not named and any(_other_filters(order, tallies)):
            named = list(_other_filters(order, [*tallies, more()]))
        if cause := "; or ".join(named) or _other_temperature(order, tallies):
            also = "" if order is steps else f" Its order is {in_words(order)}."
            return f"Likely cause: {cause}.{also}"
    if _softmax_twice(steps, tallies):
        return "Likely cause: the softmax is applied twice, so chances are taken for logits."
    return _wrong_ids(steps, tallies)


def _changed(steps: Steps, keyword: str, **changes: Any) -> Steps:
    return [step._replace(**changes) if step.keyword == keyword else step for step in steps]


def _with_top_k(steps: Steps, k: float) -> Steps:
    return [Step("top_k", sampling.top_k, k), *(step for step in steps if step.keyword != "top_k")]


def _mistakes(steps: Steps) -> Iterator[tuple[str, Steps]]:
    for step in steps:
        if len(steps) > 1 or (step.keyword, step.value) != ("top_k", 1):
            yield f"{step.keyword} is ignored", [other for other in steps if other is not step]
    if (temperature := value_of(steps, "temperature", 1)) != 1:
        for words, value in ("multiplies", 1 / temperature), ("twice divides", temperature**2):
            yield f"the temperature {words} the logits", _changed(steps, "temperature", value=value)

    k = value_of(steps, "top_k", inf)
    for kept in sorted({k - 1, k + 1} - {0, inf}):
        yield f"top_k is off by one, and keeps {kept:.0f} tokens", _with_top_k(steps, kept)
    if k > 2:
        yield "it always takes the likeliest token, as at temperature 0", _with_top_k(steps, 1)

    if value_of(steps, "top_p", 1) < 1:
        yield "top_p drops the token that crosses p", _changed(steps, "top_p", apply=_short_of_p)
        yield "top_p keeps one token too many", _changed(steps, "top_p", apply=_one_past_p)
        if k < inf:
            yield (
                "the chances are not renormalised after top_k, or top_p comes before it",
                sorted(steps, key=lambda step: step.keyword == "top_k"),
            )
    if value_of(steps, "min_p", 0):
        absolute = _changed(steps, "min_p", apply=_absolute_min_p)
        yield "min_p is taken as a chance, not as a share of the likeliest token's", absolute


def _kept_by_top_p(logits: Floats, p: float) -> int:
    return int(np.isfinite(sampling.top_p(logits, p)).sum())


def _short_of_p(logits: Floats, p: float) -> Floats:
    return sampling.top_k(logits, max(_kept_by_top_p(logits, p) - 1, 1))


def _one_past_p(logits: Floats, p: float) -> Floats:
    return sampling.top_k(logits, _kept_by_top_p(logits, p) + 1)


def _absolute_min_p(logits: Floats, p: float) -> Floats:
    return sampling.min_p(logits, min(p / softmax(logits).max(), 1))


def _other_filters(steps: Steps, tallies: Sequence[Tally]) -> Iterator[str]:
    """Another top-k or top-p: the narrowest that keeps every token drawn, if all else fits it."""
    untied = [tally for tally in tallies if tally.design.logits[0] > tally.design.logits[1]]

    def narrowest(values: Sequence[float], changed: Callable[[float], Steps]) -> float | None:
        def keeps_all(value: float) -> bool:
            return all(
                sampling.allowed(
                    tally.counts,
                    np.append(sampling.chances(tally.design.logits, changed(value)), 0),
                ).all()
                for tally in untied
            )

        index = bisect_left(values, True, key=keeps_all)
        found = index < len(values) and explains(changed(values[index]), tallies, _STRICT)
        return values[index] if found else None

    k, p = value_of(steps, "top_k", inf), value_of(steps, "top_p", 1)
    top_ks = range(1, max(len(tally.design.logits) for tally in tallies) // 2)
    if kept := narrowest(top_ks, lambda value: _with_top_k(steps, value)):
        if k < inf:
            yield f"it has another top_k: the draws fit {kept:,}, not {k:,.0f}"
        else:
            yield f"it keeps only about {kept:,} tokens, as a default top_k would"
    if p < 1 and (held := narrowest(_TOP_PS, lambda value: _changed(steps, "top_p", value=value))):
        yield f"it has another top_p: the draws fit {held:g}, not {p:g}"


def _other_temperature(steps: Steps, tallies: Sequence[Tally]) -> str:
    """Fitted to the first design, among the tokens that were drawn from it."""
    tally, declared = tallies[0], value_of(steps, "temperature", 1)
    logits = tally.design.logits[: tally.ranks.max() + 1].astype(np.float64)
    if len(logits) < 2 or tally.counts[-1]:
        return ""
    mean, low, high = logits[tally.ranks].mean(), declared / 100, declared * 100
    for _ in range(16):  # the likeliest temperature is the one that gives this mean logit
        middle = (low * high) ** 0.5
        too_hot = softmax(logits / middle) @ logits < mean
        low, high = (low, middle) if too_hot else (middle, high)
    scaled = any(step.keyword == "temperature" for step in steps)
    steps = steps if scaled else [Step("temperature", sampling.temperature, 1), *steps]
    # A filter's edge may hang on a finer difference than the estimate can tell.
    for value in low * (1 + 0.005 * np.array(sorted(range(-6, 7), key=abs))):
        if explains(_changed(steps, "temperature", value=value), tallies, _STRICT):
            return f"its temperature is about {value:.3g}, not {declared:g}"
    return ""


def _softmax_twice(steps: Steps, tallies: Sequence[Tally]) -> bool:
    """Its draws are nearly even, so they must also be told from draws that ignore the logits."""

    def fit(tally: Tally, scale: float) -> bool:
        logits = tally.design.logits
        weights = np.exp(scale * sampling.chances(logits, steps))
        weights = np.append(weights, tally.design.width - len(logits))  # the others weigh exp(0)
        due = weights / weights.sum()
        return fits(tally, Expected(len(due), len(due), due, due, rounding=0), _STRICT)

    return all(fit(tally, 1) for tally in tallies) and not all(fit(tally, 0) for tally in tallies)


def _wrong_ids(steps: Steps, tallies: Sequence[Tally]) -> str:
    """Mistakes between choosing a token and returning its id."""

    def as_ranks(tally: Tally) -> Tally:
        ranks = np.minimum(np.arange(tally.design.width), len(tally.design.logits))
        return Tally(tally.design, ranks[None], tally.layout * 0, tally.ids)

    if explains(steps, [as_ranks(tally) for tally in tallies]):
        return "Likely cause: it returns the token's place in the sorted logits, not its id."
    for end, name in (0, "first"), (-1, "last"):
        at_end = np.concatenate(
            [
                tally.ids[tally.ranks >= expect(tally.design.logits, steps).possible]
                == end % tally.design.width
                for tally in tallies
            ]
        )
        if len(at_end) >= _FEWEST_ALIKE and at_end.all():
            if all(_takes_what_was_dropped(end, steps, tally) for tally in tallies):
                return (
                    "Likely cause: the chances are not renormalised after filtering, "
                    f"and what the dropped tokens had falls to the {name} id."
                )
            return f"Each stray draw is the {name} id."
    return ""


def _takes_what_was_dropped(token: int, steps: Steps, tally: Tally) -> bool:
    """Whether this id, where it is dropped, is drawn as often as all dropped tokens would be."""
    expected, chances = expect(tally.design.logits, steps), unfiltered(tally.design.logits, steps)
    ids = tally.ids[tally.layouts[tally.layout, token] >= expected.possible]
    hits = int(np.sum(ids == token % tally.design.width))
    least = chances[expected.possible :].sum() - expected.rounding
    most = chances[expected.sure :].sum() + expected.rounding
    return BinomialTest("stray draws", hits, len(ids), least, most).p_value > _STRICT
