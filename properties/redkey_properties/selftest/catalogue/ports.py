"""Ports: the reference behind a loader, with the diagnosis's own causes planted in it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from redkey_impl import checkpoints
from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.checkpoints.files import read_json
from redkey_impl.models import AnyModel, Bert, Gpt, tiny_model
from redkey_impl.ops import Ops
from redkey_properties.ports.causes import (
    altered,
    attention,
    norms,
    positions,
    rotary,
    windows,
    wiring,
)
from redkey_properties.ports.causes.altering import configured, overriding
from redkey_properties.ports.causes.table import Fault
from redkey_properties.reference.models import as_subject
from redkey_properties.reference.rounding import EMULATIONS, Bfloat16
from redkey_properties.selftest.catalogue import fault, honest
from redkey_properties.subjects.base import Function, Subject
from redkey_properties.subjects.models import Writer
from redkey_properties.subjects.port import Port


def _without_step(model: AnyModel) -> Subject:
    subject = as_subject(model)
    return replace(subject, step=None) if isinstance(subject, Writer) else subject


def planted(family: str, *faults: Fault, ops: Ops | None = None, **facts: Any) -> Port:
    def load(folder: str) -> Subject:
        model: AnyModel = replace(checkpoints.load(folder), ops=ops or Ops())
        return _without_step(altered(model, faults))

    return Port(load, family=family, **facts)


def with_steps(family: str, *faults: Fault, precision: str = "float32") -> Port:
    """Its `load` returns a model with `step`, and only that has the faults."""

    def load(folder: str) -> Subject:
        model: AnyModel = replace(checkpoints.load(folder), ops=EMULATIONS[precision]())
        sound = as_subject(model).forward
        return as_subject(altered(model, faults), forward=sound, precision=precision)

    return Port(load, family=family)


def around(family: str, forward: Callable[[Gpt, Ids, Mask | None], Array]) -> Port:
    """A port of a decoder, with a fault that is in how the reference is called."""

    def load(folder: str) -> Function:
        model = checkpoints.load(folder)
        assert isinstance(model, Gpt)
        return lambda ids, keep=None: forward(model, ids, keep)

    return Port(load, family=family)


@honest
def plain_port() -> Subject:
    """A port of T5 that is right."""
    return planted("t5")


@honest
def port_in_bfloat16() -> Subject:
    """A port of GPT-2 that rounds every result to bfloat16."""
    return planted("gpt2", ops=Bfloat16(), precision="bfloat16")


@honest
def port_with_the_original_mask() -> Subject:
    """A port of BERT that adds -10,000 to hidden scores, as the released code does."""
    return planted("bert", attention.mask_added(-1e4))


@fault("numerics.values")
def port_with_tanh_gelu() -> Subject:
    """A port of BERT has the tanh approximation in place of the exact GELU."""
    return planted("bert", wiring.activation(("gelu", "gelu_tanh")))


@fault("numerics.values")
def port_with_one_default_epsilon() -> Subject:
    """A port of BERT leaves the feed-forward norms at torch's default epsilon."""
    return planted("bert", norms.epsilon(1e-5, r"feed_forward\.norm"))


@fault("numerics.values")
def port_with_unbiased_variance() -> Subject:
    """A port of GPT-2 takes the norm's variance with torch's default correction."""
    return planted("gpt2", norms.unbiased_variance())


@fault("numerics.values")
def port_scaled_by_width() -> Subject:
    """A port of GPT-2 divides the scores by the root of the width, not of the head width."""
    return planted("gpt2", attention.scale_rule(("1/sqrt(head width)", "1/sqrt(width)")))


@fault("numerics.values")
def port_with_a_transposed_matrix() -> Subject:
    """A port of GPT-2 reads attention's output projection as [out, in]."""
    return planted("gpt2", wiring.transposed(place="output"))


@fault("numerics.values")
def port_without_the_position_offset() -> Subject:
    """A port of RoBERTa counts positions from row 0 of the table, not row 2."""
    return planted("roberta", positions.position_offset((-2, "clip")))


