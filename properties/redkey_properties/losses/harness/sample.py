"""The planned cases that the claims about a loss's value share."""

import numpy as np

from redkey_properties.engine.trial import Trial
from redkey_properties.losses.harness.case import SOME_SCORED, WIDE, LossCase, Unscored
from redkey_properties.subjects.base import compiles_each_shape
from redkey_properties.subjects.data import Loss


def is_wide(loss: Loss) -> bool:
    return (loss.vocab_size or 0) > WIDE


def sample_cases(trial: Trial[Loss]) -> list[LossCase]:
    rng, loss = trial.rng, trial.subject
    # Axes of equal size hide a transposition from the shape checks; sums may go in blocks.
    sizes = [(1, 3, 5), (3, 4 - loss.shifts, 4), (5, 5 - loss.shifts, 5), (1, 1, 2), (4, 9, 33)]
    large = [(3, 1500, 7), (130, 9, 6), (2, 3, 70_001)]
    if loss.vocab_size is None:
        large.append((4, 4100, 3))  # just past 2^14 positions
    if is_wide(loss):
        sizes, large = sizes[:4], [(17, 2, 2)]  # just past a micro-batch of 16
    elif not compiles_each_shape(loss):
        lengths = np.exp(rng.uniform(0, np.log(301), trial.effort(4, 16, 200))).astype(int).tolist()
        sizes += [(int(rng.integers(1, 9)), n, int(rng.integers(2, 70))) for n in lengths]
    cases = [LossCase(*size, at, rng.choice([0, 4])) for size in sizes for at in SOME_SCORED]
    cases += [LossCase(*size, at) for size in large for at in (Unscored.NONE, Unscored.RIGHT)]
    return cases + [LossCase(*size, Unscored.WHOLE_ROWS) for size in large if size[0] > 16]
