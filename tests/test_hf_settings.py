"""Ordinary settings of transformers models raise no false alarm, and hide no fault."""

from dataclasses import replace

import pytest

import redkey
from redkey.targets import loading

pytestmark = pytest.mark.peer

SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.1}
T5 = {"d_kv": 8, "d_ff": 24, "num_decoder_layers": 2, "decoder_start_token_id": 0}
BART = {"decoder_layers": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 8}
BART |= {"decoder_ffn_dim": 8, "init_std": 0.3}
ROUTED_BOTH = ROUTED | {"num_experts": 4, "encoder_sparse_step": 2, "decoder_sparse_step": 2}


def built(class_name, **changes):
    pytest.importorskip("torch").manual_seed(0)
    model_class = getattr(pytest.importorskip("transformers"), class_name)
    return model_class(model_class.config_class(**SIZES | changes)).eval()


def results(subject, *claims, **options):
    report = redkey.check(subject, profile="quick", claims=claims, **options)
    return {result.claim: result for result in report.results}


def verdicts(subject, *claims, **options):
    return {result.verdict for result in results(subject, *claims, **options).values()}


@pytest.mark.parametrize(
    ("class_name", "changes"),
    [
        ("MistralModel", {"sliding_window": 4, "is_causal": False}),
        ("ModernBertModel", {"local_attention": 8, "layer_types": ["sliding_attention"] * 2}),
    ],
)
def test_a_two_way_window_includes_its_edge(class_name, changes):
    model = built(class_name, **changes)
    subject = redkey.from_transformers(model)
    assert (subject.window, subject.layers) == (5, 2)
    assert verdicts(subject, "bidirectional.window", "bidirectional.both_sides") == {"pass"}
    for wider in 5, 32:
        model.config.sliding_window = wider
        assert verdicts(subject, "bidirectional.window") == {"fail"}


@pytest.mark.parametrize(
    ("class_name", "changes", "window"),
    [
        ("LlamaModel", {"sliding_window": 4}, None),  # a key that it never reads
        ("BertModel", {"attention_window": 8}, None),
        ("MistralModel", {"sliding_window": 4, "use_sliding_window": False}, 4),
        ("Qwen3MoeModel", {"sliding_window": 4, "num_experts": 8}, None),
        (
            "GPTNeoModel",
            {"attention_types": [[["local"], 2]], "num_layers": 2, "window_size": 4},
            4,
        ),
    ],
)
def test_a_window_is_one_that_the_architecture_reads(class_name, changes, window):
    assert redkey.from_transformers(built(class_name, **changes)).window == window


def test_a_model_without_a_head_is_of_the_kind_that_its_masks_say():
    clip = redkey.from_transformers(built("CLIPTextModel"))
    assert verdicts(clip, "causal.no_future") == {"pass"}
    assert isinstance(redkey.from_transformers(built("SiglipTextModel")), redkey.Encoder)
    assert isinstance(redkey.from_transformers(built("T5EncoderModel", **T5)), redkey.Encoder)


@pytest.mark.parametrize(
    ("class_name", "changes", "kind", "has_loss"),
    [
        ("BertForMaskedLM", {"is_decoder": True}, redkey.Decoder, False),
        ("BertModel", {"is_causal": True, "attn_implementation": "eager"}, redkey.Encoder, False),
        ("DistilBertForMaskedLM", {"is_decoder": True}, redkey.Encoder, True),  # never read
        ("DebertaV2Model", {"is_decoder": True}, redkey.Encoder, False),
        ("LlamaForCausalLM", {"is_causal": False}, redkey.Encoder, False),
    ],
)
def test_a_setting_that_is_obeyed_turns_the_kind_and_not_the_loss(
    class_name, changes, kind, has_loss
):
    subject = redkey.from_transformers(built(class_name, **changes))
    assert (type(subject), bool(subject.loss)) == (kind, has_loss)
    claim = "causal.reads_past" if kind is redkey.Decoder else "bidirectional.both_sides"
    assert verdicts(subject, claim) == {"pass"}


def test_bert_with_is_causal_leaks_only_beside_padding():
    """transformers passes the setting to sdpa, which drops it as soon as there is a mask."""
    subject = redkey.from_transformers(built("BertModel", is_causal=True))
    assert verdicts(subject, "causal.no_future") == {"fail"}
    unmasked = replace(subject, forward=lambda ids: subject.forward(ids), pad_id=None)
    assert verdicts(unmasked, "causal.no_future") == {"pass"}


