"""A port of Llama to NumPy. Try `redkey check examples/llama_port.py:subject`, then `:hasty`."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from scipy.special import expit, softmax

import redkey


class Llama:
    def __init__(self, folder):
        self.config = json.loads(Path(folder, "config.json").read_text())
        self.weights = load_file(Path(folder, "model.safetensors"))
        for key in ("rope_scaling", "attention_bias", "mlp_bias"):
            if self.config.get(key):  # to refuse an option is no fault; to ignore it is
                raise NotImplementedError(f"This port has no {key}.")

    def dense(self, name, x):
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, name, x):
        square = np.mean(x * x, -1, keepdims=True) + self.config["rms_norm_eps"]
        return x / np.sqrt(square) * self.weights[f"{name}.weight"]

    def rotate(self, heads):
        """[B, H, T, W]. Feature i and feature i + W/2 are one complex number."""
        length, width = heads.shape[2:]
        speeds = self.config["rope_theta"] ** -(np.arange(0, width, 2) / width)
        turns = np.exp(1j * np.outer(np.arange(length), speeds)).astype(np.complex64)
        turned = (heads[..., : width // 2] + 1j * heads[..., width // 2 :]) * turns
        return np.concatenate([turned.real, turned.imag], -1)

    def with_positions(self, queries, keys):
        return self.rotate(queries), self.rotate(keys)

    def for_each_query(self, heads):
        """[B, G, T, W] -> [B, H, T, W]"""
        return heads.repeat(self.config["num_attention_heads"] // heads.shape[1], axis=1)

    def attention(self, name, x):
        split = (*x.shape[:2], -1, self.config["head_dim"])
        q, k, v = (self.dense(f"{name}.{r}_proj", x).reshape(split).swapaxes(1, 2) for r in "qkv")
        q, k = self.with_positions(q, k)
        scores = q @ self.for_each_query(k).mT / q.shape[-1] ** 0.5  # [B, H, T, T]
        shares = softmax(np.where(np.tri(x.shape[1], dtype=bool), scores, -np.inf), -1)
        mixed = (shares @ self.for_each_query(v)).swapaxes(1, 2).reshape(*x.shape[:2], -1)
        return self.dense(f"{name}.o_proj", mixed)

    def gated(self, gate, up):
        return gate * expit(gate) * up

    def forward(self, ids):
        x = self.weights["model.embed_tokens.weight"][ids]
        for index in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{index}"
            x = x + self.attention(f"{layer}.self_attn", self.norm(f"{layer}.input_layernorm", x))
            normed = self.norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (self.dense(f"{layer}.mlp.{half}_proj", normed) for half in ("gate", "up"))
            x = x + self.dense(f"{layer}.mlp.down_proj", self.gated(gate, up))
        head = "model.embed_tokens" if self.config["tie_word_embeddings"] else "lm_head"
        return self.dense(head, self.norm("model.norm", x))


class Interleaved(Llama):
    """Pairs neighbouring features, which is right only for Meta's own files."""

    def rotate(self, heads):
        return super().rotate(np.concatenate([heads[..., 0::2], heads[..., 1::2]], -1))


subject = redkey.Port(lambda folder: Llama(folder).forward, family="llama")
hasty = redkey.Port(lambda folder: Interleaved(folder).forward, family="llama")
