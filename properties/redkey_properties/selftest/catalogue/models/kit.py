"""What the model specimens are built with."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import T5, AnyModel, Bart, Bert, Gpt, TextToText, tiny_model
from redkey_impl.ops import Ops
from redkey_properties.reference.models import as_subject
from redkey_properties.subjects.base import Function, Subject

M = TypeVar("M", bound=AnyModel)

# Whether a query [T, 1] may read a key [K]. Both are slots, and `key.size` is the length.
Rule = Callable[[Ids, Ids], Any]

LONG = 160  # a `max_length` for faults that wait until 128 tokens have gone by

_FAMILIES = {Bert: "bert", Gpt: "gpt2", T5: "t5", Bart: "bart"}


def tiny(kind: type[M], ops: Ops | None = None, max_length: int = 64, **changes: Any) -> M:
    """A tiny model of this class, on the plain operations. `changes` alter its configuration."""
    family = next(family for base, family in _FAMILIES.items() if issubclass(kind, base))
    plain = tiny_model(family, max_length=max_length, **changes)
    return kind(plain.config, plain.weights, ops or Ops())


def scaled(model: M, pattern: str, factor: float) -> M:
    """The model with the weights whose names match multiplied by `factor`."""
    chosen = {name: w * factor for name, w in model.weights.items() if fnmatchcase(name, pattern)}
    return replace(model, weights={**model.weights, **chosen})


def fresh(model: M) -> M:
    """As before training: weights of deviation 0.02, no biases and unit gains."""
    rng = np.random.default_rng(0)

    def drawn(name: str, weight: Array) -> Array:
        if name.endswith((".gain", ".bias")):
            return np.full_like(weight, name.endswith(".gain"))
        return 0.02 * rng.standard_normal(weight.shape, np.float32)

    return replace(model, weights={name: drawn(name, w) for name, w in model.weights.items()})


def to_subject(model: AnyModel, **facts: Any) -> Subject:
    """The model with all its functions, so that a fault can be blamed on the wrong one."""
    return as_subject(model, parameters=None, config=None, **facts)


def with_forward(model: AnyModel, forward: Function, **facts: Any) -> Subject:
    """A subject that has this `forward` and no other function."""
    others = [] if isinstance(model, Bert) else ["step", "generate"]
    others += ["encode"] if isinstance(model, TextToText) else []
    return to_subject(model, forward=forward, **dict.fromkeys(others) | facts)


def with_mixing(model: Bert | Gpt, mix: Callable[[Array], Array], **facts: Any) -> Subject:
    """A model that adds `mix(x)` to its token vectors x [B, T, D], with the padding zeroed."""

    def forward(ids: Ids, keep: Mask | None = None) -> Array:
        x = model.look_up("tokens", ids) * real(ids, keep)[..., None]
        return model.forward(ids, keep, embeddings=x + mix(x))

    return with_forward(model, forward, **facts)


@dataclass
class Masked(Ops):
    """Attention under `rule`, in the parts whose names match `where`.

    Padding stays hidden, unless the rule leaves a query no real key. A rule that does so under
    left padding would be two faults in one, so its model declares right padding.
    """

    rule: Rule
    where: str = "*.attention"

    def hide(self, name: str, scores: Array, visible: Mask) -> Array:
        if fnmatchcase(name, self.where):
            new, keys = scores.shape[2:]
            cached = 0 if name.endswith("cross") else keys - new
            query = cached + np.arange(new)[:, None]
            visible = real_keys(visible) & self.rule(query, np.arange(keys))
        return super().hide(name, scores, visible)


@dataclass
class Softened(Ops):
    """Hidden keys have `penalty` taken from their scores, instead of being removed."""

    penalty: float

    def hide(self, name: str, scores: Array, visible: Mask) -> Array:
        return np.where(visible, scores, scores - self.penalty)


def real(ids: Ids, keep: Mask | None) -> Mask:
    return np.ones(ids.shape, bool) if keep is None else keep


def real_keys(visible: Mask) -> Mask:
    """[..., T, K] -> [..., 1, K]: the keys that some query sees, which leaves out the padding."""
    return np.asarray(visible.any(axis=-2, keepdims=True))


def delayed(x: Array, by: int) -> Array:
    """[B, T, D], moved `by` slots later (earlier if negative) and filled with zeros."""
    padded = np.pad(x, [(0, 0), (max(by, 0), max(-by, 0)), (0, 0)])
    return padded[:, : x.shape[1]] if by >= 0 else padded[:, -by:]
