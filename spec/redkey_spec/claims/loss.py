"""The loss of every objective: the mean of -log p(label) over the scored positions."""

from redkey_spec.claim import claim

_LIKELIHOOD = "GPT, section 3.1, equation 1"
_BERT = "BERT's run_pretraining.py"


@claim("loss.output", source=_LIKELIHOOD)
def output() -> None:
    """The loss is one finite number."""


@claim("loss.shift", source=_LIKELIHOOD, rests_on=["loss.output"])
def shift() -> None:
    """A label is scored against the logits at its own position, or one before if the loss
    shifts.
    """


@claim("loss.rows", source=_LIKELIHOOD, rests_on=["loss.shift"], despite=["loss.shift"])
def rows() -> None:
    """A row is never scored against another row's labels."""


@claim("loss.unscored", source=_BERT, rests_on=["loss.rows"])
def unscored() -> None:
    """The logits at a position that is not scored move nothing."""


@claim(
    "loss.every_target",
    source=_LIKELIHOOD,
    rests_on=["loss.unscored"],
    despite=["loss.rows", "loss.unscored"],
)
def every_target() -> None:
    """Every scored position counts, wherever it is and whatever its class."""


@claim(
    "loss.denominator",
    source=f"{_BERT}; GPT's train.py takes the mean of row means",
    rests_on=["loss.every_target"],
)
def denominator() -> None:
    """The sum is divided by the number of scored tokens, unless another reduction is declared."""


@claim(
    "loss.cross_entropy",
    source=_LIKELIHOOD,
    rests_on=["loss.denominator"],
    despite=["loss.denominator"],
)
def cross_entropy() -> None:
    """The loss is the cross-entropy over the scored positions, in nats."""


@claim(
    "loss.stable",
    source=f"{_BERT} (log_softmax)",
    rests_on=["loss.cross_entropy"],
    despite=[
        "loss.shift",
        "loss.rows",
        "loss.unscored",
        "loss.every_target",
        "loss.denominator",
        "loss.cross_entropy",
    ],
)
def stable() -> None:
    """It stays so when the logits are large, or the model is confidently wrong."""


@claim(
    "loss.micro_batches",
    source=_LIKELIHOOD,
    rests_on=["loss.cross_entropy"],
    despite=["loss.cross_entropy"],
)
def micro_batches() -> None:
    """The losses of micro-batches add up to the loss of the whole batch."""


@claim("loss.own_logits", source=_LIKELIHOOD, rests_on=["determinism.repeats"])
def own_logits() -> None:
    """A model's own loss is the cross-entropy of its own logits."""