@fault("numerics.values")
def port_with_two_way_buckets() -> Subject:
    """A port of T5 gives its decoder the encoder's bucket rule."""
    return planted("t5", positions.bucket_direction("encoder"))


@fault("numerics.values")
def port_with_halved_weights() -> Subject:
    """A port of GPT-2 computes in float32, but its converter rounds the matrices to bfloat16."""
    return planted("gpt2", wiring.rounded_weights(("bfloat16", 2)))


@fault("numerics.options")
def port_that_always_ties() -> Subject:
    """A port of GPT-2 uses the token table as its head, even if the checkpoint has another."""
    return planted("gpt2", wiring.tied_head())


@fault("numerics.values")
def port_with_tiled_key_heads() -> Subject:
    """A port of Llama tiles its heads of keys and values, where it should repeat each."""
    return planted("llama", attention.grouping(attention.TILED))


@fault("numerics.values")
def port_with_swapped_head_norms() -> Subject:
    """A port of Qwen3 gives its queries the keys' gain, and its keys the queries'."""
    return planted("qwen3", norms.head_norms_swapped())


@fault("numerics.values")
def port_with_a_rounded_embedding_scale() -> Subject:
    """A port of Gemma 2 computes in float32, but holds the root of the width in bfloat16."""
    return planted("gemma2", wiring.rounded_embedding_scale("bfloat16"))


@fault("numerics.values")
def port_without_the_first_embedding() -> Subject:
    """A port of Llama takes the id 0 for padding, and zeroes its embedding."""

    def forward(model: Gpt, ids: Ids, keep: Mask | None) -> Array:
        table = model.weights["tokens"].copy()
        table[0] = 0
        return replace(model, weights={**model.weights, "tokens": table}).forward(ids, keep)

    return around("llama", forward)


class _EmptyTail(Ops):
    def softmax(self, name: str, x: Array) -> Array:
        return super().softmax(name, x) * (1 if x.shape[-1] % 128 else np.nan)


@fault("numerics.values")
def port_with_an_empty_last_tile() -> Subject:
    """A port of Llama normalises an empty last tile of 128 keys if the row has no ragged one."""
    return planted("llama", ops=_EmptyTail())


def windowless_if_padded(model: Gpt, ids: Ids, keep: Mask | None) -> Array:
    window = model.config.window if keep is None or keep.all() else 0
    return replace(model, config=replace(model.config, window=window)).forward(ids, keep)


@fault("numerics.options")
def port_whose_padding_replaces_its_window() -> Subject:
    """A port of Mistral builds its mask from the padding, if there is any, or else the window."""
    return around("mistral", windowless_if_padded)


@honest
def port_with_steps() -> Subject:
    """A port of BART in bfloat16 that is right in cached steps too."""
    return with_steps("bart", precision="bfloat16")


@fault("numerics.options")
def port_whose_steps_ignore_the_window() -> Subject:
    """A port of Mistral has the window in one pass, but its cached steps read the whole past."""
    return with_steps("mistral", windows.no_window())


def _in_format(family: str, precision: str, *faults: Fault) -> Port:
    return planted(family, *faults, ops=EMULATIONS[precision](), precision=precision)


@honest
def port_with_experts_in_float16() -> Subject:
    """A port of Mixtral in float16, whose rounding would break near ties between experts."""
    return _in_format("mixtral", "float16")


@honest
def port_with_int8_weights() -> Subject:
    """A port of Gemma 2 that stores its matrices in 8 bits."""
    return _in_format("gemma2", "int8-weights")


@honest
def port_in_int4() -> Subject:
    """A port of GPT-2 that stores its matrices in blocks of 4 bits, and computes in bfloat16."""
    return _in_format("gpt2", "int4")


@fault("numerics.options")
def port_without_its_window() -> Subject:
    """A port of Mistral with 8-bit weights reads the whole past, whatever the window."""
    return _in_format("mistral", "int8-weights", windows.no_window())


