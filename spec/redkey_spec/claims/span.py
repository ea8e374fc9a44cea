"""T5's span corruption: sentinels replace spans of the text, and the target spells them out.

With `b c` and `f` removed from `a b c d e f`:

    source                      a <0> d e <1> EOS
    target, as in the paper     <0> b c <1> f <2> EOS
    target, as in the code      <0> b c <1> f EOS

The released code removes round(density * length) tokens, at least 1 and never all, in
round(removed / mean_span) spans. It cuts the removed and the kept tokens at random into that many
runs each, and lets them alternate, a kept run first. Its target has a sentinel for each kept run.
"""

from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.contracts import SPAN_REMOVED
from redkey_spec.inputs import Floats, Ids, Mask
from redkey_spec.relations import Clauses, Share
from redkey_spec.row_counts import COUNT_VARIANTS, Count, counts, in_tokens, percent
from redkey_spec.tokens import in_vocabulary, matches

_LAYOUT = "T5, section 3.1.4 and figure 2"
_SPANS = "T5, section 3.3.4"
_CODE = "T5's preprocessors.py"
# The released sampler favours the end. With two spans, the first quarter gets a tenth of the noise.
LEAST_IN_A_QUARTER = 0.08
# On average, rounding moves the number of spans by less than one, and a roll may split a span.
_FEWER_SPANS, _MORE_SPANS = 0.7, 0.9


@dataclass(frozen=True)
class Example:
    """One source and its target, without their padding."""

    source: Ids
    target: Ids
    sentinel_ids: Ids
    eos_id: int | None

    @cached_property
    def marks(self) -> tuple[Mask, Mask]:
        """Where source and target hold sentinels."""
        marks = np.isin(np.concatenate([self.source, self.target]), self.sentinel_ids)
        return marks[: len(self.source)], marks[len(self.source) :]

    @cached_property
    def words(self) -> tuple[Mask, Mask]:
        """Where source and target hold text."""
        in_source, in_target = self.marks
        return ~in_source & (self.source != self.eos_id), ~in_target & (self.target != self.eos_id)

    @cached_property
    def size(self) -> int:
        """How many tokens of text they hold together."""
        return sum(int(np.count_nonzero(words)) for words in self.words)

    @cached_property
    def spans(self) -> int:
        return int(np.count_nonzero(self.marks[0]))

    @property
    def exhausted(self) -> bool:
        return self.spans >= len(self.sentinel_ids)

    @property
    def source_ends(self) -> bool:
        return self.eos_id in self.source[-1:].tolist()

    @cached_property
    def opens(self) -> bool:
        """Whether the target starts with a sentinel, or has no span to announce."""
        return bool(self.marks[1][:1].any() or not self.spans)

    @cached_property
    def closes(self) -> bool:
        return int(np.count_nonzero(self.marks[1])) == self.spans + self.opens

    @cached_property
    def rebuilt(self) -> tuple[Ids, Mask]:
        """The text that source and target spell, and which of its tokens come from the target."""
        in_source, in_target = self.words
        # Kept run i comes before span i, so their turns are 2i and 2i + 1.
        kept_turn = 2 * self.marks[0].cumsum()[in_source]
        span_turn = 2 * (self.marks[1].cumsum()[in_target] - self.opens) + 1
        order = np.concatenate([kept_turn, span_turn]).argsort(kind="stable")
        tokens = np.concatenate([self.source[in_source], self.target[in_target]])
        return tokens[order], order >= len(kept_turn)


@claim("span.output", source=_LAYOUT)
def output(inputs: Iterable[Ids], target: Ids, vocab_size: int | None, ignore_label: int) -> bool:
    """Source and target are rows of ids of the vocabulary, at every length up to the limit.

    The `inputs` are the source and, if there is one, the decoder's input.
    """
    readable = all(in_vocabulary(row, vocab_size).all() for row in inputs)
    return readable and bool(in_vocabulary(target, vocab_size, ignore_label).all())


