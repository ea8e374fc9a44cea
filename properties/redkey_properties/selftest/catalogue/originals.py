"""Models beside their originals. A faulty one is sound in itself, but gives other numbers."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import AnyModel, Bert, Gpt, tiny_model
from redkey_impl.ops import Ops
from redkey_properties.ports.causes.altering import configured
from redkey_properties.reference.models import as_subject
from redkey_properties.reference.rounding import EMULATIONS, Bfloat16, Float16, has_few_bits
from redkey_properties.selftest.catalogue import Specimen, add, fault, honest
from redkey_properties.selftest.catalogue.models.kit import scaled
from redkey_properties.selftest.catalogue.ports import windowless_if_padded
from redkey_properties.subjects.models import Decoder, Model
from redkey_spec.claims import numerics

_CLAIM = numerics.original.id
_FORMATS = ("float16", "bfloat16", "int8", "int8-weights", "int4-weights", "int4")


def beside(model: AnyModel, original: AnyModel, opaque: bool = False, **facts: Any) -> Model:
    """An `opaque` original is known only by its functions, so its rounding can't be measured."""
    hidden: dict[str, Any] = {"parameters": None, "config": None}
    against = as_subject(original, **hidden) if opaque else as_subject(original)
    if not isinstance(model, Bert):
        facts = {"generate": None} | facts  # which is not compared
    return as_subject(model, against=against, **hidden | facts)


@fault(_CLAIM)
def rotary_base_not_the_originals() -> Model:
    """The original's rotary base is 500,000, and the port keeps the default."""
    original = tiny_model("llama", rotary_base=500_000.0)
    return beside(configured(original, rotary_base=10_000.0), original)


@fault(_CLAIM)
def gelu_not_the_originals() -> Model:
    """An encoder uses the tanh form of GELU, and its opaque original the exact one."""
    original = tiny_model("bert")
    return beside(configured(original, activation="gelu_tanh"), original, opaque=True)


@fault(_CLAIM)
def buckets_not_the_originals() -> Model:
    """An encoder-decoder's relative buckets end at 120 instead of 128, which short rows hide."""
    original = tiny_model("t5", layers=1)
    return beside(configured(original, max_distance=120), original)


@fault(_CLAIM)
def originals_window_dropped() -> Model:
    """The original reads 140 tokens back, and the port all of them."""
    original = tiny_model("mistral", layers=1, max_length=160, window=140)
    return beside(configured(original, window=0), original, opaque=True)


@fault(_CLAIM)
def last_embedding_lost() -> Model:
    """The token table's last row is zero, where rounding and near ties could both excuse it."""
    original = tiny_model("mixtral", tied=False)
    table = original.weights["tokens"].copy()
    table[-1] = 0
    model = replace(original, weights={**original.weights, "tokens": table}, ops=Bfloat16())
    return beside(model, original, precision="bfloat16")


@fault(_CLAIM)
def wrong_after_a_repeated_token() -> Model:
    """In a model with experts, one output in a hundred is far off, as after a near tie."""
    original = tiny_model("mixtral", layers=1)
    assert isinstance(original, Gpt)

    def forward(ids: Ids) -> Array:
        repeated = np.diff(ids, prepend=-1) == 0
        return original.forward(ids) * np.where(repeated, 0.5, 1)[..., None]

    return beside(original, original, forward=forward, step=None, pad_id=None)


@fault(_CLAIM)
def one_expert_too_few() -> Model:
    """Each token gets one expert, and two in the original."""
    original = tiny_model("mixtral")
    return beside(configured(original, chosen_experts=1), original)


@fault(_CLAIM)
def log_probabilities_for_logits() -> Model:
    """It returns log-probabilities, and its original logits."""
    original = tiny_model("gpt2", layers=1)
    assert isinstance(original, Gpt)

    def forward(ids: Ids, keep: Mask | None = None) -> Array:
        logits = original.forward(ids, keep)
        return np.asarray(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))

    return beside(original, original, forward=forward, step=None)


@fault(_CLAIM, "cache")  # its own full pass is right, so its steps differ from that too
def chunk_at_one_position() -> Model:
    """In a step of several tokens after a cache, all of them get the first one's position."""
    original = tiny_model("llama", layers=1)
    assert isinstance(original, Gpt)

    def step(ids: Ids, state: Any, positions: Ids) -> Any:
        positions = positions if state is None else positions[:, :1].repeat(ids.shape[1], axis=1)
        return original.step(ids, state, None, positions)

    return beside(original, original, step=step)


@fault(_CLAIM, "causal", "padding")  # it also breaks the window that it declares
def originals_window_dropped_if_padded() -> Model:
    """The original reads 140 tokens back, and so does the port unless the batch has padding."""
    original = tiny_model("mistral", layers=1, max_length=160, window=140)
    assert isinstance(original, Gpt)

    def forward(ids: Ids, keep: Mask | None = None) -> Array:
        return windowless_if_padded(original, ids, keep)

    return beside(original, original, opaque=True, forward=forward, step=None, padding="right")


class _LastFullTileLost(Ops):
    """The last of several tiles of 128 keys is read only if it is ragged."""

    def hide(self, name: str, scores: Array, visible: Mask) -> Array:
        keys = scores.shape[-1]
        lost = 128 if keys > 128 and keys % 128 == 0 else 0
        return super().hide(name, scores, visible & (np.arange(keys) < keys - lost))


