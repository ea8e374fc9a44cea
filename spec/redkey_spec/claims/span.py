"""T5's span corruption: sentinels replace spans of the text, and the target spells them out.

With `b c` and `f` removed from `a b c d e f`:

    source                      a <0> d e <1> EOS
    target, as in the paper     <0> b c <1> f <2> EOS
    target, as in the code      <0> b c <1> f EOS

The released code removes round(density * length) tokens, at least 1 and never all, in
round(removed / mean_span) spans. It cuts the removed and the kept tokens at random into that many
runs each, and lets them alternate, a kept run first. Its target has a sentinel for each kept run.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.claims import seq2seq
from redkey_spec.contracts import SPAN_REMOVED
from redkey_spec.inputs import Floats, Ids, Mask
from redkey_spec.relations import BANDS, Exact, Share, band
from redkey_spec.row_counts import (
    COUNT_VARIANTS,
    Count,
    Histogram,
    counted,
    counts,
    in_tokens,
    percent,
    unrounded,
)
from redkey_spec.tokens import ends_in_one_token, in_vocabulary, matches, parts, rarely_repeated

_LAYOUT = "T5, section 3.1.4 and figure 2"
_SPANS = "T5, section 3.3.4"
_CODE = "T5's preprocessors.py"
# The released sampler favours the end. With two spans, the first quarter gets a tenth of the noise.
_LEAST_IN_A_QUARTER = 0.08
# On average, rounding moves the number of spans by less than one, and a roll may split a span.
_FEWER_SPANS, _MORE_SPANS = 0.7, 0.9
_USUAL_SPAN = 3  # tokens, where no length is promised
_REMOVED = "removed tokens"
_EXACT = ["span.eos", "span.no_leak", "span.sentinels", "span.rebuilds"]


@dataclass(frozen=True, eq=False)
class SpanExample:
    """One source and its target, without their padding."""

    source: Ids
    target: Ids
    sentinel_ids: Ids
    eos_id: int | None
    decoder_input: Ids | None = None
    text: Ids | None = None  # that was corrupted, if it is known

    @cached_property
    def shown(self) -> dict[str, Ids]:
        known = {} if self.text is None else {"text": self.text}
        return known | {"source": self.source, "target": self.target}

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


class Removals(NamedTuple):
    """Each has a number for each text."""

    lengths: Ids
    removed: Ids
    spans: Ids

    @property
    def follow_the_length(self) -> bool:
        """Whether the number of spans is a function of the length, and not drawn."""
        return len({*zip(self.lengths, self.spans, strict=True)}) == len({*self.lengths})


@claim("span.output", source=_LAYOUT)
def output(returned: Any, vocab_size: int, ignore_label: int) -> Iterator[Exact]:
    """Source and target are rows of ids of the vocabulary, at every length up to the limit."""
    axes = {"source": 1, "target": 1, "decoder input": 1}
    yield from parts(returned, axes, optional=1)
    for name, row in zip(axes, returned, strict=False):
        yield in_vocabulary(row, name, vocab_size, ignore_label if name == "target" else None)


@claim(
    "span.eos",
    source=f"{_LAYOUT}; {_CODE}",
    rests_on=["span.output"],
    variants={"target_only": "The source has no EOS, though the released code gives it one."},
)
def eos(example: SpanExample, sources_end: bool) -> Iterator[Exact]:
    """The target ends in EOS. The source always does, or never; and EOS is nowhere else."""
    source, target, eos_id, shown = example.source, example.target, example.eos_id, example.shown
    yield Exact(eos_id in target[-1:].tolist(), f"The target must end in EOS ({eos_id})", shown)
    if example.text is None:  # recorded texts are often packed, with an EOS between them
        return
    yield Exact(source[:-1] != eos_id, "the source has an EOS before its end", shown)
    yield Exact(target[:-1] != eos_id, "the target has an EOS before its end", shown)
    complaint = "All sources must end in EOS, or none, and this is of the rarer kind"
    yield Exact(example.source_ends == sources_end, complaint, shown)


some_eos = eos.clause(ends_in_one_token)


@claim("span.padding", source="transformers' DataCollatorForSeq2Seq", rests_on=["span.output"])
def padding(
    sources: Ids, hidden: Mask, labels: Ids, pad_id: int | None, eos_id: int | None
) -> Iterator[Exact]:
    """A target's padding is not scored, and the attention mask hides only the source's."""
    return seq2seq.padding(sources, hidden, labels, pad_id, eos_id)


@claim("span.no_leak", source=_LAYOUT, rests_on=["span.output"])
def no_leak(example: SpanExample, text: Ids) -> Iterator[Exact]:
    """The source holds no removed token: otherwise the task is copying.

    A token may recur, so it has leaked only if both sides hold it more often than the text does.
    """
    if example.size <= len(text):  # whatever else is wrong then, `rebuilds` finds it
        return
    # A sentinel that is not reserved stands on both sides too, but is another claim's fault.
    if example.exhausted or example.sentinel_ids[0] not in np.r_[example.source, example.target]:
        return
    kept, removed = example.source[example.words[0]], example.target[example.words[1]]
    for token in np.intersect1d(np.intersect1d(kept, removed), text):
        if (kept == token).sum() + (removed == token).sum() > (text == token).sum():
            complaint = f"the source has {token}, which the target holds"
            yield Exact(example.source != token, complaint, example.shown)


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
def sentinels(example: SpanExample) -> Iterator[Exact]:
    """Each span has a reserved sentinel of its own, in the declared order, on both sides."""
    declared, spans, target = example.sentinel_ids, example.spans, example.target

    def must(holds: Any, complaint: str) -> Exact:
        return Exact(holds, complaint, example.shown)

    if example.text is not None:  # a recorded row may be of another task
        yield must(
            not example.exhausted or example.size <= len(example.text),
            f"With all {len(declared)} sentinels in use, no other id may stand for a span. "
            "Limit the number of spans, or lower max_length",
        )
        announced = spans > 0 or not example.words[1].any()
        yield must(announced, "The target has text, so the source must have a declared sentinel")
    rows = {"source": example.source, "target": target}
    for (name, row), marks in zip(rows.items(), example.marks, strict=True):
        used = np.count_nonzero(marks)
        yield must(
            used <= len(declared), f"The {name} needs {used} sentinels, so as many must exist"
        )
        due = row.copy()
        due[marks] = declared.take(np.arange(used), mode="clip")
        yield must(row == due, f"the {name}'s sentinels are not in order from {declared[0]}")
        yield must(~(marks[:-1] & marks[1:]), f"the {name} has no text between two sentinels")
    starts = example.opens or example.marks[0][0]
    yield must(starts, "The target must start with the first span's sentinel")
    columns = np.flatnonzero(example.marks[1])
    enough = len(columns) - example.opens in (spans - 1, spans)
    yield must(enough, f"The target's {len(columns)} sentinels must match the source's {spans}")
    if example.eos_id is not None and len(columns):
        following = len(target) - columns[-1] - 1 - (target[-1] == example.eos_id)
        yield must(not (example.closes and following), "Text follows the closing sentinel")
        yield must(example.closes or following > 0, "The target's last span must not be empty")


@sentinels.clause
def one_layout(examples: Sequence[SpanExample]) -> Iterator[Exact]:
    """A target may leave out its opening or its closing sentinel, but by one rule for all texts:
    always, or whenever that end of the text is removed.
    """
    seen: dict[tuple[str, bool], bool] = {}
    for example in examples:
        removed = example.rebuilt[1]
        for end, at, present in ("opening", 0, example.opens), ("closing", -1, example.closes):
            yield Exact(
                seen.setdefault((end, removed[at]), present) == present,
                f"Of texts that are alike at that end, some targets have the {end} sentinel, and "
                "others do not",
                example.shown,
            )


@claim(
    "span.rebuilds",
    source=_LAYOUT,
    rests_on=["span.sentinels"],
    despite=["span.eos", "span.no_leak", "span.sentinels"],
    figures=SPAN_REMOVED.figures,
)
def rebuilds(example: SpanExample, text: Ids) -> Iterator[Exact]:
    """Putting the target's spans in place of the source's sentinels gives back the text."""
    rebuilt, removed = example.rebuilt
    shown = example.shown | {"rebuilt": rebuilt}
    complaint = f"source and target do not spell the text's {len(text)} tokens"
    yield Exact(matches(rebuilt, text), complaint, shown)
    runs = len(_span_lengths(removed))
    yield Exact(runs == example.spans, f"The {runs} removed spans need one sentinel each", shown)


def _span_lengths(removed: Mask) -> Ids:
    """Of each run of removed tokens."""
    within = np.concatenate([[False], removed, [False]])
    edges = np.flatnonzero(within[1:] != within[:-1])
    return edges[1::2] - edges[::2]


def teacher_forced(target: Ids, start_id: int) -> Ids:
    """What the decoder is given: the start token, and the target without its last token."""
    return np.insert(target[..., :-1], 0, start_id, axis=-1)


@claim("span.decoder_input", source="T5, section 3.1.2 (teacher forcing)", rests_on=["span.output"])
def decoder_input(given: Ids | None, target: Ids, start_id: int | None) -> Iterator[Exact]:
    """The decoder's input is the start token and the target without its last token."""
    yield Exact(given is not None, "Other calls return the decoder's input, but one does not")
    if given is not None and len(target):
        start = int(given[0]) if start_id is None and len(given) else start_id or 0
        yield Exact(
            matches(given[: len(target)], teacher_forced(target, start)),
            f"the decoder's input is not {start} and then the target",
            {"target": target, "decoder input": given},
        )


