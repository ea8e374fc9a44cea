"""The count of parameters: what passes, what is a variant, and how a miscount is explained."""

from dataclasses import replace

import numpy as np
import pytest

from redkey_impl.checkpoints.names import places
from redkey_impl.weights import shapes
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.subjects.models import Encoder
from redkey_spec.claims import CLAIMS
from redkey_spec.configs.presets import PRESETS, preset, tiny
from redkey_spec.errors import UsageError


def judge(parameters, config, width=32128, **facts):
    facts |= {"vocab_size": 9, "max_length": 9, "parameters": parameters, "config": config}
    subject = Encoder(lambda ids: np.ones((*ids.shape, width)), **facts)
    return SubjectRun(subject, Options()).result(CLAIMS["parameters.count"])


def stored(name, without="^", **changes):
    """A preset's shapes under transformers' names, transposed and fused as they are there."""
    listed = places(replace(preset(name), **changes))
    return {place.name: place.shape for place in listed if without not in place.name}


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_passes_under_any_names(name):
    assert judge(shapes(preset(name)), name).verdict == "pass"
    assert judge(dict(enumerate(stored(name).values())), name).verdict == "pass"


@pytest.mark.parametrize(
    ("name", "changes", "variant"),
    [
        ("bert-base", {"pooler": False}, "other_heads"),
        ("bert-base", {"task": "lm", "pooler": False}, "other_heads"),
        ("bert-large", {"task": "pretraining"}, "other_heads"),
        ("bert-base", {"task": "tag", "labels": ("",) * 9}, "other_heads"),
        ("bert-base", {"task": "answer", "pooler": False}, "other_heads"),
        ("gpt2", {"task": "classify", "labels": ("",) * 3}, "other_heads"),
        ("gpt2", {"tied": False}, "untied_head"),
        ("gpt2", {"vocab_size": 50304}, "padded_vocabulary"),
        ("gpt2", {"vocab_size": 50304, "tied": False}, "padded_vocabulary"),
    ],
)
def test_a_known_difference_is_a_variant(name, changes, variant):
    result = judge(listed := stored(name, **changes), name)
    assert (result.verdict, result.variant) == ("variant", variant)
    assert sum(result.evidence[0].measured.values()) == sum(map(np.prod, listed.values()))


@pytest.mark.parametrize(
    ("name", "changes", "cause", "value"),
    [
        ("bert-base", {"layers": 11}, "layers", "11"),
        ("bert-base", {"layers": 13, "pooler": False}, "layers", "no pooler"),
        ("bert-base", {"segments": 0}, "missing_part", "segment table"),
        ("bert-base", {"without": "embeddings.LayerNorm"}, "missing_part", "embedding norms"),
        ("bert-base", {"segments": 16}, "segments", "16"),
        ("bert-base", {"width": 384, "inner_width": 1536}, "width", "384"),
        ("roberta-base", {"max_length": 510}, "max_length", "512"),
        ("gpt2", {"without": "ln_f"}, "missing_part", "final norms"),
        ("gpt2", {"without": ".bias"}, "biases", "no biases."),
        ("gpt2", {"without": "c_attn.bias"}, "biases", "queries"),
        ("gpt2", {"vocab_size": 50258}, "vocab_size", "50,258"),
        ("gpt2", {"vocab_size": 50000}, "vocab_size", "50,000"),
        ("gpt2", {"max_length": 1026}, "max_length", "1,026"),
        ("gpt2", {"inner_width": 2048}, "inner_width", "2,048"),
        ("gpt1", {"family": "gpt2"}, "norms", "more"),
        ("t5-small", {"decoder_layers": 5}, "layers", "5 decoder"),
        ("t5-small", {"layers": 4}, "layers", "4"),
        ("t5-3b", {"head_width": 0}, "head_width", "1,024"),
        ("flan-t5-small", {"tied": True}, "tied", ""),
        ("flan-t5-small", {"gated": False}, "gated", "no gate"),
    ],
)
def test_any_other_difference_fails_and_says_what_it_equals(name, changes, cause, value):
    result = judge(stored(name, **changes), name)
    assert (result.verdict, result.causes) == ("fail", (f"parameters.{cause}",))
    assert value in result.notes[0]


