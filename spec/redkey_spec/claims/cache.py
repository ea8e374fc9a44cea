"""Feeding a text piece by piece gives what one pass over the whole text gives."""

from collections.abc import Callable
from typing import Any

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Floats, Forward, ModelInputs
from redkey_spec.relations import Different, Exact, Same

# Calls `step` from a fresh state, with a new chunk at each of these slots. -> [B,T,D]
Feed = Callable[[ModelInputs, list[int]], Floats]

_CODE = "GPT-2's released code"
# Whatever `forward` reads, a cache must agree with it, so known failures of these do not matter.
# Where outputs depend on the length, the full pass is one over the text so far.
WHAT_FORWARD_READS = ["causal.no_length", "causal.reads_past", "bidirectional.both_sides"]


@claim("cache.fresh", source=f"{_CODE}, sample.py", rests_on=["determinism.no_trace"])
def fresh(feed: Feed, text: ModelInputs, starts: list[int], due: Floats, since: str) -> Same:
    """A fresh state remembers nothing of earlier texts.

    `due` are the text's outputs, and `since` is what has been fed after they were taken.
    """
    return Same(due, feed(text, starts), f"two starts from state=None, before and after {since}")


@fresh.clause
def with_a_state(returned: Any) -> Exact:
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    kind = type(returned).__name__
    return Exact(is_pair, f"`step` returned a {kind}, not the pair (outputs, state)")


@claim(
    "cache.steps",
    source=f"{_CODE}, sample.py",
    rests_on=[
        "cache.fresh",
        "causal.reads_past",
        "bidirectional.both_sides",
        "cross.whole_source",
        "padding.alone",
    ],
    despite=WHAT_FORWARD_READS,
)
def steps(forward: Forward, feed: Feed, inputs: ModelInputs, prompt: int) -> Same:
    """A prompt and then one token at a time give the outputs of one full pass."""
    return _as_one_pass(forward, feed, inputs, inputs.slots[prompt:].tolist())


@steps.clause
def reads_its_cache(feed: Feed, inputs: ModelInputs, others: ModelInputs) -> Different:
    """Coarse rounding can cover a small difference, but not that the cache counts for nothing."""
    last = len(inputs.slots) - 1
    both = inputs.above(inputs.changed(others, inputs.slots == last - 1))  # under one scale
    one, other = feed(both, [last])[:, last]
    return Different(one, other, "Changing the cached token never moved the next step's output.")


@claim(
    "cache.chunks",
    source=f"{_CODE}, model.py",
    rests_on=["cache.steps"],
    despite=WHAT_FORWARD_READS,
)
def chunks(forward: Forward, feed: Feed, inputs: ModelInputs, starts: list[int]) -> Same:
    """Any split of a text into chunks gives the outputs of one full pass."""
    return _as_one_pass(forward, feed, inputs, starts)


def _as_one_pass(forward: Forward, feed: Feed, inputs: ModelInputs, starts: list[int]) -> Same:
    stepped = feed(inputs, starts)
    return Same(forward(inputs), stepped, f"forward and step in {in_chunks(inputs, starts)}")


def in_chunks(inputs: ModelInputs, starts: list[int]) -> str:
    sizes = np.diff([0, *starts, len(inputs.slots)]).tolist()
    shown = sizes if len(sizes) < 8 else [*sizes[:3], "...", sizes[-1]]
    return f"chunks of {' + '.join(map(str, shown))}"
