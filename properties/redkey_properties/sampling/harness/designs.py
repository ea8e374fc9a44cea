"""Logits on which each setting matters.

In a model's logits, the token at the edge of a filter is too rare for its fate to show. Here it is
as likely as it can be, and only just inside the filter or only just outside.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil, inf, log

import numpy as np

from redkey_impl.weights import round_to_bfloat16
from redkey_properties.engine.trial import Trial
from redkey_properties.sampling.harness.expected import (
    SLACK,
    Steps,
    expect,
    finest_unit,
    unfiltered,
    unit,
    value_of,
)
from redkey_properties.subjects.sampler import Sampler
from redkey_spec.inputs import Floats
from redkey_spec.softmax import softmax

_MARGIN = 5 * SLACK  # how far inside or outside a filter its edge is put
_FAR = 60  # below the designed tokens, the others have no chance that could ever show
_NEAR_ZERO = 64  # times nearer to 0, half precision still tells a filter's edge
_USUAL_WIDTH = 80  # above the top-k that libraries apply unasked: 40, 50 or 64
_WIDE = 66_000  # beyond 16-bit ids; a few such rows are sent if the vocabulary is not declared
WHOLE_VOCABULARY = "a whole vocabulary"

# By profile: the most logits in a sample, and its size beside the default one's.
MOST_LOGITS, _SIZE = (1e8, 3e8, 3e9), (0.25, 1, 4)
_CHEAP_DRAWS, _CHEAP_LOGITS = 20_000, 2e6  # a sample is filled up to the lesser of these
_FEW, _SOME, _MOST_DRAWS = 24, 100, 120_000  # from one design
_DRAWS_FOR_SHARE = 50_000  # show 2 points in a share, where the temperature is out of reach
_EDGE_DRAWS = 6  # of the token at an edge, on average, so that it shows 997 times in 1,000
_RAREST_EDGE = 1e-3
_TAIL_DRAWS = _SOME, _SOME, 4 * _SOME  # by profile; with more, the tail can lie deeper
_DUE_TO_EACH = 25  # of those draws, to the leader and to its tail, so that neither can go missing
# An error of 5% in the temperature is to move a share by 10 standard errors; the test needs 8.5.
_INFORMATION = (10 / 0.05) ** 2


@dataclass(frozen=True, eq=False)
class Design:
    name: str
    logits: Floats  # [N] float32, the likeliest first
    rest: float  # the logit of each other token
    width: int  # V
    draws: int = _SOME
    at_edge: bool = False  # whether it is there to show the fate of its last kept token
    constant: float = 0  # added to the row as it is sent


def plan(trial: Trial[Sampler], steps: Steps, rounds: bool) -> list[Design]:
    """The first design is the one that says most about the temperature."""
    designer = Designer(trial, steps, rounds)
    first, others = designer.for_temperature(), list(designer.others())
    size, width = trial.effort(*_SIZE), designer.width
    affordable = trial.effort(*MOST_LOGITS) / width
    cheap = min(_CHEAP_DRAWS, _CHEAP_LOGITS / width)
    needed = sum(design.draws for design in others)
    factor = min(max(size * cheap / needed, size, 1), affordable / 2 / needed)
    left = affordable - factor * needed
    return [
        replace(first, draws=max(int(min(size * first.draws, left)), _FEW)),
        *(replace(design, draws=max(int(factor * design.draws), _FEW)) for design in others),
        *designer.wide(),
        *designer.long_tail(trial.effort(*_TAIL_DRAWS)),
    ]


def sensitivity(logits: Floats, steps: Steps) -> tuple[float, float]:
    """The likeliest token's chance, and its change with the logarithm of the temperature."""
    kept = logits[: max(expect(logits, steps).sure, 1)].astype(np.float64)
    chances = unfiltered(kept, steps)
    lead = chances @ (kept[0] - kept) / value_of(steps, "temperature", 1)
    return float(chances[0]), float(chances[0] * lead)