def ends_removed(masks: Sequence[Mask]) -> bool:
    """Whether every text starts kept and ends removed, as in the released code."""
    return all(mask[-1] and not mask[0] for mask in masks)


@claim(
    "span.random",
    source=_SPANS,
    rests_on=["span.rebuilds"],
    despite=_EXACT,
    variants={
        "ends_removed": "The first token is always kept and the last always removed, as in the "
        "released code: a short text only ever loses its tail."
    },
)
def random(
    repeats: Mapping[str, tuple[int, int]], masks: Sequence[Mask], places: Floats
) -> Iterator[Share]:
    """Spans are drawn afresh on each call, and fall all over the text.

    `masks` mark what each text lost. `places`, from 0 to 1, has one removed token of each text.
    """
    yield from rarely_repeated(repeats)
    for quarter in range(4):
        hits = (4 * places).astype(int) == quarter
        share = Share(_REMOVED, hits, _LEAST_IN_A_QUARTER, 1).grouped("quarter", "1234", quarter)
        yield share._replace(needed=0.999 * _LEAST_IN_A_QUARTER)  # an empty quarter must show
    if ends_removed(masks):  # then the last span is like any other: at most half are the longer
        longer = [spans[-1] > spans[0] for spans in map(_span_lengths, masks) if len(spans) > 1]
        yield Share("texts whose last span is longer than the first", longer, 0, 0.6)


