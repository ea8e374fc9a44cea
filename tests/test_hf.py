"""The transformers adapter: `hf:NAME`, `--tiny` and `redkey.from_transformers`."""

import json

import pytest

import redkey
from redkey.targets import loading
from redkey_properties.adapters import hf

pytestmark = pytest.mark.peer

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture
def transformers():
    pytest.importorskip("torch").manual_seed(0)
    return pytest.importorskip("transformers")


@pytest.fixture
def small(transformers):
    def build(class_name, **changes):
        model_class = getattr(transformers, class_name)
        return model_class(model_class.config_class(**SIZES | changes)).eval()

    return build


def verdicts(subject, *claims):
    report = redkey.check(subject, profile="quick", claims=claims)
    return {result.claim: result.verdict for result in report.results}


@pytest.mark.parametrize(
    ("class_name", "kind", "width", "extras"),
    [
        ("BertForMaskedLM", "Encoder", 50, {"keep", "positions", "segments"}),
        ("BertForPreTraining", "Encoder", 50, {"keep", "positions", "segments"}),
        ("BertForTokenClassification", "Encoder", 32, {"keep", "positions", "segments"}),
        ("GPT2LMHeadModel", "Decoder", 50, {"keep", "positions"}),
        ("GPT2ForSequenceClassification", "Decoder", 32, {"keep", "positions"}),
        ("T5EncoderModel", "Encoder", 32, {"keep"}),
        ("T5ForConditionalGeneration", "EncoderDecoder", 50, {"keep", "source_keep"}),
    ],
)
def test_a_folder_without_a_tokenizer(small, tmp_path, class_name, kind, width, extras):
    torch = pytest.importorskip("torch")
    small(class_name).to(torch.bfloat16).save_pretrained(tmp_path)
    subject, *pooled = loading.load(f"hf:{tmp_path}")
    assert len(pooled) == class_name.endswith("SequenceClassification")
    assert (type(subject).__name__, subject.name) == (kind, f"hf:{tmp_path}")
    assert set(subject.extras["forward"]) == extras
    assert (subject.loss is not None) == (width == 50)
    ids = [torch.tensor([[5, 6, 7]])] * len(subject.CALLS["forward"].given)
    outputs = subject.forward(*ids)[0]
    assert (outputs.shape, outputs.dtype) == ((1, 3, width), torch.float32)


def test_a_masked_model_brings_its_collator(small, transformers, tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{n}" for n in range(45))]
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(tmp_path)
    small("BertForMaskedLM").save_pretrained(tmp_path)
    model, collator = hf.load(str(tmp_path))
    assert (model.mask_id, model.reserved_ids) == (4, {0, 1, 2, 3, 4})
    assert isinstance(collator, redkey.Masker)


def test_roberta_counts_its_positions_after_the_padding_row(small):
    subject = redkey.from_transformers(small("RobertaForMaskedLM", max_position_embeddings=22))
    assert subject.max_length == 20
    assert set(verdicts(subject, "output", "padding", "parameters").values()) == {"pass"}


def test_left_padding_is_declared_only_where_positions_allow(small):
    bart = small("BartForConditionalGeneration", decoder_attention_heads=2, decoder_layers=1)
    assert redkey.from_transformers(bart).padding == "right"
    assert redkey.from_transformers(small("BloomForCausalLM")).padding == "both"
    assert redkey.from_transformers(bart, padding="both").padding == "both"


def test_a_window_is_declared_only_if_every_layer_slides(small):
    sizes = {"sliding_window": 5, "num_key_value_heads": 1, "intermediate_size": 8}
    every = redkey.from_transformers(small("MistralForCausalLM", **sizes))
    assert (every.window, every.layers) == (5, 2)
    assert redkey.from_transformers(small("Gemma2ForCausalLM", **sizes)).window is None
    uneven = redkey.from_transformers(small("LongformerForMaskedLM", attention_window=[4, 8]))
    assert (uneven.window, uneven.layers) == (5, None)


def test_a_chunk_is_declared_only_if_every_layer_is_chunked(small):
    sizes = {"attention_chunk_size": 4, "num_key_value_heads": 1, "head_dim": 8, "moe_layers": []}
    sizes |= {"intermediate_size_mlp": 8}
    every = redkey.from_transformers(small("Llama4ForCausalLM", no_rope_layers=[1, 1], **sizes))
    assert (every.chunk, every.layers, every.window) == (4, 2, None)
    some = redkey.from_transformers(small("Llama4ForCausalLM", no_rope_layers=[1, 0], **sizes))
    assert (some.chunk, some.layers) == (None, None)


def test_generation_is_greedy_whatever_the_checkpoint_says(small):
    model = small("GPT2LMHeadModel", n_positions=24, eos_token_id=1, bos_token_id=1)
    model.generation_config.update(num_beams=3, no_repeat_ngram_size=1, forced_eos_token_id=1)
    subject = redkey.from_transformers(model)
    assert verdicts(subject, "generation.greedy") == {"generation.greedy": "pass"}
    assert model.generation_config.num_beams == 3


def test_an_encoder_that_poses_as_a_causal_model_fails(small):
    subject = redkey.from_transformers(small("BertLMHeadModel", is_decoder=False))
    assert verdicts(subject, "causal.no_future") == {"causal.no_future": "fail"}


def test_a_tiny_copy_of_a_70b_model_needs_only_its_configuration(transformers, tmp_path):
    transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        vocab_size=128256,
        eos_token_id=[128001, 128009],
    ).save_pretrained(tmp_path)
    (subject,) = hf.load(str(tmp_path), tiny=True)
    weights = subject.parameters
    assert sum(weight.numel() for weight in weights.values()) < 200_000
    queries, keys = (weights[f"model.layers.1.self_attn.{x}_proj.weight"] for x in "qk")
    assert len(keys) < len(queries)
    assert weights["model.norm.weight"].std() > 0.1
    assert subject.eos_id is not None
    assert set(verdicts(subject, "causal.no_future", "cache").values()) == {"pass"}