@pytest.mark.parametrize("shape", [(7,), (2, 768), (768, 768), (3072, 768)])
@pytest.mark.parametrize("name", ["gpt2", "bert-base"])
def test_a_stray_tensor_is_not_taken_for_a_head(name, shape):
    result = judge(stored(name) | {"stray": shape}, name)
    assert result.verdict == "fail"
    assert f"1 the size of stray {list(shape)}" in " ".join(result.notes)


def test_flan_may_lack_its_head_if_it_gives_hidden_states():
    assert judge(stored("flan-t5-small", "lm_head"), "flan-t5-small", 512).verdict == "variant"


def test_nested_arrays_count_once_and_buffers_not_at_all():
    config = tiny("gpt2")
    arrays = {name: np.zeros(shape) for name, shape in shapes(config).items()}
    listed = {"params": [arrays], "head": arrays["tokens"], "transformer.h.0.attn.bias": (8, 8)}
    assert judge(listed, config).verdict == "pass"


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "falcon"},
        {"model_type": "gpt2", "add_cross_attention": True},
        {"model_type": "t5", "architectures": ["T5EncoderModel"]},
        {"n_layer": 2},
        object(),
    ],
)
def test_a_configuration_beyond_ours_is_skipped(config):
    assert judge({"w": (3, 3)}, config).verdict == "skipped"


def test_quantised_weights_are_not_held_to_the_count():
    assert judge(stored("gpt2", "mlp"), "gpt2", precision="int8").verdict == "inconclusive"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"layers": 11}, "11 decoder layers, not 12"),
        ({"layers": 13}, "13 decoder layers, not 12"),
        ({"inner_width": 2048}, "a feed-forward width of 2,048"),
        ({"layers": 30, "inner_width": 4096}, "more parameters than scales could add"),
        ({"width": 384}, "the norms need 50 vectors of 768"),
    ],
)
def test_quantising_does_not_excuse_another_model(changes, words):
    result = judge(stored("gpt2", **changes) | {"scale": (1,)}, "gpt2", precision="int8")
    assert result.verdict == "fail"
    assert words in result.notes[-1]


def test_wrong_use_is_named():
    with pytest.raises(UsageError, match="Did you mean bert-base"):
        judge({}, "bert-bass")
    with pytest.raises(UsageError, match=r"parameters\['w'\] must be an array or a shape"):
        judge({"w": "3x3"}, "gpt2")


@pytest.mark.peer
@pytest.mark.parametrize(
    ("kind", "options", "verdict"),
    [
        ("BertModel", {}, "pass"),
        ("BertForMaskedLM", {}, "variant"),
        ("BertForMaskedLM", {"tie_word_embeddings": False}, "variant"),
        ("BertForMultipleChoice", {}, "variant"),
        ("RobertaForSequenceClassification", {"num_labels": 5}, "variant"),
        ("OpenAIGPTLMHeadModel", {}, "pass"),
        ("GPT2LMHeadModel", {"n_inner": 100}, "pass"),
        ("GPT2ForQuestionAnswering", {}, "variant"),
        ("T5ForConditionalGeneration", {"feed_forward_proj": "gated-gelu"}, "pass"),
        ("BartForConditionalGeneration", {}, "pass"),
        ("BartForConditionalGeneration", {"tie_word_embeddings": False}, "variant"),
    ],
)
def test_models_of_transformers_raise_no_alarm(kind, options, verdict):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    kind = getattr(transformers, kind)
    with torch.device("meta"):
        model = kind(kind.config_class(**options))
    assert judge(dict(model.named_parameters()), model.config).verdict == verdict


@pytest.mark.peer
def test_a_state_dict_counts_its_tied_table_once():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12))
    assert judge(model.state_dict(), model.config).verdict == "pass"
