"""T5's span corruption and BART's noise."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from redkey_impl.objectives import Flags, Ids, denoising, spans
from redkey_properties.reference.objectives import (
    EOS,
    MASK,
    SENTINELS,
    STOP,
    VOCAB_SIZE,
    corrupt,
    corrupter,
    denoise,
    denoiser,
    generator,
)
from redkey_properties.selftest.catalogue import fault, honest
from redkey_properties.selftest.catalogue.data import table
from redkey_properties.subjects.data import Denoiser, SpanCorrupter

SourceAndTarget = tuple[Ids, Ids]


def _removing(
    removed: Callable[[int], Flags], layout: Any = spans.paper_layout, **facts: Any
) -> SpanCorrupter:
    return corrupter(lambda ids: layout(ids, removed(len(ids)), SENTINELS, EOS), **facts)


def _spans(length: int) -> Flags:
    return spans.random_spans(length, generator())


def _then(change: Callable[[Ids, Ids, Ids], Any]) -> SpanCorrupter:
    """The reference, followed by `change(ids, source, target)`."""
    return corrupter(lambda ids: change(ids, *corrupt(ids)))


@honest
def spans_as_released() -> SpanCorrupter:
    """No closing sentinel; and on long texts, no more spans than sentinels."""
    return _removing(_spans, spans.released_layout, max_length=4096)


@honest
def spans_rolled() -> SpanCorrupter:
    """The released option `random_roll`: a text may start with a removed span."""
    return _removing(lambda n: np.roll(_spans(n), generator().integers(n)), spans.released_layout)


@honest
def single_tokens_removed() -> SpanCorrupter:
    """Figure 2: a draw for each token."""
    return _removing(lambda n: generator().random(n) < 0.15, mean_span=1, max_length=256)


@honest
def source_without_eos() -> SpanCorrupter:
    """Half of the text, in long spans, and only the target ends in EOS."""

    def dense(ids: Ids) -> SourceAndTarget:
        source, target = corrupt(ids, density=0.5, mean_span=8)
        return source[:-1], target

    return corrupter(dense, density=0.5, mean_span=8)


@fault("span.output")
def target_padded_with_minus_one() -> SpanCorrupter:
    """An unscored label that was not declared."""
    return _then(lambda ids, source, target: (source, np.append(target, -1)))


@fault("span.eos")
def long_target_loses_eos() -> SpanCorrupter:
    """The target is cut to 100 tokens after EOS is added."""
    return _then(lambda ids, source, target: (source, target[:100]))


@fault("span.no_leak")
def span_end_left_in_source() -> SpanCorrupter:
    """The source resumes one token early after the last span."""
    return _then(lambda ids, source, target: (np.r_[source[:-1], ids[-1], EOS], target))


@fault("span.sentinels")
def sentinels_count_up() -> SpanCorrupter:
    """They should count down from the top of the vocabulary."""
    return corrupter(lambda ids: spans.paper_layout(ids, _spans(len(ids)), SENTINELS[::-1], EOS))


@fault("span.sentinels")
def sentinels_run_out() -> SpanCorrupter:
    """Past 100 spans the count goes on, down into ordinary tokens."""

    def unguarded(ids: Ids) -> SourceAndTarget:
        removed = spans.random_spans(len(ids), generator(), max_spans=len(ids))
        return spans.released_layout(ids, removed, range(SENTINELS[0], 0, -1), EOS)

    return corrupter(unguarded, max_length=2048)


@fault("span.sentinels")
def token_zero_filtered_out() -> SpanCorrupter:
    """Removed tokens are dropped with `> 0`, which can leave a span of id 0 empty."""
    return corrupter(lambda ids: [row[row > 0] for row in corrupt(ids)], start_id=None)


@fault("span.rebuilds")
def span_order_reversed() -> SpanCorrupter:
    """The sentinels are in order, but the tokens between them are not."""

    def reverse(ids: Ids, source: Ids, target: Ids) -> SourceAndTarget:
        words = (target < SENTINELS[-1]) & (target != EOS)
        target[words] = target[words][::-1]
        return source, target

    return _then(reverse)


@fault("span.decoder_input")
def decoder_input_not_shifted() -> SpanCorrupter:
    """The decoder is shown the token that it is to predict."""
    return _then(lambda ids, source, target: (source, target, np.r_[0, target[1:]]))


@fault("span.random")
def spans_seeded_on_each_call() -> SpanCorrupter:
    """Texts of one length always lose the same places."""
    return _removing(lambda n: spans.random_spans(n, np.random.default_rng(0)))


@fault("span.density")
def removes_14_5_percent() -> SpanCorrupter:
    """Half a point too little."""
    return corrupter(partial(corrupt, density=0.145))


@fault("span.length")
def spans_too_long() -> SpanCorrupter:
    """3.5 tokens on average."""
    return corrupter(partial(corrupt, mean_span=3.5))


@fault("span.rebuilds")
def first_word_dropped_with_eos() -> SpanCorrupter:
    """The source has no EOS, and long ones lose their first token as well."""
    return _then(lambda ids, source, target: (source[(len(ids) > 8) : -1], target))


@fault("span.sentinels")
def closing_sentinel_comes_and_goes() -> SpanCorrupter:
    """Two layouts are mixed, so the model can't know when to stop."""
    layouts = spans.paper_layout, spans.released_layout
    return _removing(_spans, lambda *given: layouts[generator().integers(2)](*given))


