"""Which tokens a masker selects: how many, where, and afresh each time."""

import numpy as np

from redkey_impl.objectives import Ids
from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Finding, failed, inconclusive, passed
from redkey_properties.engine.registry import named, probe
from redkey_properties.engine.statistics import ALPHA, Share, bands, clumped, judge, percent, series
from redkey_properties.probes.data.counts import Counts, recognise
from redkey_properties.probes.data.mlm_rules import breach
from redkey_properties.probes.data.mlm_sample import (
    MASKING,
    OUTERMOST,
    Masked,
    Plan,
    independent_sample,
    make_batch,
    mask,
    require_labels_in_place,
)
from redkey_properties.probes.data.repeats import Repeats
from redkey_spec.claims import mlm
from redkey_spec.results import Verdict
from redkey_spec.subjects.data import Batches, Masker

_SELECTED = "selected tokens"


@probe(mlm.independent, Masker)
def independent(context: ProbeContext[Masker]) -> Finding:
    require_labels_in_place(context)
    same = make_batch(context, Plan(8, min(96, context.subject.max_length)))
    same.ids[1] = same.ids[0]
    again = [mask(context, same) for _ in range(context.effort(40, 140, 600))]
    # However short the rows, a mask that could have been another recurs at most every other time.
    first = again[0].selected
    has_choice = first.any(axis=1) & (first != same.ordinary).any(axis=1)
    if has_choice.any() and all((batch.selected == first).all() for batch in again):
        return failed(f"{len(again)} calls on one batch all selected the same tokens.")
    repeats = Repeats()
    for call, batch in enumerate([*again, *MASKING.sample(context)]):
        repeats.add(batch.ordinary, batch.selected, f"call {call}")
    return repeats.finding()


@probe(mlm.rate, Masker)
def rate(context: ProbeContext[Masker]) -> Finding:
    # With and without its optional arguments, a masker may count in different ways.
    paths: dict[bool, list[Counts]] = {}
    for batch in independent_sample(context, "selection"):
        if not batch.plan.pieces:
            counts = Counts.in_batch(batch.real, batch.ordinary, batch.selected)
            paths.setdefault(batch.plan.bare, []).append(counts)
    test = rate_beside_specials if context.known_to_fail(mlm.specials) else selection_rate
    findings = [
        test(context.subject, Counts.merged(paths[bare]), alpha=ALPHA / len(paths))
        for bare in sorted(paths)
    ]
    return min(findings, key=lambda finding: (not finding.verdict.broken, finding.verdict.held))


def rough_rate(subject: Masker | Batches, counts: Counts) -> Share:
    """The share of selected tokens, where a row's budget is known only to within a word or so."""
    tokens = counts.total(counts.eligible)
    due = np.minimum(subject.rate * counts.eligible, subject.max_predictions or np.inf)
    mean, slack = counts.total(due) / tokens, counts.rows.sum() / tokens
    hits = counts.total(counts.selected)
    return clumped(_SELECTED, hits, tokens, mean - slack, mean + slack, size=2)


def rate_beside_specials(
    subject: Masker | Batches, counts: Counts, alpha: float = ALPHA
) -> Finding:
    """Special tokens and padding may use up a row's count, so keep to long rows with no padding."""
    long = counts.where((counts.side == 0) & (2 * counts.eligible > counts.eligible.max()))
    if not len(long.rows):
        return inconclusive("Special tokens are selected too, and every long row is padded.")
    return judge([rough_rate(subject, long)], needed=subject.rate / 2, alpha=alpha)


def selection_rate(
    subject: Masker | Batches, counts: Counts, alpha: float = ALPHA, spared: float = 0.0
) -> Finding:
    limit, largest = subject.max_predictions, counts.selected.max()
    if limit and largest > limit:
        return failed(f"A row had {largest} selected tokens, but max_predictions is {limit}.")

    def test(rows: Counts) -> Finding:
        cap = rows.eligible.clip(None, limit or counts.eligible.max())
        return recognise(rows, subject.rate, [cap], _SELECTED, alpha=alpha, spared=spared)

    finding = test(counts)
    if not finding.verdict.broken:
        return finding
    beyond = counts.selected[subject.rate * counts.eligible > 1.5 * largest + 1]
    if largest and not limit and len(beyond) and np.median(beyond) == largest:
        return finding.plus(note=f"No row had more than {largest}. Meant? Declare max_predictions.")
    unpadded = counts.where(counts.side == 0)
    if len(unpadded.rows) and test(unpadded).verdict.held:
        return finding.plus(note="It holds on rows without padding.")
    return finding


