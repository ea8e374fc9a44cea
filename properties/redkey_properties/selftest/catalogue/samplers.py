"""Samplers, written as libraries write them: filters on a batch of logits, and then a draw."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Ids
from redkey_impl.weights import round_to_bfloat16
from redkey_properties.reference.objectives import generator
from redkey_properties.reference.samplers import sampler
from redkey_properties.selftest.catalogue import fault, faults, honest
from redkey_properties.subjects.sampler import Sampler

Filter = Callable[[Array], Array]  # [B,V] -> [B,V]

_ALL: dict[str, Any] = {"temperature": 0.7, "top_k": 12, "top_p": 0.9, "min_p": 0.05}


def _softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _heat(temperature: float) -> Filter:
    return lambda logits: logits / temperature


def _top_k(k: int, dropped: float = -np.inf) -> Filter:
    """Tokens that are tied with the last one stay too."""
    return lambda logits: np.where(logits < np.sort(logits)[:, [-k]], dropped, logits)


def _top_p(p: float, crossing: int = 1) -> Filter:
    def keep(logits: Array) -> Array:
        ranked = -np.sort(-logits)
        kept = (_softmax(ranked).cumsum(axis=-1) < p).sum(axis=-1, keepdims=True) + crossing
        last = np.take_along_axis(ranked, kept.clip(1, logits.shape[1]) - 1, axis=-1)
        return np.where(logits < last, -np.inf, logits)

    return keep


def _min_p(p: float) -> Filter:
    return lambda x: np.where(x < x.max(axis=-1, keepdims=True) + np.log(p), -np.inf, x)


def _gumbel(logits: Array) -> Any:
    return (logits + generator().gumbel(size=logits.shape)).argmax(axis=-1)


def _search(chances: Array, uniform: Array = None) -> Any:
    """The inverse CDF, in the precision of the chances."""
    uniform = generator().random((len(chances), 1), chances.dtype) if uniform is None else uniform
    return np.minimum((chances.cumsum(axis=-1) < uniform).sum(axis=-1), chances.shape[1] - 1)


def _inverse_cdf(logits: Array) -> Any:
    return _search(_softmax(logits))


def _sampler(
    *filters: Filter, draw: Callable[[Array], Ids] = _inverse_cdf, **facts: Any
) -> Sampler:
    def sample(logits: Array) -> Ids:
        for apply in filters:
            logits = apply(logits)
        return draw(logits)

    return Sampler(sample, **facts)


@honest
def sampler_by_gumbel_noise() -> Sampler:
    """All four settings, and the largest of the noisy logits."""
    return _sampler(_heat(0.7), _top_k(12), _top_p(0.9), _min_p(0.05), draw=_gumbel, **_ALL)


@honest
def sampler_by_float32_cdf() -> Sampler:
    """Its chances sum to 1 only up to rounding, so once in millions it takes the last id."""
    return _sampler(_heat(1.3), _top_p(0.95), temperature=1.3, top_p=0.95)


@honest
def sampler_by_exponential_race() -> Sampler:
    """Each chance is divided by an exponential draw, in float64, and nothing is filtered."""

    def race(logits: Array) -> Any:
        return (_softmax(logits) / generator().exponential(size=logits.shape)).argmax(axis=-1)

    return _sampler(lambda logits: logits.astype(np.float64), draw=race)


@honest
def sampler_that_keeps_exactly_k() -> Sampler:
    """Of tokens that are tied at the edge, only some stay."""
    return sampler(top_k=5, top_p=0.5)


@honest
def sampler_with_temperature_last() -> Sampler:
    """llama.cpp's order."""
    return _sampler(_top_k(12), _top_p(0.9), _min_p(0.05), _heat(0.7), **_ALL)


@honest
def sampler_with_min_p_first() -> Sampler:
    """Top-p sees only what min-p left."""
    return _sampler(_heat(0.7), _min_p(0.05), _top_k(12), _top_p(0.9), **_ALL)


@honest
def greedy_sampler_with_random_ties() -> Sampler:
    """top_k=1, which draws among the tied likeliest tokens."""
    return _sampler(_top_k(1), top_k=1)


@honest
def greedy_sampler_at_temperature_0() -> Sampler:
    """Its other settings then do nothing."""
    return sampler(temperature=0, top_p=0.9)


@honest
def sampler_that_bans_special_ids() -> Sampler:
    """It takes 40 logits and no other number, and never draws the ids that it declares."""
    ban = np.where(np.isin(np.arange(40), [0, 7]), -np.inf, 0)
    return _sampler(partial(np.add, ban), _min_p(0.1), min_p=0.1, vocab_size=40, special_ids=[0, 7])


