"""Which tokens a masker selects: how many, where, and afresh each time."""

from functools import partial

import numpy as np

from redkey_properties.data.counts import Histogram, recognise
from redkey_properties.data.drawing import nearest_length
from redkey_properties.data.mlm_exact import failure
from redkey_properties.data.mlm_sample import (
    MASKING,
    OUTERMOST,
    MaskCase,
    Masked,
    independent_sample,
    make_batch,
    mask,
    require_labels_in_place,
)
from redkey_properties.data.repeats import Repeats
from redkey_properties.engine.findings import Finding, failed, inconclusive, passed
from redkey_properties.engine.registry import named, probe
from redkey_properties.engine.statistics import (
    ALPHA,
    BinomialTest,
    bands,
    clumped,
    judge,
    pooled,
    series,
)
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.batches import Batches
from redkey_properties.subjects.data import Masker
from redkey_spec.claims import mlm
from redkey_spec.inputs import Ids
from redkey_spec.relations import Share
from redkey_spec.results import Verdict
from redkey_spec.row_counts import Count, percent, unrounded

_SELECTED = "selected tokens"
_WORD = 2  # tokens in a run of pieces, on average
_ID_RANGES, _PLACES = 16, 512  # that are tested one by one
_ABOVE_A_FLOOR = 7  # words due to a row, which is then empty less than once in a thousand


@probe(mlm.independent, Masker)
def independent(trial: Trial[Masker]) -> Finding:
    require_labels_in_place(trial)
    same = make_batch(trial, MaskCase(8, nearest_length(trial.subject, 96)))
    for rows in (same.ids, same.ordinary, same.word_starts, same.segments):
        rows[1] = rows[0]
    again = [mask(trial, same) for _ in range(trial.effort(40, 140, 600))]
    # However short the rows, a mask that could have been another recurs at most every other time.
    first = again[0].selected
    has_choice = first.any(axis=1) & (first != same.ordinary).any(axis=1)
    new = (mlm.independent(batch.selected.tobytes(), [first.tobytes()]) for batch in again)
    if has_choice.any() and not any(new):
        return failed(f"{len(again)} calls on one batch all selected the same tokens.")
    repeats = Repeats(mlm.independent)
    for call, batch in enumerate([*again, *MASKING.sample(trial)]):
        repeats.add(batch.ordinary, batch.selected, f"call {call}")
    return repeats.finding()


@probe(mlm.rate, Masker)
def rate(trial: Trial[Masker]) -> Finding:
    # With and without its optional arguments, a masker may count in different ways.
    paths: dict[bool, list[Histogram]] = {}
    for batch in independent_sample(trial):
        if not batch.case.pieces:
            seen = Histogram.in_batch(batch.real, batch.ordinary, batch.selected)
            paths.setdefault(batch.case.bare, []).append(seen)
    test = rate_beside_specials if trial.known_to_fail(mlm.specials) else selection_rate
    findings = [
        test(trial.subject, Histogram.merged(paths[bare]), alpha=ALPHA / len(paths))
        for bare in sorted(paths)
    ]
    return min(findings, key=lambda finding: (not finding.verdict.broken, finding.verdict.held))


def _counts(subject: Masker | Batches, seen: Histogram) -> list[Count]:
    return mlm.rate(seen.eligible, seen.specials, subject.rate, subject.max_predictions)


def rough_rate(subject: Masker | Batches, seen: Histogram) -> BinomialTest:
    """The share of selected tokens, where a row's budget is known only to within a word or so."""
    tokens = seen.total(seen.eligible)
    due = unrounded(_counts(subject, seen))
    mean, slack = seen.total(due) / tokens, seen.rows.sum() / tokens
    hits = seen.total(seen.selected)
    return clumped(Share(_SELECTED, hits, mean - slack, mean + slack, tokens), _WORD)


def rate_beside_specials(
    subject: Masker | Batches, seen: Histogram, alpha: float = ALPHA
) -> Finding:
    """Special tokens and padding may use up a row's count, so keep to long rows with no padding."""
    long = seen.where((seen.side == 0) & (2 * seen.eligible > seen.eligible.max()))
    if not len(long.rows):
        return inconclusive("Special tokens are selected too, and every long row is padded.")
    return judge([rough_rate(subject, long)], needed=subject.rate / 2, alpha=alpha)


def selection_rate(
    subject: Masker | Batches, seen: Histogram, alpha: float = ALPHA, spared: float = 0.0
) -> Finding:
    def test(rows: Histogram) -> Finding:
        counts = _counts(subject, rows)
        return recognise(rows, counts, subject.rate, _SELECTED, alpha=alpha, spared=spared)

    finding, limit, largest = test(seen), subject.max_predictions, seen.selected.max()
    if not finding.verdict.broken:
        return finding
    if limit and largest > limit:
        return failed(f"A row had {largest} selected tokens, but max_predictions is {limit}.")
    beyond = seen.selected[subject.rate * seen.eligible > 1.5 * largest + 1]
    if largest and not limit and len(beyond) and np.median(beyond) == largest:
        return finding.plus(note=f"No row had more than {largest}. Meant? Declare max_predictions.")
    unpadded = seen.where(seen.side == 0)
    if len(unpadded.rows) and test(unpadded).verdict.held:
        return finding.plus(note="It holds on rows without padding.")
    return finding


