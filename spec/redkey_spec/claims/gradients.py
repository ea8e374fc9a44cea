"""Where a loss's gradient flows, and what training leaves as it was."""

from redkey_spec.claim import claim


@claim("gradients.only_scored", source="BERT, section 3.1")
def only_scored() -> None:
    """Gradient flows from every scored position, and from no other."""


@claim(
    "gradients.no_future",
    source="GPT, section 3.1",
    rests_on=["gradients.only_scored"],
    despite=["gradients.only_scored"],
)
def no_future() -> None:
    """No gradient flows from a decoder's prediction to a later token."""


@claim("gradients.stay_tied", source="Transformer, section 3.4")
def stay_tied() -> None:
    """Tied weights are still one table after a step of training."""


@claim("gradients.same_visibility", source="GPT, section 3.2")
def same_visibility() -> None:
    """Fine-tuning changes the outputs, and leaves visibility as it was."""
