"""A small GPT in JAX: redkey check examples/jax_gpt.py"""

import jax
import jax.numpy as jnp

import redkey

VOCAB, LENGTH, WIDTH, HEADS, LAYERS = 100, 64, 32, 4, 2


def initial_weights(seed):
    keys = iter(jax.random.split(jax.random.key(seed), 2 + 4 * LAYERS))

    def matrix(rows, columns):
        return jax.random.normal(next(keys), (rows, columns)) / rows**0.5

    sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    layers = [
        {name: matrix(a * WIDTH, b * WIDTH) for name, (a, b) in sizes.items()}
        for _ in range(LAYERS)
    ]
    return {"tokens": matrix(VOCAB, WIDTH), "positions": matrix(LENGTH, WIDTH), "layers": layers}


@jax.jit
def gpt(weights, ids):  # [B,T] -> [B,T,V]
    hidden = weights["tokens"][ids] + weights["positions"][: ids.shape[1]]  # [B,T,D]
    for layer in weights["layers"]:
        mixed = jax.nn.standardize(hidden) @ layer["qkv"]
        q, k, v = jnp.split(mixed.reshape(*ids.shape, 3 * HEADS, -1), 3, axis=2)  # [B,T,H,D/H]
        read = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        hidden += read.reshape(hidden.shape) @ layer["out"]
        hidden += jax.nn.gelu(jax.nn.standardize(hidden) @ layer["up"]) @ layer["down"]
    return jax.nn.standardize(hidden) @ weights["tokens"].T


weights = initial_weights(0)
subject = redkey.Decoder(
    lambda ids: gpt(weights, ids), vocab_size=VOCAB, max_length=LENGTH, arrays="jax"
)
