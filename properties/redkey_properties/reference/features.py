"""What the reference offers beyond the three papers' models, as subjects.

They are few and have one layer each: the plain models already try the other claims in depth.
"""

from collections.abc import Callable

import numpy as np

from redkey_impl import checkpoints
from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import Bert, Gpt, Transformer, tiny_model
from redkey_impl.objectives.cross_entropy import cross_entropy
from redkey_properties.reference import objectives
from redkey_properties.reference.models import against_plain_ops, as_subject
from redkey_properties.subjects.base import Subject
from redkey_properties.subjects.models import Model
from redkey_properties.subjects.port import Port

_WINDOW = 4
_SIZES = {"layers": 1, "max_length": 16}  # a row of several windows or documents


def reference_features() -> list[Subject]:
    bert, gpt2 = (tiny_model(family, 0, None, **_SIZES) for family in ("bert", "gpt2"))
    return [
        against_plain_ops(_WindowedBert(bert.config, bert.weights, bert.ops), _packed_encoder),
        against_plain_ops(_WindowedGpt(gpt2.config, gpt2.weights, gpt2.ops), _prefix_decoder),
        objectives.masker(objectives.mask_words, name="reference whole-word masking"),
        Port(_load, family="gpt1", name="gpt1 from a checkpoint"),
    ]


def same_document(documents: Ids) -> Array:
    return documents[:, :, None] == documents[:, None, :]  # [B, T, K]


def packed_forward(
    model: Bert | Gpt, together: Callable[[Ids], Mask] = same_document
) -> Callable[..., Array]:
    """A `forward` for packed rows, where `together(documents)` says which pairs may meet."""

    def forward(
        ids: Ids,
        keep: Mask | None = None,
        positions: Ids | None = None,
        documents: Ids | None = None,
    ) -> Array:
        slots, (stack,) = np.arange(ids.shape[1]), model.config.stacks
        visible = model.visible(stack, slots, slots, keep)
        if documents is not None:
            visible = visible & together(documents)
        return model.forward(ids, keep, positions, visible=visible)

    return forward


class _Windowed(Transformer):
    def visible(self, stack: str, queries: Ids, keys: Ids, keep: Mask | None) -> Mask:
        near: Mask = abs(queries[:, None] - keys) < _WINDOW  # [T, K]
        return super().visible(stack, queries, keys, keep) & near


class _WindowedBert(_Windowed, Bert):
    pass


class _WindowedGpt(_Windowed, Gpt):
    pass


def _packed_encoder(model: Bert) -> Model:
    name = "bert with a window and packing"
    return as_subject(model, name, forward=packed_forward(model), window=_WINDOW)


def _prefix_decoder(model: Gpt) -> Model:
    def forward(ids: Ids, keep: Mask | None = None, prefix: int = 0) -> Array:
        slots = np.arange(ids.shape[1])
        past, both_sides = (model.visible(s, slots, slots, keep) for s in ("decoder", "encoder"))
        return model.forward(ids, keep, visible=np.where(slots < prefix, both_sides, past))

    def loss(ids: Ids, labels: Ids, keep: Mask | None = None) -> float:
        return cross_entropy(forward(ids, keep), labels, shift=True)

    return as_subject(
        model,
        "gpt2 with a window, a prefix and a loss",
        forward=forward,
        loss=loss,
        step=None,
        generate=None,
        window=_WINDOW,
        padding="right",
    )


def _load(folder: str) -> Callable[..., Array]:
    model = checkpoints.load(folder)
    assert isinstance(model, Gpt)
    return lambda ids, keep=None: model.forward(ids, keep)
