"""A model and the way that it is trained, as a subject."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from redkey_properties.frameworks.modules import torch_modules
from redkey_properties.subjects.base import Call, Function, Subject
from redkey_properties.subjects.keywords import require_flag
from redkey_properties.subjects.models import EncoderDecoder, Model

_ON_A_BATCH = Call(("ids", "labels"), ("source",))


@dataclass(frozen=True, eq=False)
class Learner(Subject):
    """A model subject, and how it is trained on `ids[B,T]` and `labels[B,T]`.

    `train(ids, labels)` takes one step, in place. `loss(ids, labels)` returns the number that is
    differentiated, and `gradients(ids, labels)` its gradients with respect to the token vectors
    [B,T,D] and to the logits [B,T,V]. For an encoder-decoder, `ids` is the decoder's input, and
    these three name `source` too.

    `accumulate(batches)` returns the weights' gradients over a list of micro-batches, and takes no
    step. Each is `(ids, labels)`, or for an encoder-decoder `(ids, labels, source)`.

    `tied()` returns the two tables that are meant to be one. `save(folder)` writes a checkpoint,
    and `load(folder)` resumes from it.
    """

    model: Model
    _: KW_ONLY
    shifts: bool  # whether the logits at t are scored against the label at t + 1
    gradients: Function | None = None
    train: Function | None = None
    tied: Function | None = None
    accumulate: Function | None = None
    loss: Function | None = None
    save: Function | None = None
    load: Function | None = None
    against: "Learner | None" = None  # whose gradients it should give; or a model, or a target
    arrays: str = ""  # by default, the model's

    LEARNS: ClassVar = True
    CALLS: ClassVar = {
        "gradients": _ON_A_BATCH,
        "train": _ON_A_BATCH,
        "loss": _ON_A_BATCH,
        "tied": Call(()),
        "accumulate": Call(("batches",)),
        "save": Call(("folder",)),
        "load": Call(("folder",)),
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
            bool(self.extras.keys() & {"gradients", "train", "accumulate"} or self.modules),
            "give it `gradients=`, `train=` or `accumulate=`.",
        )
        self.require((self.save is None) == (self.load is None), "give it both save and load.")
        for function in sorted(self.extras.keys() & {"gradients", "train", "loss"}):
            self.require(
                self.accepts(function, "source") == isinstance(self.model, EncoderDecoder),
                f"{function} must take `source` if the model is an EncoderDecoder, and only then.",
            )
        if isinstance(original := vars(self)["against"], Model):
            object.__setattr__(self, "against", Learner(original, shifts=self.shifts))
        self.require(
            not hasattr(original, "named_parameters"),
            f"against must be a subject, not a {type(original).__name__}. Wrap it, as in "
            "redkey.from_transformers(model).",
        )
        self.require_an_original_like(Learner)

    @property
    def modules(self) -> list[Any]:
        """The torch modules with weights behind its model and its functions, the model's first."""
        functions = self.model.forward, *(getattr(self, name) for name in self.extras)
        found = (module for function in functions for module in torch_modules(function))
        return [module for module in dict.fromkeys(found) if any(True for _ in module.parameters())]

    def device_for(self, function: str) -> Any:
        return super().device_for(function) or self.model.device_for("forward")


@dataclass(frozen=True, eq=False, kw_only=True)
class Trainer(Subject):
    """A library's whole training loop, which brings its own batches. `from_trainer` makes one.

    A batch is a dict of tensors. All but `draw` are called within `kept()`, which puts back
    whatever they change, apart from weights and the optimiser's state.
    """

    model: Model
    modules: list[Any]  # the one that is trained, and then any other, such as a reference model
    kept: Callable[[], AbstractContextManager[Any]]
    draw: Function  # so many of its batches, each of two examples
    halves: Function  # a batch with uneven labels, and the same as two micro-batches
    crossed: Function  # a batch of two pairs, with the rejected replies exchanged
    backward: Function  # of one batch, by the loop's own step
    # Steps on these lists of micro-batches, in turn, until `after(the number taken)` is true.
    # If `steady`, it has no dropout and no clipping.
    run: Function
    outputs: Function  # the logits for a batch, with dropout off
    shifts: bool
    accumulates: bool
    has_pairs: bool  # a batch's first half is chosen, and its second rejected
    sorts_pairs: bool  # by design, its loss pairs the replies anew by their rank
    weighs_tokens: Function  # whether its model can take a mean over several micro-batches' tokens

    LEARNS: ClassVar = True
    CALLS: ClassVar = {
        "draw": Call(("count",)),
        "backward": Call(("batch", "dropout")),
        "run": Call(("steps", "after"), ("folder", "saves", "resume", "steady")),
        "outputs": Call(("batch",)),
        "weighs_tokens": Call(("batch",)),
    }