@probe(mlm.positions, Masker)
def positions(context: ProbeContext[Masker]) -> Finding:
    """Given its row's count k of n, each token is selected with chance k/n under any rule."""
    batches = [batch for batch in independent_sample(context, "selection") if not batch.plan.pieces]
    sizes = np.concatenate([batch.ordinary.sum(axis=1) for batch in batches])  # [rows]
    picks = np.concatenate([batch.selected.sum(axis=1) for batch in batches])
    if not picks.any():
        return inconclusive("No token was selected.")
    hit = np.concatenate([batch.selected[batch.ordinary] for batch in batches])  # [tokens]
    ids = np.concatenate([batch.ids[batch.ordinary] for batch in batches])
    segment = np.concatenate([batch.segments[batch.ordinary] for batch in batches])
    row = np.arange(len(sizes)).repeat(sizes)
    size, chance = sizes[row], (picks / sizes)[row]
    place = np.arange(len(hit)) - (sizes.cumsum() - sizes).repeat(sizes)

    def by(what: str, places: list[str], group: np.ndarray) -> list[Share]:
        return series(_SELECTED, what, places, group, hit, chance, chance)

    def numbers(count: int) -> list[str]:
        return [str(number + 1) for number in range(count)]

    def alone(token: int) -> Share:
        at = ids == token
        due = chance[at].sum() / max(at.sum(), 1)
        return Share(_SELECTED, hit[at].sum(), at.sum(), due, due, "id", str(token))

    def together(what: str, keys: Ids) -> Share:
        """Two tokens of a row are both selected with chance k(k-1) / n(n-1)."""
        first, second = _pairs_alike(keys)
        due = (picks * (picks - 1) / (sizes * (sizes - 1)).clip(1))[row[first]]
        mean, both = due.sum() / max(len(due), 1), hit[first] & hit[second]
        return Share(f"{what} that are selected together", both.sum(), len(both), mean, mean)

    ends = {*context.ordinary_ids[:OUTERMOST], *context.ordinary_ids[-OUTERMOST:]}
    outermost = [alone(token) for token in sorted(ends)]
    width = -(-context.subject.vocab_size // 16)
    ranges = [f"{start}-{start + width - 1}" for start in range(0, 16 * width, width)]
    tenths = by("tenth of the row", numbers(10), 10 * place // size)
    details = [
        *by("place from the start", *bands(place + 1)),
        *by("place from the end", *bands(size - place)),
        *by("place", numbers(min(sizes.max(), 512)), place.clip(None, 511)),
        *by("place in a cycle of 8", numbers(8), place % 8),
        *by("segment", ["0", "1"], segment),
        *by("ids", ranges, ids // width),
        *outermost,
        together("neighbours", row),
        together("equal tokens of a row", row * context.subject.vocab_size + ids),
    ]
    finding = judge(tenths, details, needed=context.subject.rate / 2)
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
def whole_words(context: ProbeContext[Masker]) -> Finding:
    def rule(batch: Masked) -> Finding | None:
        later_piece = batch.ordinary & ~batch.word_starts
        split = later_piece & np.diff(batch.selected, axis=1, prepend=False)
        return breach(batch, split, "only a part of a word is selected")

    require_labels_in_place(context)
    together = MASKING.hold(context, rule)
    if not together.verdict.held:
        return together
    if context.known_to_fail(mlm.specials, mlm.independent, mlm.rate):
        return inconclusive("Words are selected whole, but a known failure distorts their rate.")
    subject = context.subject
    batches = [batch for batch in MASKING.sample(context) if batch.plan.pieces]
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
        least = np.minimum(subject.rate * size, cap) - slack
        reached = (picked >= least) | (picked_tokens > cap - longest)
        if (reached & (picked <= subject.rate * (size + specials) + slack)).all():
            budget = f"Each row's budget is {percent(subject.rate)} of its {unit}."
            return passed(f"{together.message} {budget}")

    # Else each word has a draw of its own. Keep to rows that no floor or cap touches.
    free = (subject.rate * words >= 7) & (subject.rate * tokens <= cap / 3)
    if not free.any():
        free = subject.rate * tokens <= max(cap / 3, 1)
    most = subject.rate + ((1 - subject.rate) ** words[free]).sum() / max(words[free].sum(), 1)
    share = Share("selected words", picked_words[free].sum(), words[free].sum(), subject.rate, most)
    finding = judge([share], needed=subject.rate / 3)
    if finding.verdict is Verdict.FAIL and context.verdict(mlm.rate).held:
        return finding.plus(note="It holds while every word is a single token.")
    return finding


def _word_counts(batch: Masked) -> np.ndarray:
    """For each row: tokens, words, specials, the longest word, and selected tokens and words."""
    column = np.arange(batch.plan.length)
    start = np.maximum.accumulate(batch.word_starts * column, axis=1)
    longest = ((column - start + 1) * batch.ordinary).max(axis=1)
    kinds = batch.ordinary, batch.word_starts, batch.real & ~batch.ordinary
    picked = batch.selected, batch.selected & batch.word_starts
    return np.array([*np.sum(kinds, axis=2), longest, *np.sum(picked, axis=2)])