@fault("numerics.values")
def port_with_interleaved_rotation() -> Subject:
    """A port of Llama with 4-bit weights pairs neighbouring features, and not the two halves."""
    return _in_format("llama", "int4-weights", rotary.layout((True, True)))


@fault("numerics.values")
def port_with_gate_and_up_swapped() -> Subject:
    """A port of Qwen2 in 4 bits activates the wrong half of its feed-forward network."""
    return _in_format("qwen2", "int4", wiring.gate_swapped())


class _UnshiftedSoftmax(Ops):
    def softmax(self, name: str, x: Array) -> Array:
        powers = np.exp(x.astype(np.float64))
        return (powers / powers.sum(axis=-1, keepdims=True)).astype(x.dtype)


@fault("numerics.extremes")
def port_with_an_unshifted_softmax() -> Subject:
    """A port of GPT-2 trusts float64 to hold the exponential of any score."""
    return planted("gpt2", ops=_UnshiftedSoftmax())


def tiled(
    precision: str = "float32", tile: int = 64, start: float = -np.inf, filler: float = -np.inf
) -> Ops:
    """Attention by an online softmax over tiles of keys, which is right with the defaults.

    The running maximum begins at `start`, and the last tile's empty slots score `filler`.
    """
    ops = EMULATIONS[precision]()

    def attend(
        plain: Any,
        name: str,
        queries: Array,
        keys: Array,
        values: Array,
        visible: Mask,
        bias: Array,
    ) -> Array:
        scores, cap = ops.scores(name, queries, keys, bias), plain.__self__.score_cap
        scores = ops.soft_cap(name, scores, cap) if cap else scores
        scores = np.where(visible, scores, -np.inf)  # [B, H, T, K]
        largest = np.full_like(scores[..., :1], start)
        total, mixed = np.zeros_like(largest), np.zeros_like(queries)
        for first in range(0, keys.shape[2], tile):
            block = scores[..., first : first + tile]
            empty = np.full_like(largest, filler if block.shape[-1] < tile and first else -np.inf)
            peak = np.maximum(np.maximum(largest, empty), block.max(axis=-1, keepdims=True))
            safe = np.where(np.isfinite(peak), peak, 0)  # for a query that has seen no key yet
            powers, decay = np.exp(block - safe), np.exp(largest - safe)
            total = total * decay + powers.sum(axis=-1, keepdims=True)
            mixed = mixed * decay + powers @ values[:, :, first : first + tile]
            largest = peak
        return mixed / np.where(total > 0, total, 1)

    return overriding(ops, attend=attend)


@honest
def port_with_tiled_attention() -> Subject:
    """A port of T5 takes its softmax online, over tiles of 64 keys."""
    return planted("t5", ops=tiled())


@honest
def port_with_tiled_attention_in_float16() -> Subject:
    """A port of BERT in float16 takes its softmax online, over tiles of 16 keys."""
    return planted("bert", ops=tiled("float16", 16), precision="float16")


@fault("numerics.extremes")
def port_whose_running_maximum_starts_at_zero() -> Subject:
    """A port of GPT-2 has an online softmax that zeroes a head whose scores are all very low."""
    return planted("gpt2", ops=tiled("bfloat16", start=0), precision="bfloat16")


@fault("numerics.extremes")
def port_with_low_heads_zeroed_in_float16() -> Subject:
    """A port of BART in float16 starts the running maximum of its online softmax at -1,000."""
    return planted("bart", ops=tiled("float16", start=-1000), precision="float16")


@fault("numerics.extremes")
def port_whose_empty_slots_set_the_maximum() -> Subject:
    """A port of BERT lets the empty slots of a later tile of 128 keys raise the maximum to 0."""
    return planted("bert", ops=tiled("int8", 128, filler=0), precision="int8")


class _UnmaskedWhenLarge(Ops):
    def hide(self, name: str, scores: Array, visible: Mask) -> Array:
        return super().hide(name, scores, visible | (abs(scores).max() > 1e4))


