"""BART's noise. Every word of the text is unique, so the source can be traced to it."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from redkey_properties.data.drawing import (
    advice_on_error,
    drawn_lengths,
    edge_lengths,
    nearest_length,
    spread_lengths,
)
from redkey_properties.data.mends import naming_slips_of
from redkey_properties.data.returned import (
    excerpt,
    first_broken,
    parts,
    reject,
    whole_numbers,
)
from redkey_properties.data.runner import DataRunner
from redkey_properties.engine.findings import Finding, failed, variant
from redkey_properties.engine.registry import declared, probe
from redkey_properties.engine.statistics import clumped, judge, pooled
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.data import Denoiser
from redkey_spec.claims import denoise
from redkey_spec.inputs import Ids

_USUAL = 512  # tokens; longer texts are sent only at a few lengths
_ALIKE = 200  # texts of one length, to see how much the count varies


@dataclass(frozen=True)
class Noised(denoise.Example):
    target: Ids

    @property
    def shape(self) -> tuple[int, int]:
        return 1, len(self.text)

    @property
    def conditions(self) -> set[str]:
        return {"several sentences"} if len(self.sentences) > 1 else set()

    @property
    def shown(self) -> dict[str, Ids]:
        return {"text": self.text, "source": self.source}


def _noise(trial: Trial[Denoiser], length: int) -> Noised:
    subject, rng = trial.subject, trial.rng
    opening, closing = ([] if end is None else [end] for end in (subject.bos_id, subject.eos_id))
    size = min(length - len(opening + closing), len(trial.ordinary_ids))
    body, cuts = rng.choice(trial.ordinary_ids, size, replace=False), [0, size]
    if subject.stop_id is not None:
        ends = rng.integers(2, np.clip(size // 2, 3, 16), size).cumsum()  # several, if they fit
        cuts = [0, *ends[ends < size - 1].tolist(), size]
        body[np.array(cuts[1:]) - 1] = subject.stop_id
    ids = np.array([*opening, *body, *closing])
    with advice_on_error(len(ids)):
        returned = trial.call("denoise", ids)
    source, target = parts(returned, "source", "target")
    source, target = whole_numbers(source, "source", 1), whole_numbers(target, "target", 1)
    if not denoise.output(source, target, subject.vocab_size):
        reject({"source": source, "target": target}, {}, subject.vocab_size, None)
    sentences = [body[start:stop].tolist() for start, stop in pairwise(cuts)]
    return Noised(
        ids, opening, sentences, closing, source, subject.mask_id, subject.stop_id, target
    )


def _planned(trial: Trial[Denoiser]) -> list[int]:
    subject, calls = trial.subject, trial.effort(200, 400, 3000)
    usual = nearest_length(subject, _USUAL)
    long = spread_lengths(trial, nearest_length(subject, usual // 2), usual, calls)
    return edge_lengths(trial, subject.shortest, subject.max_length) * 2 + long


NOISING = DataRunner[int, Noised](_noise, _planned, drawn_lengths)


@probe(denoise.output, Denoiser)
@naming_slips_of("denoise", NOISING)
def output(trial: Trial[Denoiser]) -> Finding:
    return NOISING.check(trial)


@probe(denoise.target, Denoiser)
def target(trial: Trial[Denoiser]) -> Finding:
    def test(example: Noised) -> Finding | None:
        shown = {"text": example.text, "target": example.target}
        return first_broken(denoise.target(example.target, example.text), shown)

    return NOISING.check(trial, test)


def _source_failure(example: Noised) -> Finding | None:
    return first_broken(denoise.source(example), example.shown)


@probe(denoise.source, Denoiser)
def source(trial: Trial[Denoiser]) -> Finding:
    return NOISING.check(trial, _source_failure)


@probe(denoise.permutation, Denoiser, needs=declared("stop_id"))
def permutation(trial: Trial[Denoiser]) -> Finding:
    def in_order(example: Noised) -> Finding | None:
        if all(np.all(share.hits) for share in denoise.permutation([example.order], False)):
            return None
        message = "The sentences are shuffled. Is that meant? Declare shuffles=True."
        return failed(message, excerpt(example.shown))

    if not trial.subject.shuffles:
        return NOISING.check(trial, in_order, {denoise.source: _source_failure})
    orders = [example.order for example in NOISING.sample(trial) if len(example.order) > 1]
    main, *details = map(pooled, denoise.permutation(orders, True))
    return judge([main], details, needed=0.3)


def _totals(trial: Trial[Denoiser]) -> tuple[int, int, int, int]:
    """Of the longer texts: their number, and their tokens, removed tokens and mask tokens."""
    sample = NOISING.sample(trial)
    usual = np.median([len(example.text) for example in sample])
    long = [example for example in sample if len(example.text) > usual / 2]
    tokens = sum(len(sentence) for example in long for sentence in example.sentences)
    removed, masks = np.sum([(example.removed, example.masks) for example in long], axis=0)
    return len(long), tokens, removed, masks


@probe(denoise.density, Denoiser)
def density(trial: Trial[Denoiser]) -> Finding:
    rate, size = trial.subject.density, trial.subject.mean_span
    texts, tokens, removed, _ = _totals(trial)
    share = denoise.density(removed, tokens, texts, rate, size)
    finding, overlapping = judge([clumped(share, size)], needed=rate / 2), denoise.overlapping(rate)
    if not finding.verdict.held or removed / tokens >= (rate + overlapping) / 2:
        return finding

    # Spans overlap by chance, so what that costs must vary among texts of one length.
    again = [_noise(trial, nearest_length(trial.subject, _USUAL)) for _ in range(_ALIKE)]
    counts, words = np.array([e.removed for e in again]), sum(map(len, again[0].sentences))
    cost = (rate - overlapping) * words
    # Its variance is about its mean where spans are sparse, and a quarter of that at a rate of 1.
    if counts.var() >= cost * np.exp(-2 * rate) / 2:
        return variant("overlapping_spans", finding.message, *finding.evidence)
    if counts.mean() >= rate * words - size - 1:
        return finding
    return failed(
        f"Texts of {words} tokens lose {counts.mean():.1f}, but should lose {rate * words:.1f}.",
        notes=[f"The count is too steady for overlapping spans: {counts.min()} to {counts.max()}."],
    )


@probe(denoise.infilling, Denoiser)
def infilling(trial: Trial[Denoiser]) -> Finding:
    size = trial.subject.mean_span
    texts, _, removed, masks = _totals(trial)
    finding = judge([pooled(denoise.infilling(masks, removed, texts, size))], needed=1 / size)
    mean = f"A mask token stands for {removed / max(masks, 1):.2f} tokens on average."
    return replace(finding, message=f"{mean} {finding.message}")
