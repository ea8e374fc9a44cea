"""The default experiments, grouped by the question that they answer."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from redkey_properties.lab.baselines import Baseline, Copy, Entropy, Frequencies
from redkey_properties.lab.experiment import Experiment, pretraining
from redkey_properties.lab.faults import FAULTS
from redkey_properties.lab.running import Outcome
from redkey_properties.lab.scores import rank, score
from redkey_spec.errors import UsageError

Outcomes = Mapping[str, Outcome]  # by the name of the design


class Study(NamedTuple):
    task: str
    designs: Mapping[str, Experiment]
    metrics: tuple[str, ...]
    baselines: tuple[type[Baseline], ...]
    conclude: Callable[[Outcomes], str]  # words the measurements, and assumes none


def _both_stages(objective: str, steps: int, *forms: tuple[str, str]) -> dict[str, Experiment]:
    return {
        f"{architecture}, {interface}, {stage}": Experiment(
            architecture, objective, stage, interface, steps=steps
        )
        for architecture, interface in forms
        for stage in ("fine-tuning", "from scratch")
    }


def _leader(metric: str, outcomes: Outcomes) -> str:
    best, *others = rank(*(replace(o[metric], design=name) for name, o in outcomes.items()))
    tied = sum(other.mean == best.mean for other in others)
    said = f'The best mean for "{metric}" is {best.mean:.3f}, by "{best.design}"'
    said += f" and {tied} more." if tied else "."
    if best.interval is None:
        return f"{said} One seed can't tell that from chance."
    low, high = best.interval
    near = sum(ends[0] <= high and low <= ends[1] for o in others if (ends := o.interval))
    return f"{said} Its interval overlaps those of {near} of the {len(others)} other designs."


def _verdict_on_ranking(metric: str, outcomes: Outcomes) -> str:
    try:
        return _leader(metric, outcomes)
    except UsageError as refusal:
        return f"Asked to rank them by {metric}, the lab declines. {refusal}"


def _leakage(outcomes: Outcomes) -> str:
    entropy = score(Entropy(_CAUSAL), "loss", "").mean
    return f"The grammar's entropy is {entropy:.3f} nats a token. " + " ".join(
        f"The {name} model scores {outcome['loss'].mean:.3f} on the intact record, and "
        f"{outcome['prefix-only loss'].mean:.3f} when it is given only the prefix."
        for name, outcome in outcomes.items()
    )


def _tokenisers(outcomes: Outcomes) -> str:
    words, pieces = outcomes.values()
    token, byte = (pieces[m].mean / words[m].mean for m in ("loss", "loss per byte"))
    return (
        f"In pieces, the loss is {token:.2f} times that in words per token, and {byte:.2f} times "
        f"per byte. {_verdict_on_ranking('loss', outcomes)}"
    )


def _faults(outcomes: Outcomes) -> str:
    def closing(outcome: Outcome) -> float:
        return float(np.mean([curve[-len(curve) // 10 :] for curve in outcome.curves]))

    pairs = (
        f"{name} {closing(outcome):.3f} and {outcome['prefix-only loss'].mean:.3f}"
        for name, outcome in outcomes.items()
    )
    return f"Training loss in the last tenth of the steps, and true loss: {'; '.join(pairs)}."


_CAUSAL = pretraining("decoder")
_WRITERS = ("decoder", "generation"), ("encoder-decoder", "generation")

STUDIES = {
    "colour": Study(
        "read a whole record and name the colour of its key",
        _both_stages(
            "colour", 250, ("encoder", "classifier"), ("decoder", "classifier"), *_WRITERS
        ),
        ("exact",),
        (Frequencies,),
        lambda outcomes: _leader("exact", outcomes),
    ),
    "continuation": Study(
        "predict the rest of a record from its first half",
        _both_stages("continuation", 200, *_WRITERS),
        ("loss",),
        (Frequencies, Entropy),
        lambda outcomes: _leader("loss", outcomes),
    ),
    "correction": Study(
        "rewrite a record in which two neighbouring words were swapped",
        _both_stages("correction", 500, *_WRITERS),
        ("exact", "edits made", "content kept"),
        (Copy,),
        lambda outcomes: _leader("exact", outcomes),
    ),
    "leakage": Study(
        "predict each next token of an intact record",
        {"two-way": replace(_CAUSAL, architecture="encoder"), "causal": _CAUSAL},
        ("loss", "prefix-only loss"),
        (Frequencies, Entropy),
        _leakage,
    ),
    "losses": Study(
        "each family's pretraining, on the same records",
        {
            "BERT's masking": pretraining("encoder"),
            "GPT's next token": _CAUSAL,
            "T5's spans": pretraining("encoder-decoder"),
            "a decoder's spans: two-way source, target scored": replace(
                _CAUSAL, objective="span", visibility="prefix"
            ),
        },
        ("loss",),
        (Frequencies,),
        lambda outcomes: _verdict_on_ranking("loss", outcomes),
    ),
    "tokenisers": Study(
        "predict each next token of the same records, cut in two ways",
        {"words": _CAUSAL, "pieces": pretraining("decoder", "pieces")},
        ("loss", "loss per byte"),
        (Frequencies, Entropy),
        _tokenisers,
    ),
    "faults": Study(
        "predict each next token, after training with a planted fault",
        {"sound" if fault == "none" else fault: replace(_CAUSAL, fault=fault) for fault in FAULTS},
        ("prefix-only loss", "well formed"),
        (Frequencies,),
        _faults,
    ),
}
