"""The options of today's decoders, under padding, caches, masks and faults from outside."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from redkey_impl import checkpoints
from redkey_impl.checkpoints.files import WEIGHTS
from redkey_impl.models import Gpt, tiny_model
from redkey_impl.ops import Ops
from redkey_spec.configs import RotaryScaling
from redkey_spec.configs.config_json import from_json, to_json
from redkey_spec.errors import UsageError

DECODERS = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "mixtral")
IDS = np.random.default_rng(0).integers(4, 96, (2, 30))


def exact(family, **changes):
    return tiny_model(family, **changes).astype(np.float64)


def same(one, other):
    return np.allclose(one, other, rtol=0, atol=1e-10)


@pytest.mark.parametrize("family", DECODERS)
def test_left_padding_a_cache_and_a_shift_of_positions_change_nothing(family):
    model = exact(family, rotary_share=0.5)
    alone = model.forward(IDS[1:, 5:])[0]
    keep = np.arange(30) >= np.array([[0], [5]])
    outputs, state = [], None
    for start, end in ((0, 3), (3, 20), (20, 21), (21, 30)):
        output, state = model.step(IDS[:, start:end], state, keep[:, :end])
        outputs.append(output)
    assert same(np.hstack(outputs)[1, 5:], alone)
    assert state.entries["decoder.0.attention"][0].shape[1] == model.config.key_heads
    assert same(model.forward(IDS[1:, 5:], positions=np.arange(25)[None] + 900)[0], alone)
    assert not same(model.forward(IDS[1:, 5:], positions=np.arange(25)[None] * 2)[0], alone)


def test_a_window_narrows_a_given_mask_in_its_own_layers():
    trace, past = {}, np.tri(30, dtype=bool)
    visible = past & (np.arange(30) != 20) | np.eye(30, dtype=bool)
    exact("gemma2").forward(IDS, visible=visible[None], trace=trace)
    near = ~np.tri(30, k=-12, dtype=bool)
    assert np.array_equal(trace["decoder.0.attention"][0, 0] > 0, visible & near)
    assert np.array_equal(trace["decoder.1.attention"][0, 0] > 0, visible)


def test_right_padding_does_not_use_up_the_window_of_generation():
    model, keep = exact("mistral", eos_id=None), np.arange(30) < np.array([[30], [9]])
    assert np.array_equal(model.generate(IDS, 6, keep)[1:], model.generate(IDS[1:, :9], 6))


def test_generation_stops_at_any_of_the_endings():
    first, second = exact("llama", eos_id=None).generate(IDS[:1], 2)[0].tolist()
    assert len({first, second, 95}) == 3
    ending = exact("llama", eos_id=95, other_eos_ids=(second,))
    assert ending.generate(IDS[:1], 4).tolist() == [[first, second, 95, 95]]


def test_a_token_goes_through_its_chosen_experts_alone():
    model, trace = exact("mixtral", layers=1), {}
    before = model.forward(IDS, trace=trace)
    sent = (np.argsort(-trace["decoder.0.feed_forward.router"])[..., :2] == 3).any(axis=-1)
    name = "decoder.0.feed_forward.experts.3.down.weight"
    after = replace(model, weights=model.weights | {name: -model.weights[name]}).forward(IDS)
    assert 0 < sent.mean() < 1
    assert np.array_equal((after != before).any(axis=-1), sent)


@pytest.mark.parametrize(
    ("family", "step", "part", "change"),
    [
        ("llama", "frequencies", "decoder.1.attention.key", lambda y, *_: y / 2),
        ("llama", "rotary_magnitude", "decoder.0.attention.query", lambda y, *_: 2),
        ("llama", "rotate", "decoder.0.attention.key", lambda y, heads, _: heads),
        ("llama", "head_groups", "decoder.1.attention.value", lambda y: y[::-1]),
        ("qwen3", "head_norm", "decoder.0.attention.query", lambda y, heads: heads),
        ("gemma2", "layer_window", "decoder.1.attention", lambda y: 12),
        ("gemma2", "cap", "decoder.0.attention", lambda y: 0),
        ("gemma2", "cap", "lm", lambda y: 0),
        ("mixtral", "choose_experts", "decoder.0.feed_forward.router", lambda y, _: ~y),
        ("mixtral", "weigh_experts", "decoder.1.feed_forward.router", lambda y, _, ks: ks / 2),
    ],
)
def test_each_step_can_be_changed_in_one_part(family, step, part, change):
    def changed(self, name, *arguments):
        plain = getattr(Gpt, step)(self, name, *arguments)
        return change(plain, *arguments) if name == part else plain

    model = exact(family)
    faulty = type("Faulty", (Gpt,), {step: changed})(model.config, model.weights)
    assert abs(faulty.forward(IDS) - model.forward(IDS)).max() > 1e-2


@pytest.mark.parametrize("family", DECODERS)
def test_float64_embeddings_make_the_whole_pass_float64(family):
    class Widened(Ops):
        def embed(self, name, table, ids):
            return table[ids].astype(np.float64)

    model = tiny_model(family)
    weights = {name: w * np.float32(1.001) for name, w in model.weights.items()}
    model = replace(model, weights=weights, ops=Widened())
    assert same(model.forward(IDS), model.astype(np.float64).forward(IDS))


def test_stacked_experts_of_the_wrong_number_are_refused(tmp_path):
    tensors = load_file(checkpoints.save(tiny_model("mixtral"), tmp_path) / WEIGHTS)
    tensors = {name: t for name, t in tensors.items() if "0.block_sparse_moe.exp" not in name}
    for ending, shape in (("gate_up_proj", (3, 256, 32)), ("down_proj", (3, 32, 128))):
        tensors[f"model.layers.0.mlp.experts.{ending}"] = np.zeros(shape, np.float32)
    save_file(tensors, tmp_path / WEIGHTS)
    with pytest.raises(UsageError, match=r"lacks model\.layers\.0\.block_sparse_moe\.experts\.0"):
        checkpoints.load(tmp_path)


@pytest.mark.peer
def test_stacked_experts_load_from_bfloat16_shards(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = tiny_model("mixtral")
    folder = checkpoints.save(model, tmp_path / "ours")
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    peer.save_pretrained(tmp_path, max_shard_size="80KB", save_original_format=False)
    assert "gate_up_proj" in (tmp_path / f"{WEIGHTS}.index.json").read_text()
    weights = checkpoints.load(tmp_path).weights
    assert all(np.array_equal(weights[name], w) for name, w in model.weights.items())


@pytest.mark.peer
@pytest.mark.parametrize("scaling", [None, RotaryScaling("yarn", 4.0, 64, magnitude=1.2)])
def test_a_partial_rotation_is_that_of_gpt_neox(scaling):
    torch = pytest.importorskip("torch")
    neox = pytest.importorskip("transformers.models.gpt_neox.modeling_gpt_neox")
    whole = tiny_model("llama", width=128, rotary_base=500.0, rotary_scaling=scaling)
    rope = to_json(whole.config)["rope_parameters"] | {"partial_rotary_factor": 0.25}
    config = neox.GPTNeoXConfig(hidden_size=128, num_attention_heads=4, rope_parameters=rope)
    heads, positions = torch.sin(torch.arange(3840.0)).reshape(1, 4, 30, 32), torch.arange(30)[None]
    angles = neox.GPTNeoXRotaryEmbedding(config)(heads, positions)
    theirs, _ = neox.apply_rotary_pos_emb(heads, heads, *angles)
    model = replace(whole, config=replace(whole.config, rotary_share=0.25))
    ours = model.rotate("decoder.0.attention.key", heads.numpy(), positions.numpy())
    assert np.allclose(ours, theirs, atol=1e-5)


@pytest.mark.peer
@pytest.mark.parametrize("family", DECODERS)
def test_a_key_that_is_left_out_means_what_it_does_to_transformers(family):
    transformers = pytest.importorskip("transformers")
    for given in ({}, {"num_attention_heads": 64, "use_sliding_window": True}):
        spelled_out = transformers.AutoConfig.for_model(family, **given).to_json_string(False)
        assert from_json({"model_type": family} | given) == from_json(json.loads(spelled_out))