faults(
    "sampling.output",
    sampler_squeezes_one_row=(
        "A batch of one row gives a bare number.",
        lambda: _sampler(draw=lambda logits: _inverse_cdf(logits).squeeze()),
    ),
    sampled_ids_overflow_16_bits=(
        "Ids from 32,768 on come back negative.",
        lambda: _sampler(_top_k(8), draw=lambda x: _inverse_cdf(x).astype(np.int16), top_k=8),
    ),
)
faults(
    "sampling.allowed",
    top_k_keeps_one_more=(
        "The threshold is read at index k, not k - 1.",
        lambda: _sampler(_top_k(51), top_k=50),
    ),
    top_k_drops_to_zero=(
        "A dropped token's logit becomes 0, not minus infinity.",
        lambda: _sampler(_top_k(8, dropped=0), top_k=8),
    ),
    top_k_of_the_first_row=(
        "The first row's threshold serves the whole batch.",
        lambda: _sampler(lambda x: np.where(x < np.sort(x[0])[-8], -1e9, x), top_k=8),
    ),
    top_k_drops_every_tied_token=(
        "It keeps what is above token k + 1, which is nothing if more than k are tied.",
        lambda: _sampler(lambda x: np.where(x > np.sort(x)[:, [-9]], x, -np.inf), top_k=8),
    ),
    top_k_of_64_for_50=(
        "The library's default is used, not the declared value.",
        lambda: _sampler(lambda x: _top_k(min(64, x.shape[1]))(x), top_k=50),
    ),
    top_p_of_95_for_90=(
        "The library's default is used, not the declared value.",
        lambda: _sampler(_top_p(0.95), top_p=0.9),
    ),
    sampler_with_softmax_twice=(
        "A draw that expects logits is given chances.",
        lambda: _sampler(_heat(0.7), _softmax, temperature=0.7),
    ),
    top_p_keeps_one_more=(
        "The mask is shifted twice.",
        lambda: _sampler(_top_p(0.9, crossing=2), top_p=0.9),
    ),
    top_p_not_renormalised_after_top_k=(
        "Both filters look at the whole softmax.",
        lambda: _sampler(lambda x: np.minimum(_top_k(12)(x), _top_p(0.9)(x)), top_k=12, top_p=0.9),
    ),
    draw_not_renormalised=(
        "Dropped tokens get the chance 0, and what they had falls to the last id.",
        lambda: _sampler(draw=lambda x: _search(_softmax(x) * np.isfinite(_top_k(8)(x))), top_k=8),
    ),
    sampler_returns_the_sorted_place=(
        "The draw is made among the sorted logits, and is never turned back into an id.",
        lambda: _sampler(lambda logits: -np.sort(-logits), _top_p(0.9), top_p=0.9),
    ),
    greedy_sampler_a_little_warm=(
        "Temperature 0 is raised to 0.01, to avoid dividing by it.",
        lambda: _sampler(_heat(0.01), temperature=0),
    ),
    temperature_last_and_5_percent_high=(
        "It tries to pass for llama.cpp's order.",
        lambda: _sampler(_top_k(12), _top_p(0.9), _min_p(0.05), _heat(0.735), **_ALL),
    ),
    temperature_last_and_top_k_ignored=(
        "It has llama.cpp's order, and no top-k.",
        lambda: _sampler(_top_p(0.9), _min_p(0.05), _heat(0.7), **_ALL),
    ),
    top_k_one_too_many_on_bfloat16_logits=(
        "Rounding is no excuse for it.",
        lambda: _sampler(round_to_bfloat16, _top_k(51), top_k=50),
    ),
)
faults(
    "sampling.reachable",
    top_k_keeps_one_fewer=(
        "Only the tokens above the k-th stay.",
        lambda: _sampler(_top_k(11), top_k=12),
    ),
    default_top_k_left_on=(
        "Only a temperature is declared, but the library's top_k of 50 applies.",
        lambda: _sampler(_heat(0.8), _top_k(50), temperature=0.8),
    ),
    sampler_with_1024_candidates=(
        "For speed, top-p looks at only so many tokens of a real vocabulary.",
        lambda: _sampler(lambda x: _top_k(min(1024, x.shape[1]))(x), _top_p(0.9), top_p=0.9),
    ),
    top_p_drops_the_crossing_token=(
        "The mask is not shifted by one place.",
        lambda: _sampler(_top_p(0.9, crossing=0), top_p=0.9),
    ),
    sampler_that_is_greedy=(
        "Sampling is switched off, and the temperature does nothing.",
        lambda: _sampler(draw=lambda logits: logits.argmax(axis=-1), temperature=0.7),
    ),
    crossing_token_dropped_on_bfloat16_logits=(
        "Top-p stops short of p, and its logits are rounded.",
        lambda: _sampler(round_to_bfloat16, _top_p(0.9, crossing=0), top_p=0.9),
    ),
)
faults(
    "sampling.frequencies",
    sampler_cuts_its_tail=(
        "Logits more than 10 below the largest are dropped, though together they can weigh much.",
        lambda: _sampler(_min_p(np.exp(-10))),
    ),
    temperature_5_percent_high=(
        "With top_k=2, where a temperature shows least.",
        lambda: _sampler(_heat(0.735), _top_k(2), temperature=0.7, top_k=2),
    ),
    temperature_5_percent_low=("With no filter.", lambda: _sampler(_heat(0.95))),
    temperature_multiplies=(
        "The logits are multiplied by it.",
        lambda: _sampler(_heat(1 / 0.8), _top_k(12), temperature=0.8, top_k=12),
    ),
)
faults(
    "sampling.shift",
    sampler_without_the_maximum=(
        "exp of the bare logits overflows.",
        lambda: _sampler(draw=lambda x: _search(np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True))),
    ),
    sampler_clips_its_logits=(
        "Logits are held below 100.",
        lambda: _sampler(lambda logits: np.minimum(logits, 100)),
    ),
)