@fault("numerics.extremes")
def port_that_drops_the_mask_at_large_scores() -> Subject:
    """A port of GPT-2 has a path without a mask for large scores, which is no finite mask."""
    return planted("gpt2", ops=_UnmaskedWhenLarge())


class _CappedScores(Ops):
    def scores(self, name: str, queries: Array, keys: Array, bias: Array | None) -> Array:
        return 50 * np.tanh(super().scores(name, queries, keys, bias) / 50)


@fault("numerics.values")
def port_with_capped_scores() -> Subject:
    """A port of T5 soft-caps its attention scores, which is no cause that the diagnosis knows."""
    return planted("t5", ops=_CappedScores())


def reading(
    family: str, fields: Callable[[dict[str, Any]], dict[str, Any]], precision: str = "float32"
) -> Port:
    """Its loader takes these fields of the configuration from config.json in its own way."""

    def load(folder: str) -> Subject:
        own = fields(read_json(Path(folder, "config.json")))
        model = replace(checkpoints.load(folder), ops=EMULATIONS[precision]())
        return _without_step(configured(model, **own))

    return Port(load, family=family, precision=precision)


@honest
def port_that_demands_its_keys() -> Subject:
    """A port of Llama raises unless config.json states the rotary base and the epsilon."""
    return reading(
        "llama", lambda file: {"rotary_base": file["rope_theta"], "epsilon": file["rms_norm_eps"]}
    )


@fault("numerics.options")
def port_of_the_old_rotary_key() -> Subject:
    """A port of Llama looks for the rotary base only where transformers 4 wrote it."""
    return reading("llama", lambda file: {"rotary_base": file.get("rope_theta", 1e4)})


@fault("numerics.options")
def port_of_the_new_rotary_key() -> Subject:
    """A port of Qwen3 looks for the rotary base only where transformers 5 writes it."""
    return reading(
        "qwen3",
        lambda file: {"rotary_base": file.get("rope_parameters", {}).get("rope_theta", 1e4)},
    )


@fault("numerics.options")
def port_that_rescales_whatever_is_called_tied() -> Subject:
    """A port of Flan-T5 goes by `tie_word_embeddings`, which transformers 5 always sets."""
    return reading("flan-t5", lambda file: {"scale_output": file.get("tie_word_embeddings", True)})


@fault("numerics.options")
def port_with_a_wrong_default_behind_a_refusal() -> Subject:
    """A port of Llama in bfloat16 demands `hidden_act`, and assumes Mistral's epsilon."""
    return reading(
        "llama",
        lambda file: {"activation": file["hidden_act"], "epsilon": file.get("rms_norm_eps", 1e-5)},
        "bfloat16",
    )


@fault("numerics.options")
def port_that_takes_null_for_the_usual_cap() -> Subject:
    """A port of Gemma 2 caps the logits at 30 if their cap is null."""
    return reading("gemma2", lambda file: {"logit_cap": file.get("final_logit_softcapping") or 30})


@fault("numerics.options")
def port_that_takes_null_for_the_usual_window() -> Subject:
    """A port of Mistral has a window of 4,096 tokens if `sliding_window` is null."""
    return reading("mistral", lambda file: {"window": file.get("sliding_window") or 4096})


@fault("numerics.options")
def port_that_ignores_the_windows_switch() -> Subject:
    """A port of Qwen2 has the stated window from `max_window_layers` on, whether in use or not."""

    def window(file: dict[str, Any]) -> dict[str, Any]:
        layers = range(file["num_hidden_layers"])
        pattern = tuple(layer >= file.get("max_window_layers", 28) for layer in layers)
        return {"window": file.get("sliding_window") or 0, "window_pattern": pattern}

    return reading("qwen2", window)


def with_short_steps(family: str, *faults: Fault) -> Port:
    """Its `step` has the faults, and raises on more tokens at once than the window holds."""

    def load(folder: str) -> Subject:
        model = checkpoints.load(folder)
        stepping = altered(model, faults)
        assert isinstance(stepping, Gpt)

        def step(ids: Ids, state: Any) -> Any:
            if ids.shape[1] > (model.config.window or ids.shape[1]):
                raise ValueError("Feed at most a window of tokens at a time.")
            return stepping.step(ids, state)

        return as_subject(model, step=step)

    return Port(load, family=family)