@fault("span.sentinels")
def closing_sentinel_one_early() -> SpanCorrupter:
    """It is put before the last removed token."""

    def early(ids: Ids, source: Ids, target: Ids) -> SourceAndTarget:
        if target[-4] < SENTINELS[-1]:
            target[[-3, -2]] = target[[-2, -3]]
        return source, target

    return _then(early)


@fault("span.random")
def always_the_tail() -> SpanCorrupter:
    """The noise is one span at the end."""
    return _removing(lambda n: np.sort(_spans(n)), mean_span=None)


@fault("span.random")
def most_noise_in_the_tail() -> SpanCorrupter:
    """The text starts kept and ends removed, but the last span has half of the noise."""

    def top_heavy(length: int) -> Flags:
        tail = int(0.075 * length)
        rest = (round(0.15 * length) - tail) / (length - tail)
        head = spans.random_spans(length - tail, generator(), density=rest)
        return np.append(head, np.ones(tail, bool))

    return _removing(top_heavy, mean_span=None)


@fault("span.random")
def one_span_in_the_first_half() -> SpanCorrupter:
    """Too few spans for most tests, and never a late one."""

    def early(length: int) -> Flags:
        return np.roll(np.sort(_spans(length))[::-1], generator().integers(length // 2))

    return _removing(early, mean_span=None)


@fault("span.density")
def half_removed_with_two_sentinels() -> SpanCorrupter:
    """Sentinels are scarce, which can't explain removing more."""
    function = partial(corrupt, density=0.5, max_spans=1)
    return corrupter(function, sentinel_ids=SENTINELS[:2], max_length=24)


@fault("span.density")
def short_texts_lose_nothing() -> SpanCorrupter:
    """The count is rounded down to whole spans."""
    return _removing(lambda n: np.zeros(n, bool), max_length=12)


@fault("span.length")
def even_spans_pass_for_touching_tokens() -> SpanCorrupter:
    """At a density of 50%, single tokens would touch in runs of 2 on average. These all have 2."""

    def in_twos(length: int) -> Flags:
        rng, blocks = generator(), np.array([[1, 1, 0, 0], [0, 1, 1, 0]], bool)
        return blocks[rng.integers(2, size=length)].ravel()[rng.integers(4) :][:length]

    return _removing(in_twos, density=0.5, mean_span=1, max_length=128)


@honest
def infilling_alone() -> Denoiser:
    """No sentences and no special tokens."""
    return denoiser(
        lambda ids: (denoising.infill(ids, generator(), mask_id=MASK), ids),
        eos_id=None,
        stop_id=None,
        shuffles=False,
    )


@honest
def infilled_spans_overlap() -> Denoiser:
    """As in fairseq, spans fall where they may, and so remove less than their budget."""

    def overlapping(ids: Ids) -> SourceAndTarget:
        rng, size = generator(), len(ids) - 1
        removed = np.zeros(len(ids), bool)
        for start in rng.integers(size, size=round(0.1 * size)):
            removed[start : min(start + rng.poisson(3), size)] = True
        return spans.collapse(ids, removed, [MASK] * size), ids

    return denoiser(overlapping, shuffles=False)


@fault("denoise.output")
def denoiser_mask_beyond_vocabulary() -> Denoiser:
    """The mask token was added to the tokenizer, and the vocabulary was not enlarged."""

    def noise(ids: Ids) -> SourceAndTarget:
        source, target = denoise(ids)
        return np.where(source == MASK, VOCAB_SIZE, source), target

    return denoiser(noise)


@fault("denoise.output")
def denoiser_returns_source_alone() -> Denoiser:
    """There is no target."""
    return denoiser(lambda ids: denoise(ids)[0])


@fault("denoise.target")
def target_is_shuffled_text() -> Denoiser:
    """The target is taken after the permutation."""

    def late(ids: Ids) -> SourceAndTarget:
        shuffled = denoising.permute_sentences(ids[:-1], generator(), stop_id=STOP)
        return denoise(np.append(shuffled, EOS))

    return denoiser(late)


@fault("denoise.source")
def spans_deleted_without_mask() -> Denoiser:
    """Nothing marks the gaps."""
    return denoiser(lambda ids: [row[row != MASK] for row in denoise(ids)])


@fault("denoise.permutation")
def sentences_never_shuffled() -> Denoiser:
    """The permutation is drawn, but its result is dropped."""
    return denoiser(
        lambda ids: (np.append(denoising.infill(ids[:-1], generator(), mask_id=MASK), EOS), ids)
    )


table(
    lambda density: denoiser(partial(denoise, density=density)),
    "denoise.density",
    infills_15_percent=(0.15, "BERT's rate in place of BART's."),
    infills_25_percent_without_overlap=(0.25, "As little as overlap leaves, but with none."),
)


@fault("denoise.infilling")
def one_mask_for_each_token() -> Denoiser:
    """The masks tell how many tokens are missing."""
    return denoiser(partial(denoise, mean_span=1))


@fault("denoise.density")
def short_texts_never_infilled() -> Denoiser:
    """A budget that may be missed by a span is missed altogether."""
    return denoiser(partial(denoise, density=0), max_length=12)