@claim(
    "span.eos",
    source=f"{_LAYOUT}; {_CODE}",
    rests_on=["span.output"],
    variants={"target_only": "The source has no EOS, though the released code gives it one."},
)
def eos(example: Example, sources_end: bool) -> Clauses:
    """The target ends in EOS. The source always does, or never; and EOS is nowhere else."""
    source, target, eos_id = example.source, example.target, example.eos_id
    yield f"The target must end in EOS ({eos_id})", eos_id in target[-1:].tolist()
    yield "The source must have no EOS before its end", source[:-1] != eos_id
    yield "The target must have no EOS before its end", target[:-1] != eos_id
    like_the_others = example.source_ends == sources_end
    yield "All sources must end in EOS, or none, and this is of the rarer kind", like_the_others


@claim("span.no_leak", source=_LAYOUT, rests_on=["span.output"])
def no_leak(example: Example, text: Ids) -> Clauses:
    """The source holds no removed token: otherwise the task is copying.

    A token may recur, so it has leaked only if both sides hold it more often than the text does.
    """
    if example.size <= len(text):  # whatever else is wrong then, `rebuilds` finds it
        return
    kept, removed = example.source[example.words[0]], example.target[example.words[1]]
    for token in np.intersect1d(np.intersect1d(kept, removed), text):
        if (kept == token).sum() + (removed == token).sum() > (text == token).sum():
            yield f"The target holds {token}, so the source must not", example.source != token


@claim(
    "span.sentinels",
    source=_LAYOUT,
    rests_on=["span.eos", "span.no_leak"],
    despite=["span.eos", "span.no_leak"],
    variants={
        "no_closing_sentinel": "The target may end without a closing sentinel, as in the "
        "released code.",
        "no_opening_sentinel": "If the text starts with a removed span, the target starts without "
        "a sentinel, as in the released code.",
    },
)
def sentinels(example: Example, text: Ids | None = None) -> Clauses:
    """Each span has a reserved sentinel of its own, in the declared order, on both sides.

    The target may leave out its opening or its closing sentinel, but by one rule for all texts:
    always, or whenever that end of the text is removed.
    """
    declared, spans, target = example.sentinel_ids, example.spans, example.target
    if text is not None:  # known to be a text that was corrupted, and not a row of another task
        yield (
            f"With all {len(declared)} sentinels in use, no other id may stand for a span. "
            "Limit the number of spans, or lower max_length",
            not example.exhausted or example.size <= len(text),
        )
        announced = spans > 0 or not example.words[1].any()
        yield "The target has text, so the source must have a declared sentinel", announced
    rows = {"source": example.source, "target": target}
    for (name, row), marks in zip(rows.items(), example.marks, strict=True):
        used = np.count_nonzero(marks)
        yield f"The {name} needs {used} sentinels, so as many must exist", used <= len(declared)
        due = row.copy()
        due[marks] = declared[:used]
        yield f"The {name}'s sentinels must go in order, starting with {declared[0]}", row == due
        yield f"The {name} must have text between any two sentinels", ~(marks[:-1] & marks[1:])
    starts = example.opens or example.marks[0][0]
    yield "The target must start with the first span's sentinel", starts
    columns = np.flatnonzero(example.marks[1])
    enough = len(columns) - example.opens in (spans - 1, spans)
    yield f"The target's {len(columns)} sentinels must match the source's {spans}", enough
    if example.eos_id is not None and len(columns):
        following = len(target) - columns[-1] - 1 - (target[-1] == example.eos_id)
        yield "The target must end after its closing sentinel", not (example.closes and following)
        yield "The target's last span must not be empty", example.closes or following > 0


@claim(
    "span.rebuilds",
    source=_LAYOUT,
    rests_on=["span.sentinels"],
    despite=["span.eos", "span.no_leak", "span.sentinels"],
    figures=SPAN_REMOVED.figures,
)
def rebuilds(example: Example, text: Ids) -> Clauses:
    """Putting the target's spans in place of the source's sentinels gives back the text."""
    rebuilt, removed = example.rebuilt
    yield f"Source and target must spell the text's {len(text)} tokens", matches(rebuilt, text)
    runs = removed[0] + np.count_nonzero(removed[1:] & ~removed[:-1])
    yield f"The {runs} removed spans must have one sentinel each", runs == example.spans


