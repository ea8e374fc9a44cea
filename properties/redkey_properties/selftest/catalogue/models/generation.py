"""Loops that write the wrong tokens, around models whose logits and cache are sound."""

from collections.abc import Callable
from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import T5, Bart, Gpt
from redkey_properties.selftest.catalogue import fault
from redkey_properties.selftest.catalogue.models.kit import M, tiny, to_subject, with_forward
from redkey_properties.subjects.base import Subject


def _writer(kind: type[M], vocab_size: int = 24, **changes: Any) -> M:
    """With an untied head and few tokens, a random model's text is varied and often ends."""
    return tiny(kind, tied=False, vocab_size=vocab_size, **changes)


def _choosing(choose: Callable[[Gpt, Ids], Ids], **changes: Any) -> Subject:
    """A decoder without an end token, whose next tokens [B] are `choose(model, text so far)`."""
    model = _writer(Gpt, eos_id=None, **changes)

    def generate(ids: Ids, count: int) -> Ids:
        for _ in range(count):
            ids = np.column_stack([ids, choose(model, ids)])
        return ids[:, -count:]

    return to_subject(model, generate=generate)


@fault("generation.greedy")
def sampling_left_on() -> Subject:
    """Tokens are sampled at a low temperature instead of being chosen."""
    rng = np.random.default_rng(0)

    def choose(model: Gpt, ids: Ids) -> Any:
        logits = model.forward(ids)[:, -1]
        return (logits / 0.3 + rng.gumbel(size=logits.shape)).argmax(axis=-1)

    return _choosing(choose)


@fault("generation.greedy")
def repetition_penalty_left_on() -> Subject:
    """A default penalty of 1.1 holds back the tokens that are already in the text."""

    def choose(model: Gpt, ids: Ids) -> Any:
        logits = model.forward(ids)[:, -1]
        seen = (ids[..., None] == np.arange(logits.shape[1])).any(axis=1)
        return np.where(seen, logits / 1.1, logits).argmax(axis=-1)

    return _choosing(choose)


@fault("generation.greedy")
def repeated_four_grams_banned() -> Subject:
    """A default `no_repeat_ngram_size` of 4 bans whatever followed the last 3 tokens before."""

    def choose(model: Gpt, ids: Ids) -> Any:
        logits = model.forward(ids)[:, -1]
        for start in range(ids.shape[1] - 3):
            repeats = (ids[:, start : start + 3] == ids[:, -3:]).all(axis=1)
            logits[repeats, ids[repeats, start + 3]] = -np.inf
        return logits.argmax(axis=-1)

    return _choosing(choose, vocab_size=96)  # so that a text seldom repeats by itself


@fault("generation.greedy")
def context_cropped() -> Subject:
    """The loop looks back 32 tokens, though the model has room for 64."""
    return _choosing(lambda model, ids: model.forward(ids[:, -32:])[:, -1].argmax(axis=-1))


@fault("generation.greedy")
def one_token_short() -> Subject:
    """The start token is counted as one of those asked for."""
    model = _writer(T5)
    return to_subject(model, generate=lambda source, count: model.generate(source, count - 1))


@fault("generation.greedy")
def wrong_start_token() -> Subject:
    """BART's decoder is started from 0, not from its start token."""
    return to_subject(_writer(Bart), generate=_writer(Bart, start_id=0).generate)


@fault("generation.stops")
def never_stops() -> Subject:
    """Rows run on past their end token."""
    return to_subject(_writer(Gpt), generate=_writer(Gpt, eos_id=None).generate)


@fault("generation.stops")
def trained_translator_never_stops() -> Subject:
    """Rows run on past an end token that, as in trained T5, only a finished source leads to."""
    model = _writer(T5)
    eos = model.config.eos_id

    def forward(source: Ids, target: Ids) -> Array:
        logits = model.forward(source, target)
        due = (source[:, -1:] == eos) & (np.arange(target.shape[1]) == 1)  # [B,T]
        logits[..., eos] += np.where(due, 20, -20)
        return logits

    def generate(source: Ids, count: int) -> Ids:
        text = np.full((len(source), 1), model.config.start_id)
        for _ in range(count):
            text = np.column_stack([text, forward(source, text)[:, -1].argmax(axis=-1)])
        return text[:, 1:]

    return with_forward(model, forward, generate=generate)


@fault("generation.stops")
def end_token_in_the_prompt_counts() -> Subject:
    """A row is done once its whole text holds an end token, be that in the prompt."""
    model = _writer(Gpt, pad_id=0)

    def generate(ids: Ids, count: int) -> list[Ids]:
        given = (ids == model.config.eos_id).any(axis=1)
        rows = zip(model.generate(ids, count), given, strict=True)
        return [row[:1] if ended else row for row, ended in rows]

    return to_subject(model, generate=generate)


@fault("generation.stops")
def first_end_stops_all_rows() -> Subject:
    """The loop ends when any row has ended, not when all have."""
    model = _writer(Gpt)

    def generate(ids: Ids, count: int, keep: Mask | None = None) -> Ids:
        written = model.generate(ids, count, keep)
        ends = np.flatnonzero((written == model.config.eos_id).any(axis=0))
        return written[:, : ends[0] + 1] if ends.size else written

    return to_subject(model, generate=generate)


@fault("generation.stops")
def finished_rows_write_on() -> Subject:
    """The loop waits for every row to end, and lets those that have ended go on writing."""
    model, endless = _writer(Gpt), _writer(Gpt, eos_id=None)

    def generate(ids: Ids, count: int, keep: Mask | None = None) -> Ids:
        written = endless.generate(ids, count, keep)
        ended = (written == model.config.eos_id).cumsum(axis=1).all(axis=0)
        return written[:, : ended.argmax() + 1] if ended.any() else written

    return to_subject(model, generate=generate)


@fault("generation.batch")
def generation_drops_keep() -> Subject:
    """Shorter prompts are continued as if their padding were text; the longest stays right."""
    model = _writer(Gpt)
    return to_subject(
        model, generate=lambda ids, count, keep: model.generate(ids, count), padding="left"
    )


@fault("generation.batch")
def generation_drops_source_keep() -> Subject:
    """The loop accepts the source's mask, and does not pass it on."""
    model = _writer(T5)
    return to_subject(
        model, generate=lambda source, count, source_keep: model.generate(source, count)
    )


@fault("generation.batch")
def first_rows_token_for_all() -> Subject:
    """A loop written for one row appends the first row's choice to every row."""
    return _choosing(lambda model, ids: model.forward(ids)[0, -1].argmax().repeat(len(ids)))
