"""A model and the way that it is trained, as a subject."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from redkey_properties.subjects.base import Call, Function, Subject
from redkey_properties.subjects.keywords import require_flag
from redkey_properties.subjects.models import EncoderDecoder, Model


@dataclass(frozen=True, eq=False)
class Learner(Subject):
    """A model subject, and how it is trained on `ids[B,T]` and `labels[B,T]`.

    `gradients(ids, labels)` returns the loss's gradients with respect to the token vectors
    [B,T,D] and to the logits [B,T,V]. `train(ids, labels)` takes one step, in place. `tied()`
    returns the two tables that are meant to be one. For an encoder-decoder, `ids` is the decoder's
    input, and the first two functions name `source` too.

    `accumulate(batches)` returns the weights' gradients over a list of micro-batches, and takes no
    step. Each is `(ids, labels)`, or for an encoder-decoder `(ids, labels, source)`.
    """

    model: Model
    _: KW_ONLY
    shifts: bool  # whether the logits at t are scored against the label at t + 1
    gradients: Function | None = None
    train: Function | None = None
    tied: Function | None = None
    accumulate: Function | None = None
    arrays: str = ""  # by default, the model's

    LEARNS: ClassVar = True
    CALLS: ClassVar = {
        "gradients": Call(("ids", "labels"), ("source",)),
        "train": Call(("ids", "labels"), ("source",)),
        "tied": Call(()),
        "accumulate": Call(("batches",)),
    }

    def __post_init__(self) -> None:
        self.require(
            isinstance(self.model, Model),
            f"the model must be a subject, not a {type(self.model).__name__}. Wrap it, as in "
            "redkey.Decoder(forward, vocab_size=..., max_length=...).",
        )
        object.__setattr__(self, "arrays", self.arrays or self.model.arrays)
        super().__post_init__()
        require_flag(self, "shifts")
        self.require(
            bool(self.extras.keys() - {"tied"}), "give it `gradients=`, `train=` or `accumulate=`."
        )
        for function in sorted(self.extras.keys() & {"gradients", "train"}):
            self.require(
                self.accepts(function, "source") == isinstance(self.model, EncoderDecoder),
                f"{function} must take `source` if the model is an EncoderDecoder, and only then.",
            )
