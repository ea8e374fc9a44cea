"""Greedy generation writes the likeliest token, again and again, until the end token."""

from redkey_spec.claim import claim
from redkey_spec.claims.cache import WHAT_FORWARD_READS
from redkey_spec.inputs import Floats
from redkey_spec.relations import Same

_CODE = "T5's released code (mesh, transformer.py)"
_DESPITE = [*WHAT_FORWARD_READS, "cache.chunks"]


@claim("generation.greedy", source="T5, section 3.1.2", rests_on=["cache.chunks"], despite=_DESPITE)
def greedy(logits: Floats, token: int, vocab_size: int) -> Same:
    """Each generated token is the likeliest after the prompt and the tokens generated so far.

    `logits` [V] are what `forward` gives after those. Any past `vocab_size` only pad the table.
    """
    return Same(logits[:vocab_size].max(), logits[token])


@claim("generation.stops", source=_CODE, rests_on=["generation.greedy"], despite=_DESPITE)
def stops(written: list[int], eos_id: int, pad_id: int | None) -> bool:
    """A row ends at its first end token, and the other rows go on."""
    after = written[written.index(eos_id) + 1 :] if eos_id in written else []
    return set(after) <= {eos_id, pad_id} or max(after) < 0  # some fill the row with -1


@claim("generation.batch", source=_CODE, rests_on=["generation.greedy"], despite=_DESPITE)
def batch(logits_alone: Floats, token: int, vocab_size: int) -> Same:
    """Each row of a batch gets the continuation that it would get alone."""
    return greedy(logits_alone, token, vocab_size)
