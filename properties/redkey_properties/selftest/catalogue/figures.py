"""The reference with one function altered, against the documents' figures."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from redkey_impl import weights
from redkey_impl.models import T5, Bert, Gpt, tiny_model
from redkey_impl.objectives import masking, next_token, spans
from redkey_properties.reference.figures import reference_figures
from redkey_properties.selftest.catalogue import fault, honest
from redkey_properties.selftest.catalogue.models.kit import Masked, tiny
from redkey_properties.subjects.base import Subject
from redkey_spec.configs.presets import preset


def _with(**functions: Any) -> Subject:
    return replace(reference_figures(), **functions)


def _with_preset(altered: str, **changes: Any) -> Subject:
    configs = {altered: replace(preset(altered), **changes)}
    return _with(shapes=lambda name: weights.shapes(configs.get(name, preset(name))))


@honest
def figures_from_other_families() -> Subject:
    """RoBERTa, GPT-1 and BART stand in for BERT, GPT-2 and T5, in float64."""
    bert, gpt, bart = (tiny_model(f).astype(np.float64) for f in ("roberta", "gpt1", "bart"))
    return _with(
        bert=bert.forward,
        gpt=gpt.forward,
        t5=bart.forward,
        t5_encoder=lambda source: bart.run("encoder", source).hidden,
    )


@fault("figures.bert_base")
def bert_base_with_one_segment() -> Subject:
    """BERT-base's segment table has one row, which leaves it 768 parameters short."""
    return _with_preset("bert-base", segments=1)


@fault("figures.presets")
def t5_small_without_padded_rows() -> Subject:
    """T5-small's table has the tokenizer's 32,100 rows, which still rounds to its 60M."""
    return _with_preset("t5-small", vocab_size=32100)


@fault("figures.bert_grid")
def example_mask_slot_unread() -> Subject:
    """BERT hides the masked slot from every query, as well as its word."""
    return _with(bert=tiny(Bert, Masked(lambda query, key: (key > 0) | (query < 0))).forward)


@fault("figures.gpt_grid")
def example_triangle_transposed() -> Subject:
    """GPT reads the upper triangle, which has 10 pairs too."""
    return _with(gpt=tiny(Gpt, Masked(lambda query, key: key >= query)).forward)


@fault("figures.t5_grids")
def example_encoder_causal() -> Subject:
    """T5's encoder reads 3 of its 4 pairs."""
    model = tiny(T5, Masked(lambda query, key: key <= query, "encoder.*"))
    return _with(t5=model.forward, t5_encoder=model.encode)


@fault("figures.bert_targets")
def example_scored_everywhere() -> Subject:
    """BERT's labels are the whole sentence."""

    def hide(ids: Any, selected: Any, rng: Any, vocab_size: int, mask_id: int) -> Any:
        return np.where(selected, mask_id, ids), ids

    return _with(hide=hide)


@fault("figures.gpt_targets")
def example_not_shifted() -> Subject:
    """GPT's labels are its inputs."""
    return _with(next_token_batch=partial(next_token.next_token_batch, shift=False))


@fault("figures.t5_targets")
def example_in_the_released_layout() -> Subject:
    """The target is laid out as the released code does it, with no sentinel before `red key`."""
    return _with(span_layout=spans.released_layout)


@fault("figures.sentence")
def example_count_rounded_down() -> Subject:
    """15% of 24 words is taken to be 3."""
    return _with(selected_count=lambda lengths: (0.15 * lengths).astype(int))


@fault("figures.mask_rate")
def default_rate_of_16() -> Subject:
    """The masking selects 16% unless it is told otherwise."""
    return _with(mask_tokens=partial(masking.mask_tokens, rate=0.16))


@fault("figures.mask_split")
def default_split_of_80_12_8() -> Subject:
    """The masking makes 12% of its tokens random unless it is told otherwise."""
    return _with(mask_tokens=partial(masking.mask_tokens, split=(0.8, 0.12, 0.08)))
