"""Where transformers keeps each of our weights."""

import re
from typing import NamedTuple

from redkey_impl.arrays import Shape
from redkey_impl.weights import shapes
from redkey_spec.configs.config import Config

_ROLES = ("query", "key", "value")

# Our part -> theirs. A # stands for a layer's or an expert's number, and {stack} for "encoder"
# or "decoder".
_BERT = {
    "tokens": "embeddings.word_embeddings",
    "segments": "embeddings.token_type_embeddings",
    "{stack}.positions": "embeddings.position_embeddings",
    "{stack}.embedding_norm": "embeddings.LayerNorm",
    **{f"{{stack}}.#.attention.{r}": f"encoder.layer.#.attention.self.{r}" for r in _ROLES},
    "{stack}.#.attention.output": "encoder.layer.#.attention.output.dense",
    "{stack}.#.attention.norm": "encoder.layer.#.attention.output.LayerNorm",
    "{stack}.#.feed_forward.up": "encoder.layer.#.intermediate.dense",
    "{stack}.#.feed_forward.down": "encoder.layer.#.output.dense",
    "{stack}.#.feed_forward.norm": "encoder.layer.#.output.LayerNorm",
    "pooler": "pooler.dense",
}
_GPT = {
    **{f"{{stack}}.#.attention.{role}": "h.#.attn.c_attn" for role in _ROLES},
    "{stack}.#.attention.output": "h.#.attn.c_proj",
    "{stack}.#.attention.norm": "h.#.ln_1",
    "{stack}.#.feed_forward.up": "h.#.mlp.c_fc",
    "{stack}.#.feed_forward.down": "h.#.mlp.c_proj",
    "{stack}.#.feed_forward.norm": "h.#.ln_2",
    "{stack}.final_norm": "ln_f",
}
_T5 = {
    "tokens": "shared",
    "{stack}.relative_bias": "{stack}.block.0.layer.0.SelfAttention.relative_attention_bias",
    **{
        f"{{stack}}.#.{ours}.{role}": f"{{stack}}.block.#.layer.{theirs}.{role[0]}"
        for ours, theirs in (("attention", "0.SelfAttention"), ("cross", "1.EncDecAttention"))
        for role in (*_ROLES, "output")
    },
    "{stack}.#.attention.norm": "{stack}.block.#.layer.0.layer_norm",
    "{stack}.#.cross.norm": "{stack}.block.#.layer.1.layer_norm",
    "{stack}.#.feed_forward.gate": "{stack}.block.#.layer.{last}.DenseReluDense.wi_0",
    "{stack}.#.feed_forward.up": "{stack}.block.#.layer.{last}.DenseReluDense.{up}",
    "{stack}.#.feed_forward.down": "{stack}.block.#.layer.{last}.DenseReluDense.wo",
    "{stack}.#.feed_forward.norm": "{stack}.block.#.layer.{last}.layer_norm",
    "{stack}.final_norm": "{stack}.final_layer_norm",
}
_BART_ROLES = {f".{role}": f".{role[0]}_proj" for role in _ROLES}
_BART = {
    "tokens": "shared",
    "{stack}.positions": "{stack}.embed_positions",
    "{stack}.embedding_norm": "{stack}.layernorm_embedding",
    **{
        f"{{stack}}.#.{ours}{role}": f"{{stack}}.layers.#.{theirs}{ending}"
        for ours, theirs in (("attention", "self_attn"), ("cross", "encoder_attn"))
        for role, ending in (_BART_ROLES | {".output": ".out_proj", ".norm": "_layer_norm"}).items()
    },
    "{stack}.#.feed_forward.up": "{stack}.layers.#.fc1",
    "{stack}.#.feed_forward.down": "{stack}.layers.#.fc2",
    "{stack}.#.feed_forward.norm": "{stack}.layers.#.final_layer_norm",
}
_LLAMA = {
    "tokens": "embed_tokens",
    **{
        f"{{stack}}.#.attention.{role}": f"layers.#.self_attn.{role[0]}_proj"
        for role in (*_ROLES, "output")
    },
    "{stack}.#.attention.query.norm": "layers.#.self_attn.q_norm",
    "{stack}.#.attention.key.norm": "layers.#.self_attn.k_norm",
    "{stack}.#.attention.norm": "layers.#.input_layernorm",
    **{f"{{stack}}.#.feed_forward.{r}": f"layers.#.mlp.{r}_proj" for r in ("gate", "up", "down")},
    "{stack}.#.feed_forward.norm": "layers.#.post_attention_layernorm",
    "{stack}.final_norm": "norm",
}
_GEMMA2 = _LLAMA | {
    "{stack}.#.attention.branch_norm": "layers.#.post_attention_layernorm",
    "{stack}.#.feed_forward.norm": "layers.#.pre_feedforward_layernorm",
    "{stack}.#.feed_forward.branch_norm": "layers.#.post_feedforward_layernorm",
}
_MIXTRAL = _LLAMA | {
    "{stack}.#.feed_forward.router": "layers.#.block_sparse_moe.gate",
    "{stack}.#.feed_forward.experts.#.gate": "layers.#.block_sparse_moe.experts.#.w1",
    "{stack}.#.feed_forward.experts.#.down": "layers.#.block_sparse_moe.experts.#.w2",
    "{stack}.#.feed_forward.experts.#.up": "layers.#.block_sparse_moe.experts.#.w3",
}
# transformers 5 may stack a layer's experts in two tensors, which hold these matrices of each.
STACKED_EXPERTS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
# With a head on top, the body's names get a prefix.
_BODIES = {
    "bert": ("bert.", _BERT),
    "roberta": ("roberta.", _BERT),
    "gpt1": (
        "transformer.",
        _GPT | {"tokens": "tokens_embed", "{stack}.positions": "positions_embed"},
    ),
    "gpt2": ("transformer.", _GPT | {"tokens": "wte", "{stack}.positions": "wpe"}),
    "t5": ("", _T5),
    "bart": ("model.", _BART),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), ("model.", _LLAMA)),
    "gemma2": ("model.", _GEMMA2),
    "mixtral": ("model.", _MIXTRAL),
}