@pytest.mark.parametrize("tiny", [False, True])
def test_a_declared_end_token_reaches_generate(small, tmp_path, tiny):
    torch = pytest.importorskip("torch")
    small("GPT2LMHeadModel", eos_token_id=1, bos_token_id=1).save_pretrained(tmp_path)
    prompt = torch.tensor([[5, 6, 7]])
    (written,) = hf.load(str(tmp_path), tiny=tiny)[0].generate(prompt, 4).tolist()
    (subject,) = hf.load(str(tmp_path), tiny=tiny, eos_id=written[0])
    assert len(written) == 4
    assert subject.generate(prompt, 4).tolist() == [written[:1]]


def test_a_tiny_copy_keeps_each_kind_of_layer(transformers):
    from redkey_properties.adapters.hf.shrink import shrunk

    kinds = ["sliding_attention"] * 11 + ["full_attention"]
    tiny = shrunk(transformers.Gemma3TextConfig(num_hidden_layers=12, layer_types=kinds))
    assert (tiny.num_hidden_layers, tiny.layer_types) == (2, [kinds[0], kinds[-1]])


def test_a_size_that_no_rule_knows_is_refused_before_it_is_allocated(transformers, tmp_path):
    transformers.BertConfig(type_vocab_size=10**10).save_pretrained(tmp_path)
    with pytest.raises(redkey.UsageError, match=r"still has 640,0.* parameters"):
        hf.load(str(tmp_path), tiny=True)
    with pytest.raises(redkey.UsageError, match=r"too many .* --tiny"):
        hf.load(str(tmp_path))


def test_code_runs_only_when_trusted(transformers, tmp_path):
    settings = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    (tmp_path / "own.py").write_text("raise RuntimeError('its code ran')")
    with pytest.raises(redkey.UsageError, match="--trust-code"):
        hf.load(str(tmp_path))
    with pytest.raises(redkey.UsageError, match="its code ran"):
        hf.load(str(tmp_path), trust_code=True)


def test_a_pickle_is_not_read(small, tmp_path):
    model = small("BertModel")
    model.config.save_pretrained(tmp_path)
    pytest.importorskip("torch").save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(redkey.UsageError, match=r"pickle .* never read"):
        hf.load(str(tmp_path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no config.json"),
        ("{", "JSON"),
        ('{"model_type": "qwen2", "num_hidden_layers": 1000000000}', "the limit is 10,000"),
        ('{"model_type": "nonesuch"}', "no model_type 'nonesuch'"),
    ],
)
def test_a_damaged_folder_is_one_message(transformers, tmp_path, content, message):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(redkey.UsageError, match=message):
        hf.load(str(tmp_path))


def test_a_missing_folder_or_network_is_one_message(transformers, tmp_path, monkeypatch):
    with pytest.raises(redkey.UsageError, match="no folder"):
        hf.load(str(tmp_path / "absent"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(redkey.UsageError, match="check name and network"):
        hf.load("nobody/nothing")


def test_only_a_transformers_model_is_taken(transformers):
    with pytest.raises(redkey.UsageError, match="takes a transformers model"):
        redkey.from_transformers("gpt2")


@pytest.mark.slow
def test_a_real_checkpoint_conforms(transformers):
    claims = ["cache.steps", "generation.greedy", "loss", "parameters"]
    assert set(verdicts("hf:google-t5/t5-small", *claims).values()) == {"pass"}
