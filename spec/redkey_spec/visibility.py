"""Who may read whom: the rule that tells BERT, GPT and T5 apart.

BERT's queries read every key. GPT's read their own and earlier ones. T5 has a stack of each
kind, and every query of the second reads every output of the first.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from redkey_spec.claims import Claim
from redkey_spec.outputs import NO_TRACE, VARIES


def reads(
    query: ArrayLike, key: ArrayLike, *, causal: bool, prefix: int = 0, window: int | None = None
) -> NDArray[np.bool_]:
    """Whether the query at one position may read the key at another. Positions broadcast."""
    query, key = np.broadcast_arrays(query, key)
    in_order = (key <= query) | (key < prefix) | (not causal)
    return in_order if window is None else in_order & (abs(query - key) < window)


def same_chunk(query: ArrayLike, key: ArrayLike, chunk: int | None) -> NDArray[np.bool_]:
    """Chunked attention stays within blocks of `chunk` positions. None is one block for all."""
    query, key = np.broadcast_arrays(query, key)
    return np.asarray(query // chunk == key // chunk) if chunk else np.ones(query.shape, bool)


def grid(queries: int, keys: int, *, causal: bool) -> NDArray[np.bool_]:
    return reads(np.arange(queries)[:, None], np.arange(keys), causal=causal)  # [queries, keys]


def reach(window: int, layers: int) -> int:
    """The farthest that a token can be felt: each layer carries it `window - 1` further."""
    return layers * (window - 1)


def _pairs(what: str, queries: str, keys: str, *, causal: bool) -> str:
    allowed = grid(len(queries.split()), len(keys.split()), causal=causal)
    picture = " ".join("".join(".#"[cell] for cell in row) for row in allowed.tolist())
    shape = ",".join(map(str, allowed.shape))
    return f"{what} on `{queries}`: [{shape}], {allowed.sum()} pairs ({picture})"


_MLM_INPUT, _GPT_INPUT = "[MASK] key .", "BOS red key ."
_T5_SOURCE, _T5_DECODER_INPUT = "<S0> .", "BOS <S0> red key <S1>"

NO_FUTURE = Claim(
    "causal.no_future",
    "An output never depends on a later token.",
    "GPT, section 3.1",
    rests_on=(VARIES,),
    figures=lambda: [
        _pairs("GPT", _GPT_INPUT, _GPT_INPUT, causal=True),
        _pairs("T5's decoder", _T5_DECODER_INPUT, _T5_DECODER_INPUT, causal=True),
    ],
)
READS_PAST = Claim(
    "causal.reads_past",
    "An output depends on its own token and on every earlier one.",
    "GPT, section 3.1",
    rests_on=(NO_TRACE, NO_FUTURE),
    despite=(NO_FUTURE,),
)
NO_LENGTH = Claim(
    "causal.no_length",
    "An output does not depend on how many tokens follow it.",
    "GPT, section 3.1",
    rests_on=(NO_TRACE, NO_FUTURE),
)
TWO_WAY_PREFIX = Claim(
    "causal.prefix",
    "In a prefix language model, every position reads the whole prefix.",
    "T5, section 3.2.1",
    rests_on=(READS_PAST,),
    despite=(NO_FUTURE,),
)
CAUSAL_WINDOW = Claim(
    "causal.window",
    "With a sliding window or chunks, no output depends on a token beyond the layers' reach.",
    "Longformer, section 3.1",
    rests_on=(VARIES,),
)
BOTH_SIDES = Claim(
    "bidirectional.both_sides",
    "An encoder's output depends on every token, before and after it.",
    "BERT, section 3.1",
    rests_on=(NO_TRACE,),
    figures=lambda: [
        _pairs("BERT", _MLM_INPUT, _MLM_INPUT, causal=False),
        _pairs("T5's encoder", _T5_SOURCE, _T5_SOURCE, causal=False),
    ],
)
MASK_TOKEN = Claim(
    "bidirectional.mask_token",
    "The mask token hides a word, not a position: it reads the others and they read it.",
    "BERT, section 3.1",
    rests_on=(BOTH_SIDES,),
)
TWO_WAY_WINDOW = Claim(
    "bidirectional.window",
    "With a sliding window or chunks, no output depends on a token beyond the layers' reach, "
    "on either side.",
    "Longformer, section 3.1",
    rests_on=(VARIES,),
)
WHOLE_SOURCE = Claim(
    "cross.whole_source",
    "Every target position depends on every source token.",
    "T5, section 3.2.1",
    rests_on=(NO_TRACE,),
    figures=lambda: [_pairs("T5's cross-attention", _T5_DECODER_INPUT, _T5_SOURCE, causal=False)],
)
ANY_TARGET_LENGTH = Claim(
    "cross.any_length",
    "The source is read in the same way whether the target is shorter, as long, or longer.",
    "T5, section 3.2.1",
    rests_on=(NO_LENGTH,),
)
