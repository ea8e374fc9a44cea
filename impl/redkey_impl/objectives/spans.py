"""T5's span corruption: sentinels stand in for removed spans, and the target spells them out."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from redkey_impl.objectives import Flags, Ids


def random_spans(
    length: int,
    rng: Generator,
    *,
    density: float = 0.15,
    mean_span: float = 3.0,
    max_spans: int = 99,
) -> Flags:
    """Which tokens to remove. As in the released code, the text starts kept and ends removed."""
    removed = min(max(round(density * length), 1), length - 1)
    kept = length - removed
    spans = min(max(round(removed / mean_span), 1), kept, max_spans)
    runs = np.stack([_partition(kept, spans, rng), _partition(removed, spans, rng)], axis=1)
    return np.repeat(np.tile([False, True], spans), runs.ravel())


def _partition(total: int, parts: int, rng: Generator) -> Ids:
    """Positive lengths that sum to `total`, all such lists being equally likely."""
    cuts = np.sort(rng.choice(total - 1, parts - 1, replace=False)) + 1
    return np.diff(np.concatenate([[0], cuts, [total]]))


def paper_layout(
    ids: Ids, removed: Flags, sentinel_ids: Sequence[int], eos_id: int
) -> tuple[Ids, Ids]:
    """Source and target as in Figure 2: a sentinel before each span, and one to close."""
    # An empty kept run at each end gives the target its opening and closing sentinels.
    target = collapse(np.r_[0, ids, 0], np.r_[True, ~removed, True], sentinel_ids)
    return np.append(collapse(ids, removed, sentinel_ids), eos_id), np.append(target, eos_id)


def released_layout(
    ids: Ids, removed: Flags, sentinel_ids: Sequence[int], eos_id: int
) -> tuple[Ids, Ids]:
    """Source and target as in the released code, whose target has a sentinel for each kept run."""
    source, target = collapse(ids, removed, sentinel_ids), collapse(ids, ~removed, sentinel_ids)
    return np.append(source, eos_id), np.append(target, eos_id)


def collapse(ids: Ids, hidden: Flags, sentinel_ids: Sequence[int]) -> Ids:
    """Replace each run of hidden tokens with the next sentinel."""
    starts = hidden & ~np.concatenate([[False], hidden[:-1]])
    if (runs := int(starts.sum())) > len(sentinel_ids):
        raise ValueError(f"{runs} sentinels are needed, but there are {len(sentinel_ids)}.")
    marked = ids.copy()
    marked[starts] = sentinel_ids[:runs]
    return marked.compress(starts | ~hidden)
