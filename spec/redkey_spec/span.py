"""T5's span corruption: sentinels replace spans of the text, and the target spells them out."""

from redkey_spec.claims import Claim
from redkey_spec.contracts import SPAN_REMOVED
from redkey_spec.mlm import COUNT_RULES

_LAYOUT = "T5, section 3.1.4 and figure 2"
_SPANS = "T5, section 3.3.4"
_CODE = "T5's preprocessors.py"

OUTPUT = Claim(
    "span.output",
    "Source and target are rows of ids of the vocabulary, at every length up to the limit.",
    _LAYOUT,
)
END = Claim(
    "span.eos",
    "The target ends in EOS. The source always does, or never; and EOS is nowhere else.",
    f"{_LAYOUT}; {_CODE}",
    rests_on=(OUTPUT,),
    variants={"target_only": "The source has no EOS, though the released code gives it one."},
)
NO_LEAK = Claim(
    "span.no_leak",
    "The source holds no removed token: otherwise the task is copying.",
    _LAYOUT,
    rests_on=(OUTPUT,),
)
SENTINELS = Claim(
    "span.sentinels",
    "Each span has a reserved sentinel of its own, in the declared order, on both sides.",
    _LAYOUT,
    rests_on=(END, NO_LEAK),
    despite=(END, NO_LEAK),
    variants={
        "no_closing_sentinel": "The target may end without a closing sentinel, as in the "
        "released code.",
        "no_opening_sentinel": "If the text starts with a removed span, the target starts without "
        "a sentinel, as in the released code.",
    },
)
REBUILDS = Claim(
    "span.rebuilds",
    "Putting the target's spans in place of the source's sentinels gives back the text.",
    _LAYOUT,
    rests_on=(SENTINELS,),
    despite=(END, NO_LEAK, SENTINELS),
    figures=SPAN_REMOVED.figures,
)
DECODER_INPUT = Claim(
    "span.decoder_input",
    "The decoder's input is the start token and the target without its last token.",
    "T5, section 3.1.2 (teacher forcing)",
    rests_on=(OUTPUT,),
)
ANYWHERE = Claim(
    "span.random",
    "Spans are drawn afresh on each call, and fall all over the text.",
    _SPANS,
    rests_on=(REBUILDS,),
    despite=(END, NO_LEAK, SENTINELS, REBUILDS),
    variants={
        "ends_removed": "The first token is always kept and the last always removed, as in the "
        "released code: a short text only ever loses its tail."
    },
)
DENSITY = Claim(
    "span.density",
    "15% of the tokens are removed.",
    f"{_SPANS}; {_CODE}",
    rests_on=(ANYWHERE,),
    despite=(END, NO_LEAK, SENTINELS, REBUILDS, ANYWHERE),
    variants=COUNT_RULES,
)
LENGTH = Claim(
    "span.length",
    "A removed span has 3 tokens on average.",
    _SPANS,
    rests_on=(DENSITY,),
    despite=(END, NO_LEAK, SENTINELS, REBUILDS, ANYWHERE, DENSITY),
    variants={"single_tokens": "Each token is removed by a draw of its own, as in figure 2."},
)