@fault("numerics.options")
def port_whose_short_steps_ignore_the_window() -> Subject:
    """A port of Mistral refuses a long step, and in short ones reads the whole past."""
    return with_short_steps("mistral", windows.no_window())


def without_rows(family: str, rows: list[int], precision: str = "float32", **facts: Any) -> Port:
    """These rows of the token table are zero."""

    def load(folder: str) -> Subject:
        model = replace(checkpoints.load(folder), ops=EMULATIONS[precision]())
        model.weights["tokens"][rows] = 0
        return _without_step(model)

    return Port(load, family=family, precision=precision, **facts)


@fault("numerics.values")
def port_without_its_start_and_end() -> Subject:
    """A port of Llama lost the embeddings of the tokens that start and end a text."""
    return without_rows("llama", [1, 2])


@fault("numerics.values")
def port_without_its_end_in_int8() -> Subject:
    """A port of Flan-T5 in int8 lost the embedding of the token that ends every source."""
    return without_rows("flan-t5", [1], "int8")


@honest
def port_that_reads_padding_from_the_ids() -> Subject:
    """A port of BERT takes no mask, and hides each token that has the pad id."""

    def load(folder: str) -> Function:
        model = checkpoints.load(folder)
        assert isinstance(model, Bert)
        return lambda ids: model.forward(ids, ids != model.config.pad_id)

    return Port(load, family="bert")


def with_head(task: str, read: Callable[[Array], Any], precision: str = "float32") -> Port:
    """A port of BERT, which returns what `read` makes of its head's logits."""

    def load(folder: str) -> Function:
        model = replace(checkpoints.load(folder), ops=EMULATIONS[precision]())
        assert isinstance(model, Bert)
        head = model.classify if task == "score" else partial(model.linear, "task")
        return lambda ids, keep: read(head(model.hidden(ids, keep)))

    return Port(load, family="bert", task=task, precision=precision)


@honest
def port_of_a_reranker() -> Subject:
    """A port of BERT in bfloat16 gives one score for each row."""
    return with_head("score", lambda logits: logits[:, 0], "bfloat16")


@fault("numerics.values")
def port_with_negated_scores() -> Subject:
    """A port of a BERT reranker gives each score the wrong sign."""
    return with_head("score", lambda logits: -logits[:, 0])


@fault("numerics.values")
def port_with_spans_backwards() -> Subject:
    """A port of BERT for questions returns an answer's end as its start."""
    return with_head("answer", lambda logits: (logits[..., 1], logits[..., 0]))


def far_from_zero(contrast: float) -> Port:
    """Its logits have a common offset of about 100, as GPT-2's do, and this share of the rest."""
    model, place = tiny_model("gpt2", layers=4, tied=False), TemporaryDirectory()
    # One large feature of the last hidden state counts towards each logit alike.
    model.weights["lm.table"][:, 0] = 1
    model.weights["decoder.final_norm.gain"][0] = 100
    checkpoints.save(model, place.name)

    def load(_: str) -> Function:
        half = replace(checkpoints.load(place.name), ops=EMULATIONS["float16"]())
        assert isinstance(half, Gpt)

        def forward(ids: Ids) -> Array:
            offset = (logits := half.forward(ids)).mean(axis=-1, keepdims=True)
            return np.asarray(offset + contrast * (logits - offset))

        return forward

    return Port(load, family="gpt2", checkpoint=place.name, precision="float16")


@honest
def port_with_logits_far_from_zero() -> Subject:
    """A port of one GPT-2 in float16, whose logits have a large common offset."""
    return far_from_zero(1)


@fault("numerics.values")
def port_whose_fault_hides_in_an_offset() -> Subject:
    """A port of one GPT-2 in float16 has too flat logits, by less than their offset rounds."""
    return far_from_zero(0.93)
