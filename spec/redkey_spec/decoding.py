"""Writing one token after another gives what one pass over the finished text gives."""

from redkey_spec.claims import Claim
from redkey_spec.isolation import PADDED_ALONE
from redkey_spec.outputs import NO_TRACE
from redkey_spec.visibility import BOTH_SIDES, NO_LENGTH, READS_PAST, WHOLE_SOURCE

# Where outputs depend on the length, the full pass is one over the text so far.
_OF_ONE_PASS = NO_LENGTH, READS_PAST, BOTH_SIDES

FRESH = Claim(
    "cache.fresh",
    "A fresh state remembers nothing of earlier texts.",
    "GPT-2's released code, sample.py",
    rests_on=(NO_TRACE,),
)
STEPS = Claim(
    "cache.steps",
    "A prompt and then one token at a time give the outputs of one full pass.",
    "GPT-2's released code, sample.py",
    rests_on=(FRESH, READS_PAST, BOTH_SIDES, WHOLE_SOURCE, PADDED_ALONE),
    despite=_OF_ONE_PASS,
)
CHUNKS = Claim(
    "cache.chunks",
    "Any split of a text into chunks gives the outputs of one full pass.",
    "GPT-2's released code, model.py",
    rests_on=(STEPS,),
    despite=_OF_ONE_PASS,
)
GREEDY = Claim(
    "generation.greedy",
    "Each generated token is the likeliest after the prompt and the tokens generated so far.",
    "T5, section 3.1.2",
    rests_on=(CHUNKS,),
    despite=(*_OF_ONE_PASS, CHUNKS),
)
STOPS = Claim(
    "generation.stops",
    "A row ends at its first end token, and the other rows go on.",
    "T5's released code (mesh, transformer.py)",
    rests_on=(GREEDY,),
    despite=(*_OF_ONE_PASS, CHUNKS),
)
SOLO = Claim(
    "generation.batch",
    "Each row of a batch gets the continuation that it would get alone.",
    "T5's released code (mesh, transformer.py)",
    rests_on=(GREEDY,),
    despite=(*_OF_ONE_PASS, CHUNKS),
)
