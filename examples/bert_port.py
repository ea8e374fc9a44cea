"""A port of BERT to NumPy. Try `redkey check examples/bert_port.py:subject`, then `:hasty`."""

import json
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from scipy.special import erf, softmax

import redkey


def exact_gelu(x):
    return x * (1 + erf(x / 2**0.5)) / 2


def tanh_gelu(x):
    return x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2


def load(folder, gelu=exact_gelu):
    config = json.loads(Path(folder, "config.json").read_text())
    stored = load_file(Path(folder, "model.safetensors"))
    weights = {name.removeprefix("bert."): tensor for name, tensor in stored.items()}

    def dense(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, x):
        deviation = np.sqrt(x.var(-1, keepdims=True) + config["layer_norm_eps"])
        x = (x - x.mean(-1, keepdims=True)) / deviation
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    def attention(name, x, keep):
        split = (*x.shape[:2], config["num_attention_heads"], -1)
        q, k, v = (
            dense(f"{name}.{role}", x).reshape(split).swapaxes(1, 2)  # [B, H, T, W]
            for role in ("query", "key", "value")
        )
        scores = np.where(keep[:, None, None], q @ k.mT / q.shape[-1] ** 0.5, -np.inf)
        return (softmax(scores, -1) @ v).swapaxes(1, 2).reshape(x.shape)

    def forward(ids, keep, segments):
        rows = {"word": ids, "token_type": segments, "position": np.arange(ids.shape[1])}
        x = sum(weights[f"embeddings.{kind}_embeddings.weight"][i] for kind, i in rows.items())
        x = norm("embeddings", x)
        for index in range(config["num_hidden_layers"]):
            layer = f"encoder.layer.{index}"
            mixed = attention(f"{layer}.attention.self", x, keep)
            x = x + dense(f"{layer}.attention.output.dense", mixed)
            x = norm(f"{layer}.attention.output", x)
            inner = gelu(dense(f"{layer}.intermediate.dense", x))
            x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", inner))
        return x  # hidden states; logits would do as well

    return forward


subject = redkey.Port(load, family="bert")
hasty = redkey.Port(partial(load, gelu=tanh_gelu), family="bert")
