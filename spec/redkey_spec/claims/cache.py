"""Feeding a text piece by piece gives what one pass over the whole text gives."""

from collections.abc import Callable, Iterable

from redkey_spec.claim import claim
from redkey_spec.inputs import Floats, Forward, ModelInputs
from redkey_spec.relations import Same

# Calls `step` from a fresh state, with a new chunk at each of these slots. -> [B,T,D]
Feed = Callable[[ModelInputs, list[int]], Floats]

_CODE = "GPT-2's released code"
# Whatever `forward` reads, a cache must agree with it, so known failures of these do not matter.
# Where outputs depend on the length, the full pass is one over the text so far.
WHAT_FORWARD_READS = ["causal.no_length", "causal.reads_past", "bidirectional.both_sides"]


@claim("cache.fresh", source=f"{_CODE}, sample.py", rests_on=["determinism.no_trace"])
def fresh(feed: Feed, text: ModelInputs, earlier_texts: Iterable[ModelInputs]) -> Same:
    """A fresh state remembers nothing of earlier texts."""
    last = [text.ids.shape[1] - 1]
    before = feed(text, last)
    for earlier in earlier_texts:
        feed(earlier, last)
    return Same(before, feed(text, last))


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
    stepped = feed(inputs, inputs.slots[prompt:].tolist())
    return Same(forward(inputs), stepped)


@claim(
    "cache.chunks",
    source=f"{_CODE}, model.py",
    rests_on=["cache.steps"],
    despite=WHAT_FORWARD_READS,
)
def chunks(forward: Forward, feed: Feed, inputs: ModelInputs, starts: list[int]) -> Same:
    """Any split of a text into chunks gives the outputs of one full pass."""
    stepped = feed(inputs, starts)
    return Same(forward(inputs), stepped)
