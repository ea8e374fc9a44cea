"""A wrong reference would poison every verdict, so it is held against transformers.

Live where that is installed, and through stored outputs where it is not. To store them anew:
python impl/tests/test_against_transformers.py
"""

import json
import math
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from redkey_impl import checkpoints
from redkey_impl.models import Bert, TextToText, build
from redkey_impl.ops import Ops
from redkey_impl.weights import designed_weights
from redkey_spec.configs.config import RotaryScaling
from redkey_spec.configs.config_json import to_json
from redkey_spec.configs.presets import FAMILIES, tiny

STORED = Path(__file__).with_name("transformers_outputs.json")
LABELS = ("no", "maybe", "yes")
MOVED = {"head_width": 12, "rotary_base": 300.0, "epsilon": 1e-4, "activation": "gelu"}
CONFIGS = {family: tiny(family) for family in FAMILIES} | {
    "bert, untied, relu": tiny("bert", tied=False, activation="relu"),
    "bert, no head": tiny("bert", task="embed"),
    "bert, classify": tiny("bert", task="classify", labels=LABELS),
    "bert, tag": tiny("bert", task="tag", labels=LABELS, pooler=False),
    "bert, answer": tiny("bert", task="answer", pooler=False),
    "roberta, classify": tiny("roberta", task="classify", labels=LABELS, pooler=True),
    "roberta, tanh": tiny("roberta", activation="gelu_tanh"),
    "gpt1, silu": tiny("gpt1", activation="silu"),
    "gpt2, classify": tiny("gpt2", task="classify", labels=LABELS, pad_id=0),
    "gpt2, scaled by layer": tiny("gpt2", scale_scores_by_layer=True, scale_scores=False),
    "gpt2, untied, narrow": tiny("gpt2", tied=False, inner_width=40),
    "t5, uneven": tiny("t5", decoder_layers=1, buckets=12, max_distance=48),
    "bart, scaled, untied": tiny("bart", scale_embeddings=True, tied=False, decoder_layers=3),
    "llama, biases, tied, llama3": tiny(
        "llama", **MOVED, attention_biases=True, feed_forward_biases=True, tied=True,
        rotary_scaling=RotaryScaling("llama3", 8.0, 40, 1.5, 4.0), other_eos_ids=(7, 9),
    ),
    "llama, ungrouped, classify": tiny(
        "llama", key_heads=0, task="classify", labels=LABELS, pad_id=0
    ),
    "mistral, linear": tiny(
        "mistral", **MOVED, key_heads=1, window=5, rotary_scaling=RotaryScaling("linear", 3.0)
    ),
    "qwen2, late window, yarn": tiny(
        "qwen2", **MOVED, layers=3, window=7, window_pattern=(False, True, True),
        rotary_scaling=RotaryScaling("yarn", 4.0, 16, magnitude=1 + 0.1 * math.log(4)),
    ),
    "qwen3, biases, window, yarn": tiny(
        "qwen3", **MOVED, attention_biases=True, window=9,
        rotary_scaling=RotaryScaling("yarn", 2.0, 32, 0.5, 3.0, 1.25, whole_pairs=False),
    ),
    "qwen3, tag": tiny("qwen3", task="tag", labels=LABELS),
    "gemma2, untied, other pattern": tiny(
        "gemma2", **MOVED, attention_biases=True, tied=False, layers=3, score_width=5,
        window=3, window_pattern=(False, True, False), score_cap=2.0, logit_cap=1.5,
    ),
    "gemma2, bare": tiny("gemma2", window=0, score_width=0, score_cap=0.0, logit_cap=0.0),
    "mixtral, 3 of 11, window": tiny(
        "mixtral", **MOVED, experts=11, chosen_experts=3, window=6, layers=1
    ),
}  # fmt: skip


def designed(name, dtype=np.float64):
    return build(CONFIGS[name], designed_weights(CONFIGS[name], 1, dtype))


def batch(config):
    """Three rows at the longest length, two of them padded."""
    rng = np.random.default_rng(0)
    length = config.max_length
    keep = np.arange(length) < np.array([[length], [length - 9], [1]])
    ids = np.where(keep, rng.integers(4, config.vocab_size, keep.shape), config.pad_id or 0)
    return ids, keep, rng.integers(0, max(config.segments, 1), keep.shape)


def ours(model):
    """Every output at a real token, in one vector."""
    ids, keep, segments = batch(model.config)
    if isinstance(model, TextToText):
        return model.forward(ids, ids[:1, 3:].repeat(3, axis=0), keep).ravel()
    two_way = isinstance(model, Bert)
    hidden = model.hidden(ids, keep, segments=segments if two_way else None)
    if model.config.task == "classify":
        return (model.classify(hidden) if two_way else model.classify(hidden, keep)).ravel()
    if model.config.task in ("tag", "answer"):
        return model.linear("task", hidden)[keep].ravel()
    pair = model.next_sentence(hidden) if model.config.task == "pretraining" else hidden[:0]
    return np.append(model.head(hidden)[keep], pair)