@fault("sampling.independent")
def sampler_seeded_on_each_call() -> Sampler:
    """The generator is made inside the function, from the same seed."""
    return _sampler(
        draw=lambda x: _search(_softmax(x), np.random.default_rng(0).random((len(x), 1)))
    )


@fault("sampling.independent")
def sampler_rows_share_their_noise() -> Sampler:
    """One row of Gumbel noise is added to the whole batch."""
    return _sampler(draw=lambda x: (x + generator().gumbel(size=x.shape[1])).argmax(axis=-1))


@fault("sampling.independent")
def sampler_noise_repeats_every_32_rows() -> Sampler:
    """Each block of rows starts at the same place in the random stream."""
    return _sampler(
        draw=lambda x: _search(_softmax(x), np.resize(generator().random(32), (len(x), 1)))
    )


@fault("sampling.independent")
def sampler_seeded_by_row_plus_step() -> Sampler:
    """Each row gets the noise that the next row had in the call before."""
    noise, steps = np.random.default_rng(0).random(2**16), count()

    def draw(logits: Array) -> Any:
        seeds = (next(steps) + np.arange(len(logits))) % len(noise)
        return _search(_softmax(logits), noise[seeds, None])

    return _sampler(draw=draw)


@fault("sampling.reachable")
def gumbel_noise_from_float16() -> Sampler:
    """Among thousands of uniform numbers, some round to 1, and their noise beats any logit."""

    def draw(logits: Array) -> Any:
        uniform = generator().random(logits.shape, np.float32).astype(np.float16).astype(np.float32)
        return (logits - np.log(1e-20 - np.log(uniform + 1e-20))).argmax(axis=-1)

    return _sampler(draw=draw)


@fault("sampling.reachable")
def gumbel_noise_repeats_every_512_ids() -> Sampler:
    """Each tile of the vocabulary starts at the same place in the random stream."""

    def draw(logits: Array) -> Any:
        noise = generator().gumbel(size=(len(logits), min(logits.shape[1], 512)))
        return (logits + noise[:, np.arange(logits.shape[1]) % 512]).argmax(axis=-1)

    return _sampler(draw=draw)


@fault("sampling.allowed")
def uniform_draw_of_8_bits() -> Sampler:
    """Once in 256 draws it is 0, and the search ends at the first id."""
    return _sampler(
        draw=lambda x: _search(_softmax(x), generator().integers(256, size=(len(x), 1)) / 256)
    )


@fault("sampling.reachable")
def min_p_is_absolute() -> Sampler:
    """Tokens whose own chance is below min_p are dropped."""

    def keep(logits: Array) -> Array:
        likeliest = logits == logits.max(axis=-1, keepdims=True)
        return np.where(likeliest | (_softmax(logits) >= 0.05), logits, -np.inf)

    return _sampler(keep, min_p=0.05)


@fault("sampling.frequencies")
def gumbel_noise_subtracted() -> Sampler:
    """The noise has the wrong sign, which is right for two tokens only."""
    return _sampler(
        _top_k(4), draw=lambda x: (x - generator().gumbel(size=x.shape)).argmax(-1), top_k=4
    )


@fault("sampling.frequencies")
def uniform_draw_stops_short() -> Sampler:
    """The random number never exceeds 0.95, so the highest ids are drawn too seldom."""
    return _sampler(draw=lambda x: _search(_softmax(x), 0.95 * generator().random((len(x), 1))))


@fault("sampling.banned")
def minus_infinity_becomes_zero() -> Sampler:
    """Logits that are not finite are cleaned away."""
    return _sampler(partial(np.nan_to_num, neginf=0))


@honest
def sampler_on_bfloat16_logits() -> Sampler:
    """Its logits are rounded, as a bfloat16 model's are."""
    filters = _heat(0.7), _top_k(12), _top_p(0.9), _min_p(0.05)
    return _sampler(round_to_bfloat16, *filters, **_ALL)


@honest
def sampler_heated_in_float16() -> Sampler:
    """Its logits are rounded before the temperature, and again after it."""

    def rounded(logits: Array) -> Array:
        return logits.astype(np.float16).astype(np.float32)

    return _sampler(rounded, _heat(0.8), rounded, _top_k(50), temperature=0.8, top_k=50)