def test_a_model_that_returns_no_cache_is_told_so():
    subject = redkey.from_transformers(built("BertLMHeadModel", is_decoder=False))
    assert "BertLMHeadModel returned no" in results(subject, "cache.fresh")["cache.fresh"].message


def test_positions_end_with_mpnet_s_table():
    subject = redkey.from_transformers(built("MPNetForMaskedLM", pad_token_id=1))
    assert subject.max_length == SIZES["max_position_embeddings"] - 2
    assert verdicts(subject, "output.shape") == {"pass"}


def test_a_class_s_name_says_nothing():
    model = built("BertLMHeadModel", is_decoder=False)
    model.__class__ = type("MyPreTraining", (type(model),), {})
    subject = redkey.from_transformers(model)
    assert isinstance(subject, redkey.Decoder)
    assert subject.loss


@pytest.mark.parametrize("one_way", [True, False])
def test_a_kind_that_nothing_tells_is_asked_for(one_way):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

    class Own(transformers.PreTrainedModel):
        def __init__(self):
            super().__init__(transformers.PreTrainedConfig(vocab_size=50))
            self.table = torch.nn.Embedding(50, 8)

        def forward(self, input_ids):
            sums = self.table(input_ids).cumsum(1)
            return (sums if one_way else sums + sums[:, -1:],)

    if one_way:
        with pytest.raises(redkey.UsageError, match="kind=decoder"):
            redkey.from_transformers(Own())
        assert isinstance(redkey.from_transformers(Own(), kind="decoder"), redkey.Decoder)
    else:
        assert isinstance(redkey.from_transformers(Own()), redkey.Encoder)


@pytest.mark.parametrize("tiny", [False, True])
def test_a_folder_s_kind_can_be_declared(tmp_path, tiny):
    built("LlamaModel").save_pretrained(tmp_path)
    (subject,) = loading.load(f"hf:{tmp_path}", loading.Loading({"kind": "encoder"}, tiny))
    assert isinstance(subject, redkey.Encoder)
    with pytest.raises(redkey.UsageError, match="has one stack"):
        loading.load(f"hf:{tmp_path}", loading.Loading({"kind": "encoder-decoder"}, tiny))


@pytest.mark.parametrize(
    ("class_name", "changes"),
    [("BertLMHeadModel", {"is_decoder": True}), ("MvpForConditionalGeneration", BART)],
)
def test_a_model_that_returns_tuples(class_name, changes):
    tuples = redkey.from_transformers(built(class_name, **changes, return_dict=False))
    assert verdicts(tuples, "cache.steps", "generation.greedy", "loss.own_logits") == {"pass"}
    plain = redkey.from_transformers(built(class_name, **changes))
    assert verdicts(plain, "numerics.original", against=tuples) == {"pass"}


@pytest.mark.parametrize(
    ("class_name", "changes"),
    [
        ("MixtralForCausalLM", ROUTED),
        ("NllbMoeForConditionalGeneration", BART | ROUTED_BOTH),
        (
            "SwitchTransformersForConditionalGeneration",
            T5 | ROUTED | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
        ),
        (
            "BambaForCausalLM",
            {"z_loss_coefficient": 0.01, "mamba_n_heads": 2, "attn_layer_indices": [0, 1]},
        ),
    ],
)
def test_an_auxiliary_loss_is_a_variant(class_name, changes):
    (result,) = results(redkey.from_transformers(built(class_name, **changes)), "loss").values()
    assert result.variant == "auxiliary_loss", result.message


@pytest.mark.parametrize("reported", [False, True])
def test_a_wrong_loss_is_no_auxiliary_loss(reported):
    """Not even if the model reports its mistake as part of that term."""

    def doubled(_, __, output):
        if "loss" in output:
            output.aux_loss = output.aux_loss + reported * output.loss / 0.1
            output.loss = 2 * output.loss

    model = built("MixtralForCausalLM", **ROUTED)
    model.register_forward_hook(doubled)
    assert verdicts(redkey.from_transformers(model), "loss.own_logits") == {"fail"}
