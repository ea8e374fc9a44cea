"""How far rounding may move a server's log-probabilities, in nats."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from redkey_properties.engine.noise import DEEP, Noise, of_a_network
from redkey_properties.serving.rescoring import Original, Rescored
from redkey_properties.subjects.server import Server
from redkey_spec.inputs import Floats
from redkey_spec.precision import ALLOWANCE, PRECISIONS

# From the finest. One fits if the server's typical gap is within this part of its allowance.
_LADDER, _FITS = ("float32", "float16", "bfloat16", "int8-blocks"), 3 / 4
_ASSUMED = "int8-blocks"  # where it can't be told: the coarsest that users take for harmless
_LEAST = 1e-4  # a server may print few digits
_USUAL = 0.9  # of the tokens, whose rounding is the measure: some are far more sensitive
_TOP = 20
# With no emulation: the size of usual logits, and a bound that 8 and 16 bits keep well within.
_LOGITS, _OF_A_BLACK_BOX = 8, 0.25


class Yardstick(NamedTuple):
    """Of a server beside its original."""

    noise: Noise
    words: str  # how the precision is known, if it is not declared
    # Faults hide in the rounding of 4 bits, so that is never allowed unasked.
    may_have_few_bits: bool

    @classmethod
    def of(
        cls, original: Original, server: Server, rows: list[Rescored], firsts: list[Rescored]
    ) -> "Yardstick":
        """`rows` are replies to usual prompts, and `firsts` to prompts of one token.

        Rounding acts there too, but a fault in positions, masks or a cache can't pass for it.
        """
        precision, words, few_bits = server.precision or _ASSUMED, "", False
        if not server.precision and firsts and original.emulation:
            fitting = next((name for name in _LADDER if _fits(original, firsts, name)), None)
            few_bits = not fitting and all(_fits(original, each, "int4") for each in (firsts, rows))
            precision = fitting or _ASSUMED
            words = f"By an estimate, it rounds as {fitting or 'a format of few bits'} does."
            words *= bool(fitting) or few_bits
        elif not server.precision:
            words = f"Its precision can't be told, so it is allowed the rounding of {precision}."
        noise = _emulated(original, rows, precision)
        # Once its quality is accepted, only what is far beyond its usual gap is a fault.
        if server.max_kl and (usual := ALLOWANCE * typical_gap(rows)) > noise.bound:
            noise = Noise.usual(PRECISIONS[_ASSUMED], usual, verb="and its usual loss explain")
        return cls(noise, words, few_bits)


def typical_gap(rows: Sequence[Rescored]) -> float:
    gaps = np.concatenate([gaps_between(row.originals, row.values) for row in rows])
    return float(np.median(gaps)) if len(gaps) else 0.0


def gaps_between(one: Floats, other: Floats) -> Floats:
    """[N,K] -> [N], the RMS over the tokens that both list."""
    squares = np.square(other - one)
    return np.asarray(
        np.sqrt(np.nansum(squares, axis=1) / (~np.isnan(squares)).sum(axis=1).clip(1))
    )


def of_a_black_box(precision: str | None) -> Noise:
    facts = PRECISIONS[precision] if precision else replace(PRECISIONS[_ASSUMED], name="usual")
    return Noise.usual(facts, min(_LOGITS * facts.ceiling, _OF_A_BLACK_BOX))


def _fits(original: Original, rows: Sequence[Rescored], precision: str) -> bool:
    rounding = max(float(np.median(_rounding(original, rows, precision))), _LEAST)
    return typical_gap(rows) <= _FITS * PRECISIONS[precision].allowance * rounding


def _emulated(original: Original, rows: Sequence[Rescored], precision: str) -> Noise:
    if not original.emulation:
        return of_a_black_box(precision)
    rounding = max(float(np.quantile(_rounding(original, rows, precision), _USUAL)), _LEAST)
    routers = (original.model.layers or DEEP) * original.emulation.routed
    return Noise.emulated(PRECISIONS[precision], lambda: rounding, **of_a_network(routers))


def _rounding(original: Original, rows: Sequence[Rescored], precision: str) -> Floats:
    """How far that precision moves the original's own likeliest tokens."""
    gaps = []
    for row in rows:
        ids, exact = (*row.prompt, *row.written), row.logprobs[: len(row.written) or 1]
        is_plain = precision in ("float32", "float64")
        rounded = exact if is_plain else original.logprobs(ids, len(row.logprobs), precision)
        rounded = rounded[: len(exact)]
        top = np.argpartition(-exact, _TOP, axis=1)[:, :_TOP]
        gaps.append(gaps_between(*(np.take_along_axis(x, top, axis=1) for x in (exact, rounded))))
    return np.concatenate(gaps)