def load_peer(model, folder):
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, to_json(model.config)["architectures"][0])
    eager = {"experts_implementation": "eager"} if model.config.experts else {}
    peer, report = kind.from_pretrained(
        checkpoints.save(model, folder),
        attn_implementation="eager",
        output_loading_info=True,
        **eager,
    )
    assert not any(report.values())
    return peer


def theirs(peer, config):
    torch = pytest.importorskip("torch")
    ids, keep, segments = map(torch.from_numpy, batch(config))
    with torch.no_grad():
        if len(config.stacks) == 2:
            output = peer(ids, keep, decoder_input_ids=ids[:1, 3:].repeat(3, 1))
            return output.logits.numpy().ravel()
        extra = {"token_type_ids": segments} if config.segments else {}
        # In float64, a pad with only pads in its window gives transformers NaN. They come last.
        output = peer(ids, attention_mask=None if config.window else keep.long(), **extra)
    if config.task == "classify":
        return output.logits.numpy().ravel()
    if config.task == "answer":
        return torch.stack(output[:2], dim=-1)[keep].numpy().ravel()
    pair = output[1] if config.task == "pretraining" else output[0][:0]
    return np.append(output[0][keep].numpy(), pair.numpy())


def distance(values, truth):
    return np.linalg.norm(values - truth) / np.linalg.norm(truth)


def sample(values):
    return values[np.linspace(0, len(values) - 1, 12).astype(int)]


@pytest.mark.parametrize("name", CONFIGS)
def test_outputs_equal_those_stored_from_transformers(name):
    stored = np.array(json.loads(STORED.read_text())[name])
    model = designed(name)
    # Even in float64, transformers takes RMS norms and rotary angles in float32.
    bound = 3e-6 if model.config.layout.norm == "rms" else 1e-9
    assert distance(sample(ours(model)), stored) < bound
    assert distance(sample(ours(replace(model, ops=Ops()))), stored) < bound
    assert distance(sample(ours(model.astype(np.float32))), stored) < 1e-5


@pytest.mark.peer
@pytest.mark.parametrize("name", CONFIGS)
def test_transformers_loads_our_folder_and_agrees_within_the_noise(name, tmp_path):
    model = designed(name, np.float32)
    peer = load_peer(model, tmp_path / "ours")
    truth, mine, other = ours(designed(name)), ours(model), theirs(peer, model.config)
    assert distance(other, truth) < 4 * distance(mine, truth) < 16 * distance(other, truth)

    peer.save_pretrained(tmp_path / "theirs", max_shard_size="40KB")
    again = checkpoints.load(tmp_path / "theirs")
    assert again.config == model.config
    assert distance(ours(again), truth) < 4 * distance(mine, truth)


@pytest.mark.peer
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_files_are_read_exactly(dtype, tmp_path):
    torch = pytest.importorskip("torch")
    model = designed("gpt2", np.float32)
    peer = load_peer(model, tmp_path / "ours").to(getattr(torch, dtype))
    peer.save_pretrained(tmp_path / "half")
    tokens = checkpoints.load(tmp_path / "half").weights["tokens"]
    assert np.array_equal(tokens, peer.transformer.wte.weight.detach().float().numpy())


@pytest.mark.peer
def test_attention_maps_and_hidden_states_are_transformers(tmp_path):
    torch = pytest.importorskip("torch")
    model, trace = designed("bart"), {}
    source, target = np.array([[5, 6]]), np.array([[2, 7, 8, 9, 10]])
    model.forward(source, target, trace=trace)
    output = load_peer(model, tmp_path)(
        torch.from_numpy(source),
        decoder_input_ids=torch.from_numpy(target),
        output_attentions=True,
        output_hidden_states=True,
    )
    for name, tensor in {
        "encoder.embeddings": output.encoder_hidden_states[0],
        "encoder.0.attention": output.encoder_attentions[0],
        "decoder.0": output.decoder_hidden_states[1],
        "decoder.1.attention": output.decoder_attentions[1],
        "decoder.1.cross": output.cross_attentions[1],
    }.items():
        assert distance(trace[name], tensor.detach().numpy()) < 1e-9


if __name__ == "__main__":
    lines = []
    for name, config in CONFIGS.items():
        with tempfile.TemporaryDirectory() as folder:
            values = sample(theirs(load_peer(designed(name), folder), config))
        lines.append(f'"{name}": [{", ".join(f"{value:.11g}" for value in values)}]')
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
