"""Measuring a lossy model's quality beside its original's, on text where there is a tokenizer."""

from dataclasses import replace
from functools import partial
from itertools import cycle, islice

import numpy as np

from redkey_properties import frameworks
from redkey_properties.engine.findings import blaming_the_original
from redkey_properties.engine.trial import Trial
from redkey_properties.floats.quality import BLOCK, Limit, Quality, figures_of
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.models.harness.outputs import in_place
from redkey_properties.original.pair import Pair
from redkey_properties.subjects.models import Model
from redkey_properties.subjects.own_texts import spread
from redkey_spec.texts import PARAGRAPHS

_LENGTH, _MOST_AT_THE_END = 64, 256
_OF_A_STUB = 4  # distinct ids: the unknown token, and those that stand around a text
_OWN_LENGTH, _OWN_TEXTS = 256, (4, 32, 512)  # the most tokens of each, and the most by profile


def accepted_loss(pair: Pair) -> Limit | None:
    return Limit.of(pair.subject, pair.are_logits)


def quality_of(trial: Trial[Model]) -> Quality:
    """On short rows, of which a verdict takes more than a figure. Take it with `trial.cached`."""
    pair = Pair(trial)
    takes_all = accepted_loss(pair) or pair.small or pair.subject.IS_POOLED
    length, texts = _LENGTH, PARAGRAPHS[: None if takes_all else trial.effort(2, 4, 12)]
    if own := spread(pair.subject.texts.singly, trial.effort(*_OWN_TEXTS)):
        length, texts = _OWN_LENGTH, tuple(own)
    rows = (pair.small_case(length, draw=draw) for draw in range(len(texts)))
    return _measured(pair, list(map(partial(_with_text, pair), rows, texts)), length, "{}")


def quality_at_the_end(pair: Pair, case: ModelCase) -> Quality:
    """Of a long row, where a lost window or a coarse cache costs most."""
    texts = islice(cycle(pair.subject.texts.singly or PARAGRAPHS), case.length)
    case = _with_text(pair, case, *texts)
    where = f"the last {{}} in a row of {case.length:,}"
    return _measured(pair, [case], min(case.length // 4, _MOST_AT_THE_END), where)


def _measured(pair: Pair, rows: list[ModelCase], last: int, words: str) -> Quality:
    """On the `last` tokens of each row, or on its one answer."""
    figures, gaps, is_pooled = [], [], pair.subject.IS_POOLED
    last = 1 if is_pooled else last
    for case in rows:
        inputs = pair.inputs(case).in_one_segment()
        end = inputs.part(slots=slice(-last, None))
        with blaming_the_original():
            theirs = in_place(pair.original.returned(inputs), "forward", 1, case.length)[:, -last:]
        theirs = frameworks.widened(theirs, copy=True)  # the two may write to one buffer
        ours = in_place(pair.returned(inputs), "forward", 1, case.length)[:, -last:]
        ours = frameworks.beside(frameworks.widened(ours), theirs)
        choices = ... if pair.choices.all() else (..., frameworks.beside(pair.choices, theirs))
        figures.append(figures_of(theirs[0][choices], ours[0][choices], pair.are_logits))
        both = pair.original.narrow(theirs, "forward", end), pair.narrow(ours, "forward", end)
        gaps += pair.gap(*both)[0].tolist()
    text = "your texts" if pair.subject.texts else "text"
    unit = f"tokens of {text}" if rows[0].tokens else "random tokens"
    unit = f"rows of {unit.removeprefix('tokens of ')}" if is_pooled else unit
    sample, block = words.format(f"{len(gaps):,} {unit}"), 1 if is_pooled else BLOCK
    return Quality.of(np.hstack(figures), pair.are_logits, float(np.median(gaps)), sample, block)


def _with_text(pair: Pair, case: ModelCase, *texts: str) -> ModelCase:
    """If either model has a tokenizer."""
    model, ids = pair.subject, tuple[int, ...]()
    if not (tokenize := model.tokenize or pair.original.subject.tokenize):
        return case
    for text in texts:
        if len(ids) < case.length:
            returned = pair.trial.answer("tokenize", partial(tokenize, text), {"text": text})
            more = frameworks.as_numbers(returned)
            is_ids = more is not None and more.ndim == 1 and (more.dtype.kind in "iu" or not text)
            model.require(is_ids, f"tokenize must return a list of ids, not {returned!r:.60}.")
            ids += tuple(map(int, returned))
    # A tiny model's tokenizer may be a real one, or else a stub that knows none of the words.
    is_stub = len(set(ids)) <= _OF_A_STUB < len(set(" ".join(texts).split())) / 2
    if not ids or is_stub or not 0 <= min(ids) <= max(ids) < model.vocab_size:
        return case
    ids = ids[: case.length]
    source = ids * pair.has_source
    start = getattr(model, "start_id", None) if source else None
    ids = ids if start is None else (start, *ids[:-1])
    return replace(case, length=len(ids), source=len(source), tokens=(ids, source))
