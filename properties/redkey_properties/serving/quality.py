"""What a quantised server loses, as far as its lists of the likeliest tokens show."""

import numpy as np

from redkey_properties.engine.findings import Stop, inconclusive
from redkey_properties.engine.trial import Trial
from redkey_properties.floats.quality import BLOCK, Quality, figures_of
from redkey_properties.serving.caller import Case, ServerCaller, usual_cases
from redkey_properties.serving.cases import own_texts
from redkey_properties.serving.noise import typical_gap
from redkey_properties.subjects.server import Server
from redkey_spec.inputs import Floats

_NEVER = 1e-12  # a probability, for an entry that is not listed


def quality_of(trial: Trial[Server]) -> Quality:
    """All unlisted tokens count as one, which can only lower the divergence.

    A verdict takes more replies than a figure. Take it with `trial.cached`.
    """
    caller = ServerCaller(trial)
    count = trial.effort(8, 24, 200) if trial.subject.max_kl else 4
    cases = [*own_texts(caller)] or [*usual_cases(caller), *(Case(24, 16, n) for n in range(count))]
    rows = [row for row in map(caller.rescored, cases) if row.values.size]
    if not rows:
        raise Stop(inconclusive("It wrote nothing that the original could follow."))
    figures = np.hstack(
        [
            figures_of(_with_the_rest(row.originals), _with_the_rest(row.values), True)
            for row in rows
        ]
    )
    figures[1] = np.concatenate([row.behind > 0 for row in rows])
    sample = f"{figures.shape[1]:,} tokens that it wrote"
    return Quality.of(figures, True, typical_gap(rows), sample, BLOCK)


def _with_the_rest(logprobs: Floats) -> Floats:
    """[N,K] -> [N,K+1]"""
    listed = np.nan_to_num(np.exp(logprobs.astype(float)))
    return np.asarray(np.log(np.c_[listed, 1 - listed.sum(axis=1)].clip(_NEVER)))
