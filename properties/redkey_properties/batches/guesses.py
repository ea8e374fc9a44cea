"""What the first batches tell of the facts that were not declared. Each guess errs towards None."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from redkey_properties.batches.records import ABSENT, Record, real_tokens
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask
from redkey_spec.tokens import ahead

NEARLY_ALWAYS = 0.8  # leaves room for rows that were cut short, or that are faulty
_FEWEST_SELECTED, _CLUMPING = 200, 0.05  # for so many more neighbours to be no coincidence
_CLOSE_BY = 10  # ids: Llama 3's start token and its end of turn are 9 apart
_FEWEST_PADDED = 4  # rows: fewer may end in a rare token by chance
_RARE = 1 / 20  # of the rows: so many may end in a run of one token without being padded


def usual(groups: list[Ids], share: float = NEARLY_ALWAYS, least: int = 8) -> int | None:
    """The token that makes up this share of them all, if there are enough to tell."""
    tokens, counts = np.unique(np.concatenate([np.zeros(0, np.int64), *groups]), return_counts=True)
    if counts.sum() < least or counts.max() < share * counts.sum():
        return None
    return int(tokens[counts.argmax()])


def targets(head: list[Record]) -> list[Ids]:
    """The scored labels of each row that has any."""
    rows = (row[row != UNSCORED] for record in head for row in record.labels)
    return [row for row in rows if len(row)]


def _telling(record: Record) -> Mask:
    """The scored labels but for runs of one, which are padding that was scored."""
    labels, width = record.labels, record.labels.shape[1]
    in_a_run = (labels == ahead(labels, 1, width)) | (labels == ahead(labels, -1, width))
    return np.asarray(record.scored & ~in_a_run)


def agreement(head: list[Record], steps: int) -> float:
    """The share of the scored labels that are the input so many steps ahead."""
    hits = told = 0
    for record in head:
        inputs, telling = ahead(record.inputs, steps, record.labels.shape[1]), _telling(record)
        hits, told = hits + (telling & (record.labels == inputs)).sum(), told + telling.sum()
    return float(hits / max(told, 1))


def shifts(head: list[Record]) -> bool:
    return agreement(head, 1) + agreement(head, 2) > agreement(head, 0)


def mask_id(head: list[Record], changed_only: bool = False) -> int | None:
    """The usual input where the label differs from it; else the usual scored input."""
    changed, scored = [], []
    for record in head:
        at = _telling(record) & (True if record.keep is None else record.keep)
        scored.append(record.inputs[at])
        changed.append(record.inputs[at & (record.inputs != record.labels)])
    guess = usual(changed, 0.4)
    return guess if guess is not None or changed_only else usual(scored, 0.6)


def next_is_scored(head: list[Record]) -> float:
    both = sum((record.scored[:, 1:] & record.scored[:, :-1]).sum() for record in head)
    return float(both / max(sum(record.scored[:, :-1].sum() for record in head), 1))


def whole_words(head: list[Record]) -> bool:
    """Whether selected tokens stand together more than chance has them, as pieces of words do."""
    selected = sum(record.scored.sum() for record in head)
    # The rate near a selected token, wherever the padding is.
    near = sum((record.scored[:, 4:] & record.scored[:, :-4]).sum() for record in head)
    return bool(selected > _FEWEST_SELECTED and next_is_scored(head) > near / selected + _CLUMPING)


def pad_id(head: list[Record], masked: bool = False, encoded: bool = False) -> int | None:
    """What the attention mask hides; else the token of which many rows end or start in a run.

    A mask of all ones says that there is none. If the rows are `encoded`, that may be the fault.
    """
    pairs = [(record, record.originals if masked else record.inputs) for record in head]
    hidden = [
        text[~record.keep & (text != ABSENT)] for record, text in pairs if record.keep is not None
    ]
    rows = [row[row != ABSENT] for _, text in pairs for row in text]
    if not hidden:
        return padding_in_runs(rows)
    if encoded and not any(map(len, hidden)):
        return _only_at_the_ends(rows)
    return usual(hidden, least=1)


def _only_at_the_ends(rows: list[Ids]) -> int | None:
    """The token of which rows end or start in a run, if it never stands within a text."""
    token = padding_in_runs(rows)
    having = [row[None] for row in rows if token in row]
    is_within = any(token in row[real_tokens(row, None, token)] for row in having)
    return token if len(having) >= _FEWEST_PADDED and not is_within else None


def padding_in_runs(rows: list[Ids]) -> int | None:
    ends = [end for row in rows for end in (row[:3], row[-3:]) if len(end) == 3 and not np.ptp(end)]
    return usual([end[:1] for end in ends], least=max(int(_RARE * len(rows)), 1))


def target_ends(head: list[Record], pad: int | None) -> tuple[int | None, int | None]:
    """The pad and the EOS of targets, whose padding may be scored by mistake."""
    rows = targets(head)
    pad = padding_in_runs(rows) if pad is None else pad
    last = usual([row[-1:] for row in rows])
    padded = sum(len(row) > 1 and row[-1] == row[-2] == pad for row in rows) > _RARE * len(rows)
    unpadded = usual([row[row != pad][-1:] for row in rows])
    end = unpadded if unpadded is not None and (padded or last is None) else last
    # Targets without EOS may all end in a full stop. The sources have that too, before their EOS.
    sources = [row for record in head for row in record.unpadded(record.inputs, pad)]
    of_sources = usual([row[-1:] for row in sources if row[-2:].tolist() != [pad, pad]])
    is_a_word = end != pad and sum(end in row for row in sources) > len(sources) / 2
    return pad, of_sources if is_a_word and of_sources is not None else end


def reply_end(head: list[Record]) -> int | None:
    """The token in which most replies end, or else most rows: it may be unscored by mistake."""
    scored = usual([row[-1:] for row in targets(head)], 0.5, least=2)
    rows = (row for record in head for row in record.unpadded(record.inputs, None))
    return usual([row[-1:] for row in rows], 0.5, least=2) if scored is None else scored


def boundaries(head: list[Record], pad: int | None) -> tuple[int | None, int | None]:
    """CLS and SEP. A full stop may end every row too, so a token alone must never be selected."""
    rows = [row for record in head for row in record.unpadded(record.originals, pad)]
    first, last = usual([row[:1] for row in rows], 0.9), usual([row[-1:] for row in rows], 0.5)
    if first is not None and last is not None and len({row[:2].tobytes() for row in rows}) > 1:
        return first, last
    labels = {int(label) for record in head for label in np.unique(record.labels)}
    return None if first in labels else first, None if last in labels else last


def paired_start(head: list[Record], eos: int | None) -> int | None:
    """In joined documents, the token that stands only in pairs, and those only after an EOS.

    If EOS is not known, it is one token whose id is close by, as those of special tokens are.
    """
    rows = [record.inputs for record in head if record.inputs.shape[1] >= 4]
    windows = [sliding_window_view(each, 4, axis=1).reshape(-1, 4) for each in rows]
    before, token, after, beyond = np.concatenate([np.zeros((0, 4), np.int64), *windows]).T
    pair = (token == after) & (token != before) & (token != beyond)
    pair &= abs(before - token) <= _CLOSE_BY if eos is None else before == eos
    start = usual([token[pair]])
    if start is None or usual([before[pair & (token == start)]], 1) is None:
        return None
    return start if pair[(token == start) & (before != start)].all() else None