# Stored tensors that are no parameters of any model, and then those of a head that is not in use.
_BUFFERS = {
    r"h\.\d+\.attn\.(masked_)?bias": "stored causal masks",
    r"(embeddings\.)?(position|token_type)_ids": "stored position or segment ids",
    r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight": (
        "an unused bucket table"
    ),
    r"(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq": "stored rotary frequencies",
    r"final_logits_bias": "a buffer of zeros for the logits",
}
_SPARE = _BUFFERS | {
    r"pooler\.dense\.(weight|bias)": "an unused pooler",
    r"(cls|lm_head)\..*": "an unused pretraining head",
}


class Place(NamedTuple):
    """One stored tensor, and the weights that it holds side by side along its last axis."""

    name: str  # as transformers writes it
    shape: Shape
    weights: tuple[str, ...]
    transposed: bool


def places(config: Config) -> list[Place]:
    prefix, body = _BODIES[config.family]
    prefix = "" if config.task == "embed" else prefix
    heads = _heads(config)
    parts = {
        ours.format(stack=stack): prefix
        + theirs.format(
            stack=stack, last=1 + (stack == "decoder"), up="wi_1" if config.gated else "wi"
        )
        for ours, theirs in body.items()
        for stack in config.stacks
    } | heads

    found: dict[str, Place] = {}
    for weight, shape in shapes(config).items():
        part, kind = weight.rpartition(".")[::2]
        if kind not in ("weight", "gain", "bias"):  # a table
            part = weight
        name = parts[re.sub(r"\d+", "#", part)]
        name = name.replace("#", "{}").format(*re.findall(r"\d+", part))
        name += ".bias" if kind == "bias" else ".weight"
        # Torch keeps a matrix as [out, in], but GPT's layers are older and have it [in, out].
        transposed = kind == "weight" and (part in heads or not config.family.startswith("gpt"))
        weights = (*found[name].weights, weight) if name in found else (weight,)
        stored = (*shape[:-1], shape[-1] * len(weights))
        found[name] = Place(name, stored[::-1] if transposed else stored, weights, transposed)
    return list(found.values())


def _heads(config: Config) -> dict[str, str]:
    task = "qa_outputs" if config.task == "answer" else "classifier"
    if config.family == "bert":
        return {
            "lm": "cls.predictions",
            "lm.transform": "cls.predictions.transform.dense",
            "lm.norm": "cls.predictions.transform.LayerNorm",
            "lm.table": "cls.predictions.decoder",
            "nsp": "cls.seq_relationship",
            "task": task,
        }
    if config.family == "roberta" and config.task == "classify":
        return {"pooler": "classifier.dense", "task": "classifier.out_proj"}
    if config.family == "roberta":
        return {
            "lm": "lm_head",
            "lm.transform": "lm_head.dense",
            "lm.norm": "lm_head.layer_norm",
            "lm.table": "lm_head.decoder",
            "task": task,
        }
    scored = config.task == "classify" or config.layout.positions == "rotary"
    return {"lm.table": "lm_head", "task": "score" if scored else task}


def head_table(config: Config) -> str:
    """The name of the language head's table, which a tied model may store as a copy."""
    return f"{_heads(config).get('lm.table')}.weight"


def aliases(config: Config, place: Place) -> list[str]:
    """The other names under which transformers holds the very same tensor."""
    if place.weights == ("lm.bias",):
        return [f"{_heads(config)['lm.table']}.bias"]
    if place.weights != ("tokens",):
        return []
    stacks = config.stacks if len(config.stacks) > 1 else ()
    embeddings = [place.name.replace("shared", f"{stack}.embed_tokens") for stack in stacks]
    return [*embeddings, head_table(config)] if config.tied and config.has_lm_head else embeddings


def plain_name(config: Config, name: str) -> str:
    """A stored name without what varies between files: its prefix, and TensorFlow's words."""
    name = name.removeprefix(_BODIES[config.family][0])
    if config.experts:  # transformers 5's word
        name = name.replace(".mlp.", ".block_sparse_moe.")
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("Norm.beta", "Norm.bias")


def spare_kind(name: str) -> str:
    """What a tensor with this plain name is, if it is known to be no part of the model."""
    return next((kind for pattern, kind in _SPARE.items() if re.fullmatch(pattern, name)), "")


def is_buffer(config: Config, name: str) -> bool:
    return spare_kind(plain_name(config, name)) in _BUFFERS.values()