@random.clause
def varies(examples: Sequence[SpanExample], mean_span: float | None) -> Exact:
    """Calls on one text differ, if the released sampler would have a choice.

    It has none where one span is due, or where runs of single tokens alternate.
    """
    masks = np.array([example.rebuilt[1] for example in examples])  # [calls,T]
    first, mask = examples[0], masks[0]
    removed, kept = int(mask.sum()), int((~mask).sum())
    spans = min(round(removed / (mean_span or _USUAL_SPAN)), kept, len(first.sentinel_ids) - 1)
    had_a_choice = removed and kept and (not ends_removed([mask]) or 1 < spans < max(removed, kept))
    complaint = f"{len(masks)} calls on one text all removed the same tokens"
    return Exact(not had_a_choice or (masks != mask).any(), complaint, first.shown)


def ways_to_count(lengths: Ids, density: float) -> list[Count]:
    """One token may always be kept, and the special token that may count is the EOS to come."""
    return [count for cap in (lengths - 1, lengths) for count in counts(lengths, 1, density, cap)]


@claim(
    "span.density",
    source=f"{_SPANS}; {_CODE}",
    rests_on=["span.random"],
    despite=[*_EXACT, "span.random"],
    variants=COUNT_VARIANTS,
    as_declared=lambda subject: {"15%": percent(subject.density)},
)
def density(seen: Histogram, count: Count, density: float) -> Iterator[Exact | Share]:
    """15% of the tokens are removed.

    There are several accepted ways to make a whole number of that. One `count` must fit all texts.
    """
    yield from counted(seen, count, density, _REMOVED)