@probe(mlm.positions, Masker)
def positions(trial: Trial[Masker]) -> Finding:
    batches = [batch for batch in independent_sample(trial) if not batch.case.pieces]
    sizes = np.concatenate([batch.ordinary.sum(axis=1) for batch in batches])  # [rows]
    counts = np.concatenate([batch.selected.sum(axis=1) for batch in batches])
    if not counts.any():
        return inconclusive("No token was selected.")
    hit = np.concatenate([batch.selected[batch.ordinary] for batch in batches])  # [tokens]
    ids = np.concatenate([batch.ids[batch.ordinary] for batch in batches])
    segment = np.concatenate([batch.segments[batch.ordinary] for batch in batches])
    row = np.arange(len(sizes)).repeat(sizes)
    size, count = sizes[row], counts[row]
    by = partial(series, mlm.positions([hit], count, size))
    place = np.arange(len(hit)) - (sizes.cumsum() - sizes).repeat(sizes)

    def numbers(last: int) -> list[str]:
        return [str(number + 1) for number in range(last)]

    def alone(token: int) -> BinomialTest:
        at = ids == token
        return pooled(mlm.positions([hit[at]], count[at], size[at]), "id", str(token))

    def together(what: str, keys: Ids) -> BinomialTest:
        first, second = _pairs_alike(keys)
        both = mlm.positions([hit[first], hit[second]], count[first], size[first])
        return pooled(both._replace(name=f"{what} that are selected together"))

    ends = {*trial.ordinary_ids[:OUTERMOST], *trial.ordinary_ids[-OUTERMOST:]}
    outermost = [alone(token) for token in sorted(ends)]
    width = -(-trial.subject.vocab_size // _ID_RANGES)
    ranges = [f"{start}-{start + width - 1}" for start in range(0, _ID_RANGES * width, width)]
    tenths = by("tenth of the row", numbers(10), 10 * place // size)
    details = [
        *by("place from the start", *bands(place + 1)),
        *by("place from the end", *bands(size - place)),
        *by("place", numbers(min(sizes.max(), _PLACES)), place.clip(None, _PLACES - 1)),
        *by("place in a cycle of 8", numbers(8), place % 8),
        *by("segment", ["0", "1"], segment),
        *by("ids", ranges, ids // width),
        *outermost,
        together("neighbours", row),
        together("equal tokens of a row", row * trial.subject.vocab_size + ids),
    ]
    finding = judge(tenths, details, needed=trial.subject.rate / 2)
    if finding.verdict.broken and any(not s.hits and s.p_value < ALPHA for s in outermost):
        return finding.plus(note="If an id is never selected on purpose, list it in special_ids.")
    return finding


def _pairs_alike(keys: Ids) -> tuple[Ids, Ids]:
    """The indexes of pairs of equal keys. No index is in two pairs."""
    order = keys.argsort(kind="stable")
    first, second = order[:-1:2], order[1::2]
    alike = keys[first] == keys[second]
    return first[alike], second[alike]


@probe(mlm.whole_words, Masker, needs=named("mask", "words"))
def whole_words(trial: Trial[Masker]) -> Finding:
    def test(batch: Masked) -> Finding | None:
        split = ~mlm.whole_words(batch.selected, batch.words)
        return failure(batch, split, "only a part of a word is selected")

    require_labels_in_place(trial)
    together = MASKING.check(trial, test)
    if not together.verdict.held:
        return together
    if trial.known_to_fail(mlm.specials, mlm.independent, mlm.rate):
        return inconclusive("Words are selected whole, but a known failure distorts their rate.")
    subject = trial.subject
    batches = [batch for batch in MASKING.sample(trial) if batch.case.pieces]
    table = np.concatenate([_word_counts(batch) for batch in batches], axis=1)
    tokens, words, specials, longest, picked_tokens, picked_words = table
    cap = subject.max_predictions or np.inf
    if picked_tokens.max() > cap:
        return failed(f"A row had {picked_tokens.max()} selected tokens, above max_predictions.")

    # A budget of tokens is met to within a word, and a budget of words to within rounding.
    for unit, size, picked, slack in (
        ("tokens", tokens, picked_tokens, longest),
        ("words", words, picked_words, 1),
    ):
        full = picked_tokens > cap - longest
        if mlm.meets_budget(picked, size, specials, slack, subject.rate, cap, full).all():
            budget = f"Each row's budget is {percent(subject.rate)} of its {unit}."
            return passed(f"{together.message} {budget}")

    # Else each word has a draw of its own. Keep to rows that no floor or cap touches.
    free = (subject.rate * words >= _ABOVE_A_FLOOR) & (subject.rate * tokens <= cap / 3)
    if not free.any():
        free = subject.rate * tokens <= max(cap / 3, 1)
    most = subject.rate + ((1 - subject.rate) ** words[free]).sum() / max(words[free].sum(), 1)
    share = Share("selected words", picked_words[free], subject.rate, most, words[free])
    finding = judge([pooled(share)], needed=subject.rate / 3)
    if finding.verdict is Verdict.FAIL and trial.verdict(mlm.rate).held:
        return finding.plus(note="It holds while every word is a single token.")
    return finding


def _word_counts(batch: Masked) -> np.ndarray:
    """For each row: tokens, words, specials, the longest word, and selected tokens and words."""
    column = np.arange(batch.case.length)
    start = np.maximum.accumulate(batch.word_starts * column, axis=1)
    longest = ((column - start + 1) * batch.ordinary).max(axis=1)
    kinds = batch.ordinary, batch.word_starts, batch.real & ~batch.ordinary
    picked = batch.selected, batch.selected & batch.word_starts
    return np.array([*np.sum(kinds, axis=2), longest, *np.sum(picked, axis=2)])