def teacher_forced(target: Ids, start_id: int) -> Ids:
    return np.insert(target[..., :-1], 0, start_id, axis=-1)


@claim("span.decoder_input", source="T5, section 3.1.2 (teacher forcing)", rests_on=["span.output"])
def decoder_input(given: Ids, target: Ids, start_id: int | None) -> Clauses:
    """The decoder's input is the start token and the target without its last token."""
    if len(target):
        start = int(given[0]) if start_id is None and len(given) else start_id or 0
        holds = matches(given[: len(target)], teacher_forced(target, start))
        yield f"The decoder's input must be {start}, and then the target", holds


@claim(
    "span.random",
    source=_SPANS,
    rests_on=["span.rebuilds"],
    despite=["span.eos", "span.no_leak", "span.sentinels", "span.rebuilds"],
    variants={
        "ends_removed": "The first token is always kept and the last always removed, as in the "
        "released code: a short text only ever loses its tail."
    },
)
def random(removed: Hashable, earlier: Container[Hashable]) -> bool:
    """Spans are drawn afresh on each call, and fall all over the text.

    So what is removed repeats no earlier call's, except by chance; and see `quarters`.
    """
    return removed not in earlier


def quarters(places: Floats) -> list[Share]:
    """Each quarter of a text has its part of the removed tokens. `places` run from 0 to 1."""
    found = (4 * places).astype(int)
    return [Share("removed tokens", found == at, LEAST_IN_A_QUARTER, 1) for at in range(4)]


@claim(
    "span.density",
    source=f"{_SPANS}; {_CODE}",
    rests_on=["span.random"],
    despite=["span.eos", "span.no_leak", "span.sentinels", "span.rebuilds", "span.random"],
    variants=COUNT_VARIANTS,
    as_declared=lambda subject: {"15%": percent(subject.density)},
)
def density(lengths: Ids, density: float) -> list[Count]:
    """15% of the tokens are removed.

    One of these counts must fit all texts, unless whole spans are drawn until the share is met.
    One token may always be kept, and the special token that may be counted is the EOS to come.
    """
    return [count for cap in (lengths - 1, lengths) for count in counts(lengths, 1, density, cap)]


@claim(
    "span.length",
    source=_SPANS,
    rests_on=["span.density"],
    despite=[
        "span.eos",
        "span.no_leak",
        "span.sentinels",
        "span.rebuilds",
        "span.random",
        "span.density",
    ],
    variants={"single_tokens": "Each token is removed by a draw of its own, as in figure 2."},
    as_declared=lambda subject: {"3 tokens": in_tokens(subject.mean_span or 3)},
)
def length(
    spans: Ids, removed: Ids, lengths: Ids, density: float, mean_span: float, by_chance: float
) -> tuple[Mask, Share]:
    """A removed span has 3 tokens on average.

    Of each text: its spans, removed tokens and length. Tokens that are removed one by one still
    touch, in runs of mean length `by_chance`. If the number of spans is computed, it must hold
    of each text, as the first result says; if it is drawn, on average, as the second does.
    """
    kept, due, planned = lengths - removed, removed / mean_span, density * lengths / mean_span
    low, high = np.min([due, planned, kept], axis=0), np.maximum(due, planned)
    only_rounded = (low - 1 <= spans) & (spans <= high + 1)

    fewest = np.minimum(removed / max(mean_span, by_chance), kept) - _FEWER_SPANS
    bounds = np.array([fewest.clip(removed > 0), (due + _MORE_SPANS).clip(None, removed)])
    least, most = bounds / removed.clip(1)
    return only_rounded, Share("removed tokens that start a span", spans, least, most, removed)