class Designer:
    def __init__(self, trial: Trial[Sampler], steps: Steps, rounds: bool = False) -> None:
        """For a sampler that `rounds` its logits to half precision, they come rounded."""
        self.rounds = rounds
        self.subject, self.rng, self.steps = trial.subject, trial.rng, steps
        self.temperature = value_of(steps, "temperature", 1)
        self.top_k = value_of(steps, "top_k", inf)
        self.top_p, self.min_p = value_of(steps, "top_p", 1), value_of(steps, "min_p", 0)
        # Enough tokens for each filter to keep some and drop some. Even a greedy sampler may ask
        # its library for top_k tokens.
        self.many = max((self.subject.top_k or 0) + 8, min(ceil(4 / self.top_p), 4096), 16)
        if self.top_k > _USUAL_WIDTH:
            self.many = max(self.many, _USUAL_WIDTH)
        self.width = self.subject.vocab_size or self.many
        self.room = self.width - len({int(token) for token in self.subject.special_ids})
        self.many = min(self.many, self.room)
        self.fine = finest_unit(steps)

    def design(self, name: str, logits: Floats, width: int = 0) -> Design:
        """At a level of its own, so that no row can borrow another's threshold."""
        level = self.rng.uniform(-6, 6) * self.fine / (_NEAR_ZERO if self.rounds else 1)
        ranked = (np.sort(logits)[::-1][: width or self.room] + level).astype(np.float32)
        ranked = round_to_bfloat16(ranked) if self.rounds else ranked
        rest = float(ranked[-1]) - _FAR * max(self.temperature, 1)
        return Design(name, ranked, rest, width or self.width)

    def edge(self, name: str, logits: Floats) -> Design:
        """With enough draws to see its last kept token, and its first dropped one if that stays."""
        design = self.design(name, logits)
        rarest = unfiltered(design.logits[: expect(design.logits, self.steps).sure + 1], self.steps)
        return replace(
            design, draws=ceil(_EDGE_DRAWS / max(rarest[-1], _RAREST_EDGE)), at_edge=True
        )

    def flat(self, count: int) -> Floats:
        """Nearly equal logits, of which those around top-k's edge are never tied."""
        ranks = np.arange(count)
        gaps = _MARGIN * (ranks - self.top_k + 2).clip(0, 3)
        return np.asarray(-ranks * min(2 * _MARGIN, 0.5 / count) - gaps)

    def leading(self, most: int) -> Iterator[Floats]:
        """One token ahead of up to `most` others, by leads that the filters may allow."""
        for count in {min(4**power, most) for power in range(11)} - {0}:
            leads = [(log(count) + extra) * self.temperature for extra in (-1, 0, 0.5, 1, 2.4)]
            spread = 0.5 * self.flat(count) * self.fine
            if self.min_p:
                leads.append((-log(self.min_p) - _MARGIN) * unit(self.steps, "min_p") + spread[-1])
            if self.top_p < 1:  # the leader must stay short of p, or it alone is kept
                odds = (_log_odds(part * self.top_p) for part in (0.5, 0.9))
                leads += [(log(count) + each) * unit(self.steps, "top_p") for each in odds]
            yield from (np.append(0, spread - lead) for lead in leads if lead > 0)

    def for_temperature(self) -> Design:
        """One token against many: the further it can lead them, the more its share tells."""
        most = int(min(self.top_k, self.room)) - 1
        candidates = [np.array([0, -self.temperature]), *self.leading(most)]

        def information(logits: Floats) -> float:
            chance, change = sensitivity(logits, self.steps)
            return change**2 / (chance * (1 - chance)) if chance < 1 else 0

        best = max(candidates, key=information)
        draws = _INFORMATION / information(best) if information(best) else _SOME
        draws = draws if draws <= _MOST_DRAWS else _DRAWS_FOR_SHARE
        return replace(self.design("one leading token", best), draws=ceil(draws))

    def for_independence(self) -> Design:
        """About three tokens are kept, and are equally likely: then a match tells most."""
        count = min(ceil(2.5 / self.top_p), self.room)
        return self.design("a few like tokens", 0.01 * self.flat(count) * self.fine)

    def others(self) -> Iterator[Design]:
        yield self.edge("nearly equal logits", self.flat(self.many) * self.fine)
        yield self.design("random logits", self.rng.normal(0, 2 * self.temperature, self.many))
        # What merely looks like another temperature among many tokens does not among two.
        apart = self.design("two tokens far apart", np.array([0, -2.4 * self.temperature]))
        yield replace(apart, draws=2 * _SOME)
        if self.top_p < 1:
            for count in sorted({min(max(ceil(1.5 / self.top_p), 3), self.many), self.many}):
                yield from self._at_top_p(count)
        if self.min_p:
            yield from self._at_min_p()
        tied = int(min(self.top_k, self.many - 4)) + 1 if self.top_k < inf else 3
        yield self.design("tied likeliest tokens", np.append(np.zeros(max(tied, 2)), -self.fine))
        yield self.design("tied pairs", np.arange(self.many) // 2 * -0.05 * self.fine)
        for count in 1, 3:
            name = f"{'a few finite logits' if count > 1 else 'one logit'} among minus infinity"
            few = self.design(name, self.flat(count)[: self.room - 1] * self.fine)
            yield replace(few, rest=-inf)

    def wide(self) -> Iterator[Design]:
        """For what only a real vocabulary shows: a hidden limit on the candidates or on the ids."""
        width = self.subject.vocab_size or max(_WIDE, self.width)
        count = width - (self.width - self.room)
        for name, tokens, draws in (WHOLE_VOCABULARY, count, 40), ("two tokens", 2, 12):
            design = self.design(name, self.flat(tokens) * self.fine, count)
            yield replace(design, width=width, draws=draws)

    def long_tail(self, draws: int) -> Iterator[Design]:
        """A leader, and tokens so far below it that only their number gives them weight.

        Coarse noise and a cut of rare tokens show here. If the vocabulary or top-k is declared, the
        first design has as long a tail as there can be.
        """
        if self.subject.vocab_size or self.top_k < inf:
            return
        longer = (logits for logits in self.leading(_WIDE - 1) if len(logits) > self.width)
        for logits in sorted(longer, key=lambda logits: logits[1]):  # the deepest tail first
            chance, _ = sensitivity(logits, self.steps)
            if min(chance, 1 - chance) * draws >= _DUE_TO_EACH:
                yield replace(self.design("a leader and a long tail", logits, _WIDE), draws=draws)
                return

    def _at_top_p(self, count: int) -> Iterator[Design]:
        """The first tokens are lifted until they hold p of what top-k leaves."""
        logits = self.flat(count)
        held = np.cumsum(softmax(logits[: int(min(self.top_k, count))]))[:-1]
        if first := int(np.sum(held <= self.top_p)):
            lift = _log_odds(self.top_p) - _log_odds(held[first - 1])
            for side, margin in ("short of", -_MARGIN), ("past", _MARGIN):
                lifted = logits + (lift + margin) * (np.arange(count) < first)
                name = f"{first} of {count} tokens just {side} top_p"
                yield self.edge(name, lifted * unit(self.steps, "top_p"))

    def _at_min_p(self) -> Iterator[Design]:
        scale, level = unit(self.steps, "min_p"), log(self.min_p)
        count = int(min(self.top_k - 1, self.many - 1, ceil(1 / self.min_p), 16))
        apart = _MARGIN + 2 * SLACK * np.arange(count)
        yield self.edge("tokens just above min_p", np.append(0, level + apart) * scale)
        yield self.edge("tokens just below min_p", np.append(0, level - apart) * scale)
        if self.top_p < 1:  # top-p keeps the one above only while those below still count
            first = min(ceil(1.1 * self.min_p * self.top_p / (1 - self.top_p)), self.many)
            logits = np.concatenate([self.flat(first), [level + _MARGIN], level - apart])
            yield self.edge("tokens on both sides of min_p", logits * scale)


def _log_odds(chance: float) -> float:
    return log(chance / (1 - chance))
