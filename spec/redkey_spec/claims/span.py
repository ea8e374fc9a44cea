"""T5's span corruption: sentinels replace spans of the text, and the target spells them out."""

from redkey_spec.claim import claim
from redkey_spec.claims.mlm import COUNT_RULES
from redkey_spec.contracts import SPAN_REMOVED

_LAYOUT = "T5, section 3.1.4 and figure 2"
_SPANS = "T5, section 3.3.4"
_CODE = "T5's preprocessors.py"


@claim("span.output", source=_LAYOUT)
def output() -> None:
    """Source and target are rows of ids of the vocabulary, at every length up to the limit."""


@claim(
    "span.eos",
    source=f"{_LAYOUT}; {_CODE}",
    rests_on=["span.output"],
    variants={"target_only": "The source has no EOS, though the released code gives it one."},
)
def eos() -> None:
    """The target ends in EOS. The source always does, or never; and EOS is nowhere else."""


@claim("span.no_leak", source=_LAYOUT, rests_on=["span.output"])
def no_leak() -> None:
    """The source holds no removed token: otherwise the task is copying."""


@claim(
    "span.sentinels",
    source=_LAYOUT,
    rests_on=["span.eos", "span.no_leak"],
    despite=["span.eos", "span.no_leak"],
    variants={
        "no_closing_sentinel": "The target may end without a closing sentinel, as in the "
        "released code.",
        "no_opening_sentinel": "If the text starts with a removed span, the target starts without "
        "a sentinel, as in the released code.",
    },
)
def sentinels() -> None:
    """Each span has a reserved sentinel of its own, in the declared order, on both sides."""


@claim(
    "span.rebuilds",
    source=_LAYOUT,
    rests_on=["span.sentinels"],
    despite=["span.eos", "span.no_leak", "span.sentinels"],
    figures=SPAN_REMOVED.figures,
)
def rebuilds() -> None:
    """Putting the target's spans in place of the source's sentinels gives back the text."""


@claim("span.decoder_input", source="T5, section 3.1.2 (teacher forcing)", rests_on=["span.output"])
def decoder_input() -> None:
    """The decoder's input is the start token and the target without its last token."""


@claim(
    "span.random",
    source=_SPANS,
    rests_on=["span.rebuilds"],
    despite=["span.eos", "span.no_leak", "span.sentinels", "span.rebuilds"],
    variants={
        "ends_removed": "The first token is always kept and the last always removed, as in the "
        "released code: a short text only ever loses its tail."
    },
)
def random() -> None:
    """Spans are drawn afresh on each call, and fall all over the text."""


@claim(
    "span.density",
    source=f"{_SPANS}; {_CODE}",
    rests_on=["span.random"],
    despite=["span.eos", "span.no_leak", "span.sentinels", "span.rebuilds", "span.random"],
    variants=COUNT_RULES,
)
def density() -> None:
    """15% of the tokens are removed."""


@claim(
    "span.length",
    source=_SPANS,
    rests_on=["span.density"],
    despite=[
        "span.eos",
        "span.no_leak",
        "span.sentinels",
        "span.rebuilds",
        "span.random",
        "span.density",
    ],
    variants={"single_tokens": "Each token is removed by a draw of its own, as in figure 2."},
)
def length() -> None:
    """A removed span has 3 tokens on average."""