@density.clause
def in_whole_spans(texts: Removals, density: float, mean_span: float | None) -> Share:
    """Or else whole spans are drawn until the share is met, and the last may miss it."""
    size, long = mean_span or _USUAL_SPAN, texts.lengths > texts.lengths.max() / 2
    lengths, removed = texts.lengths[long], texts.removed[long]
    slack = (size - 1) / lengths.mean()
    least, most = max(density - slack, density / 2), density + slack
    return Share(_REMOVED, removed, least, most, lengths, needed=density / 3).clumped(size)


@density.clause
def with_few_sentinels(
    texts: Removals, density: float, mean_span: float | None, sentinels: int
) -> Share:
    """A lack of sentinels never removes more, and leaves at least half of what they can hold."""
    size, room = mean_span or _USUAL_SPAN, max(sentinels - 1, 1) * (mean_span or 1)
    due, tokens = unrounded(ways_to_count(texts.lengths, density)), texts.lengths.sum()
    least = np.minimum(np.floor(due), room).sum() / 2 / tokens
    most = min((due + size).sum() / tokens, 1)
    name = f"{_REMOVED} where sentinels are scarce"
    return Share(name, texts.removed, least, most, texts.lengths).clumped(size)


def own_draws(masks: Sequence[Mask]) -> Share:
    """If each token has a draw of its own, a span's first token says nothing about the next."""
    starts = goes_on = 0
    due = 0.0
    for mask in masks:
        first = ~mask[:-2] & mask[1:-1]
        count = int(np.count_nonzero(first))
        starts, goes_on = starts + count, goes_on + int(np.count_nonzero(first & mask[2:]))
        due += count and count * (np.count_nonzero(mask) - 1) / len(first)
    chance = due / max(starts, 1)
    # For a floor, and for ends that are kept or removed by rule.
    slack = min(chance, 1 - chance) / 5
    return Share("spans with a second token", goes_on, chance - slack, chance + slack, starts, 0.15)


@claim(
    "span.length",
    source=_SPANS,
    rests_on=["span.density"],
    despite=[*_EXACT, "span.random", "span.density"],
    variants={"single_tokens": "Each token is removed by a draw of its own, as in figure 2."},
    as_declared=lambda subject: {"3 tokens": in_tokens(subject.mean_span or 3)},
)
def length(
    texts: Removals, density: float, mean_span: float, by_chance: float
) -> Iterator[Exact | Share]:
    """A removed span has 3 tokens on average.

    If the number of spans is computed, that must hold of each text; if it is drawn, on average.
    Tokens that are removed one by one still touch, in runs of mean length `by_chance`.
    """
    lengths, removed, spans = texts
    kept, due, planned = lengths - removed, removed / mean_span, density * lengths / mean_span
    if texts.follow_the_length:
        low, high = np.min([due, planned, kept], axis=0), np.maximum(due, planned)
        only_rounded = (low - 1 <= spans) & (spans <= high + 1)
        at = np.lexsort([lengths, only_rounded])[0]
        yield Exact(
            only_rounded[at],
            f"In a text of {lengths[at]} tokens, {removed[at]} removed ones make {spans[at]} "
            f"spans, but a mean length of {mean_span:g} makes {due[at]:.1f}",
        )
    fewest = np.minimum(removed / max(mean_span, by_chance), kept) - _FEWER_SPANS
    bounds = np.array([fewest.clip(removed > 0), (due + _MORE_SPANS).clip(None, removed)])
    least, most = bounds / removed.clip(1)
    share = Share(f"{_REMOVED} that start a span", spans, least, most, removed, 0.5 / mean_span)
    yield share
    yield share.grouped("length", BANDS, band(lengths))