@fault(_CLAIM)
def full_tile_lost() -> Model:
    """The last tile of keys is lost if the row ends just where that tile does."""
    original = tiny_model("llama", layers=1, max_length=300)
    return beside(replace(original, ops=_LastFullTileLost()), original, opaque=True, step=None)


def _without_rows(model: AnyModel, name: str, rows: list[int]) -> AnyModel:
    table = model.weights[name].copy()
    table[rows] = 0
    return replace(model, weights={**model.weights, name: table})


@fault(_CLAIM)
def end_tokens_row_lost() -> Model:
    """The token table's row for the end token is zero, and no ordinary row holds that."""
    original = tiny_model("llama", tied=False, eos_id=2)
    return beside(_without_rows(original, "tokens", [2]), original, opaque=True)


@fault(_CLAIM)
def one_row_of_many_lost() -> Model:
    """One of 5,000 rows is zero, and neither table can be read."""
    original = tiny_model("llama", layers=1, tied=False, vocab_size=5000)
    return beside(_without_rows(original, "tokens", [3210]), original, opaque=True)


@fault(_CLAIM)
def one_row_of_a_large_table_lost() -> Model:
    """One of 20,000 rows is zero, in bfloat16. Both tables can be read."""
    original = tiny_model("llama", layers=1, tied=False, vocab_size=20_000, max_length=16)
    model = replace(_without_rows(original, "tokens", [12_345]), ops=Bfloat16())
    return beside(model, original, precision="bfloat16", parameters=model.weights)


@fault(_CLAIM)
def one_logit_lost_in_bfloat16() -> Model:
    """One of the head's 2,000 rows is zero, which their RMS hardly shows."""
    original = tiny_model("llama", layers=1, tied=False, vocab_size=2000, max_length=16)
    model = replace(_without_rows(original, "lm.table", [1234]), ops=Bfloat16())
    return beside(model, original, precision="bfloat16")


def _far_from_zero(model: AnyModel, dtype: str, **facts: Any) -> Model:
    """Its logits lie near -100, as GPT-2's do."""
    assert isinstance(model, Gpt)
    return Decoder(
        lambda ids: (model.forward(ids) - 100).astype(dtype), vocab_size=96, max_length=40, **facts
    )


@fault(_CLAIM)
def fault_behind_an_offset() -> Model:
    """In float16 a layer's weights are doubled, and the logits' common offset dwarfs the effect."""
    original = tiny_model("gpt2", layers=1, vocab_size=96)
    model = scaled(original, "*.up.weight", 2)
    return _far_from_zero(model, "float16", against=_far_from_zero(original, "float32"))


@honest
def offset_rounded_to_float16() -> Model:
    """Its logits lie near -100, where float16 keeps only sixteenths."""
    original = tiny_model("gpt2", layers=1, vocab_size=96)
    return _far_from_zero(original, "float16", against=_far_from_zero(original, "float32"))


def _with_head(family: str, task: str, ops: Ops, factor: float = 1) -> Model:
    original = tiny_model(family, layers=1, task=task, labels=("a", "b"), pooler=family == "bert")
    model = replace(scaled(original, "task.weight", factor), ops=ops)
    return beside(model, original, precision="bfloat16" if isinstance(ops, Bfloat16) else None)


@fault(_CLAIM)
def class_scores_negated() -> Model:
    """The hidden states are the original's, and the classifier's weights have the other sign."""
    return _with_head("bert", "classify", Ops(), -1)


@fault(_CLAIM)
def tags_halved_in_bfloat16() -> Model:
    """The tagger's weights are half the original's."""
    return _with_head("gpt2", "tag", Bfloat16(), 0.5)


@honest
def reward_model_in_bfloat16() -> Model:
    """A decoder's classifier, beside its float32 original."""
    return _with_head("llama", "classify", Bfloat16())


@honest
def tuned_beside_plain() -> Model:
    """The tuned operations, against the plain ones of an opaque original."""
    return beside(tiny_model("gemma2"), tiny_model("gemma2", ops=Ops()), opaque=True)


@honest
def experts_tipped_by_rounding() -> Model:
    """In float16, near ties send some tokens to other experts than the original's."""
    original = tiny_model("mixtral", experts=16)
    return beside(replace(original, ops=Float16()), original, precision="float16")


def _in_format(precision: str, faulty: bool = False) -> Model:
    original = tiny_model("llama", layers=1, max_length=40)
    model = replace(original, ops=EMULATIONS[precision]())
    if faulty:
        gate, up = (f"decoder.0.feed_forward.{role}.weight" for role in ("gate", "up"))
        weights = model.weights
        model = replace(model, weights={**weights, gate: weights[up], up: weights[gate]})
    # These formats would hide a misplaced token, and only a limit on the loss gives a verdict.
    max_kl = 0.5 if has_few_bits(precision) else 0.05 if precision == "int8" else None
    return beside(model, original, precision=precision, max_kl=max_kl)


@fault(_CLAIM)
def loses_more_than_is_accepted() -> Model:
    """Its weights have 4 bits, and its user accepts only what 8 would lose."""
    return replace(_in_format("int4-weights"), max_kl=1e-3)


for _name in _FORMATS:
    _build = partial(_in_format, _name)
    add(Specimen(f"copy_in_{_name}", f"A Llama in {_name}, beside its float32 original.", _build))
    _about = f"In {_name}: the gate and the up projection are swapped."
    add(Specimen(f"swapped_gate_in_{_name}", _about, partial(_build, faulty=True), _CLAIM))
