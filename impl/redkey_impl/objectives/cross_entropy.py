"""The loss of every objective: cross-entropy over the scored positions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from redkey_impl.objectives import Ids
from redkey_spec.facts import UNSCORED


def token_losses(logits: NDArray[Any], labels: Ids) -> NDArray[np.float64]:
    """-log p(label) at each position, in nats, and 0 where nothing is scored."""
    scored = labels != UNSCORED  # [B,T]
    scores = logits[scored].astype(np.float64)  # [N,V]
    scores -= scores.max(axis=-1, keepdims=True)
    right = scores[np.arange(len(scores)), labels[scored]]  # [N]
    losses = np.zeros(labels.shape)
    losses[scored] = np.log(np.exp(scores).sum(axis=-1)) - right
    return losses


def cross_entropy(
    logits: NDArray[Any],
    labels: Ids,
    *,
    shift: bool = False,
    reduction: str = "mean",
    total: int | None = None,
) -> float:
    """With `shift`, the logits at t are scored against the label at t + 1.

    `total` is the whole batch's denominator, so that its micro-batches add up.
    """
    if shift:
        logits, labels = logits[:, :-1], labels[:, 1:]
    sums = token_losses(logits, labels).sum(axis=1)  # [B]
    counts = (labels != UNSCORED).sum(axis=1)  # [B]
    if reduction == "row_mean":
        return float((sums / counts).sum() / (total or len(sums)))
    return float(sums.sum() / {"mean": total or counts.sum(), "sum": 1}[reduction])
