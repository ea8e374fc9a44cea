"""Configurations, their counts, and config.json."""

from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from redkey_spec.claims import parameters
from redkey_spec.configs.config_json import Unimplemented, from_json, to_json
from redkey_spec.configs.counts import attention, count, count_parts, published_gap
from redkey_spec.configs.dialects import DIALECTS
from redkey_spec.configs.presets import FAMILIES, PRESETS, preset, tiny
from redkey_spec.errors import UsageError

EXACT = {
    "bert-base": 109_482_240,
    "bert-large": 335_141_888,
    "roberta-base": 124_645_632,
    "gpt1": 116_534_784,
    "gpt2": 124_439_808,
    "gpt2-medium": 354_823_168,
    "gpt2-large": 774_030_080,
    "gpt2-xl": 1_557_611_200,
    "gpt3": 174_604_259_328,
    "t5-small": 60_506_624,
    "t5-base": 222_903_552,
    "t5-large": 737_668_096,
    "t5-3b": 2_851_598_336,
    "t5-11b": 11_307_321_344,
    "flan-t5-small": 76_961_152,
    "bart-base": 139_420_416,
    "bart-large": 406_291_456,
}


@pytest.mark.parametrize("name", PRESETS)
def test_each_count_is_exact_and_near_the_published_one(name):
    assert count(preset(name)) == EXACT[name]
    assert abs(published_gap(name)) < 0.053  # T5's "3B" is the furthest


def test_bert_base_by_part():
    bert = preset("bert-base")
    parts = count_parts(bert)
    assert attention(bert) == 4 * (768 * 768 + 768) + 2 * 768
    assert parts["encoder layers"] == 85_054_464
    assert round(parts["token table"] / 23_837_184, 3) == 0.983
    figures = parameters.count.figures()
    assert "23,837,184 + 12 x 7,087,872 + pooler 590,592 = 109,482,240" in figures[0]
    assert count(replace(bert, task="lm", pooler=False)) == 109_514_298
    assert count(replace(bert, task="pretraining")) == 110_106_428


@pytest.mark.parametrize("config", [*map(preset, PRESETS), *map(tiny, FAMILIES)])
def test_config_json_gives_back_the_same_configuration(config):
    assert from_json(to_json(config)) == config


def test_what_config_json_can_not_say_is_not_written():
    with pytest.raises(Unimplemented, match="can't say gated=True"):
        to_json(tiny("bert", gated=True))


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ({"model_type": "t5"}, preset("t5-small")),
        ({"model_type": "gpt2", "n_inner": None, "n_layer": 12.0}, preset("gpt2")),
        ({"model_type": "gpt2", "eos_token_id": [50256.0], "n_ctx": 1024}, preset("gpt2")),
        ({"model_type": "openai-gpt", "afn": "gelu"}, preset("gpt1")),
        ({"type_vocab_size": 2, "hidden_act": "gelu"}, preset("bert-base")),
        (
            {"model_type": "gpt2", "hidden_size": 1024, "num_hidden_layers": 24, "n_head": 16},
            preset("gpt2-medium"),
        ),
        (
            {"model_type": "t5", "num_layers": 8, "num_heads": 6, "d_ff": 1024}
            | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
            preset("flan-t5-small"),
        ),
    ],
)
def test_what_is_left_out_means_what_it_does_to_transformers(saved, expected):
    assert from_json(saved) == expected


@pytest.mark.parametrize(
    ("family", "change", "words"),
    [
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"hidden_act": "mish"}, "no activation 'mish'"),
        ("bert", {"model_type": "llama"}, "no model_type 'llama'"),
        ("bert", {"architectures": ["BertLMHeadModel"]}, "no BertLMHeadModel"),
        ("bert", {"hidden_size": "32"}, "hidden_size must be a whole number"),
        ("bert", {"vocab_size": None}, "vocab_size must be a whole number"),
        ("bert", {"num_attention_heads": 5}, "can't be split among 5 heads"),
        ("bert", {"num_hidden_layers": 10**9}, "from 1 to 1,024"),
        ("bert", {"layer_norm_eps": float("nan")}, "epsilon"),
        ("gpt2", {"auto_map": {"AutoModel": "code.Model"}}, "auto_map"),
        ("gpt2", {"tie_word_embeddings": "false"}, "true or false"),
        ("bart", {"decoder_ffn_dim": 7}, "decoder_ffn_dim"),
        ("bart", {"normalize_before": True}, "normalize_before"),
    ],
)
def test_an_option_that_we_lack_is_named(family, change, words):
    with pytest.raises(UsageError, match=words):
        from_json(to_json(tiny(family)) | change)


KEYS = sorted(
    {key for dialect in DIALECTS.values() for key in dialect.keys.values()}
    | {"model_type", "architectures", "id2label", "num_labels", "feed_forward_proj"}
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("gelu-01", max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("0"), inner),
    max_leaves=3,
)
SAVED = [to_json(tiny(family)) for family in FAMILIES]
SAVED += [to_json(tiny("bert", task="tag", labels=("O", "B")))]


@settings(max_examples=200)
@given(st.sampled_from(SAVED), st.dictionaries(st.sampled_from(KEYS), JSON, max_size=3))
def test_any_json_is_a_model_or_a_clear_refusal(saved, damage):
    with suppress(UsageError):
        assert type(count(from_json(saved | damage))) is int
