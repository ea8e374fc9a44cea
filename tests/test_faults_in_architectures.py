"""Porters' mistakes, planted in transformers' modules in the port alone.

A few run by default. With REDKEY_ALL_FAULTS=1 they all do.
"""

import os
import re
import sys
from unittest.mock import patch

import pytest

import redkey

pytestmark = pytest.mark.peer

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def port(family, fault):
    """A fault changes the model, or returns the one that is to take its place."""

    def load(folder):
        name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
        name = name.replace("PreTraining", "MaskedLM")
        model = getattr(transformers, name).from_pretrained(folder, attn_implementation="eager")
        return redkey.from_transformers(fault(model.requires_grad_(False)) or model).forward

    return redkey.Port(load, family=family, arrays="torch")


# Ways to plant a fault


def each(pattern, change):
    """In the modules whose names end so. An option may have taken them away."""

    def plant(model):
        for name, part in model.named_modules():
            if re.search(f"({pattern})$", name):
                change(part)

    return plant


def setting(pattern, name, value):
    return each(
        pattern, lambda part: setattr(part, name, value(part) if callable(value) else value)
    )


def computing(pattern, function):
    return each(pattern, lambda part: setattr(part, "forward", lambda x: function(part, x)))


def configured(change):
    def plant(model):
        change(model.config)
        return type(model).from_pretrained(model.name_or_path, config=model.config)

    return plant


def rewritten(name, function):
    """A function of the modeling file, while the port runs. It is given the plain one first."""

    def plant(model):
        file, forward = sys.modules[type(model).__module__], model.base_model.forward
        plain = getattr(file, name)

        def patched(*given, **named):
            with patch.object(file, name, lambda *a, **k: function(plain, *a, **k)):
                return forward(*given, **named)

        model.base_model.forward = patched

    return plant


# The mistakes


def rotation_by_pairs(_, queries, keys, cos, sin):
    """As in Meta's code, whose weights are permuted for it."""
    half = cos.shape[-1] // 2
    turn = torch.complex(cos[:, None, :, :half], sin[:, None, :, :half])
    pairs = (torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous()) for x in (queries, keys))
    return tuple(torch.view_as_real(x * turn).flatten(-2) for x in pairs)


def rotation_by_halves(_, queries, keys, cos, sin):
    """Llama's, in a model whose angles are interleaved."""
    cos, sin = cos[:, None, :, ::2], sin[:, None, :, ::2]
    halves = (x.chunk(2, -1) for x in (queries, keys))
    return tuple(torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in halves)


def slopes_in_reverse(plain, mask, heads, dtype):
    return plain(mask, heads, dtype).unflatten(0, (-1, heads)).flip(1).flatten(0, 1)


def up_before_gate(mlp, x):
    up, gate = mlp.gate_up_proj(x).chunk(2, -1)
    return mlp.down_proj(up * mlp.activation_fn(gate))


def rms(x, epsilon):
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()


def split_in_thirds(attention):
    def regrouped(_, __, fused):
        roles = (x.unflatten(-1, (-1, attention.head_size)) for x in fused.chunk(3, -1))
        return torch.cat([*roles], -1).flatten(-2)

    attention.query_key_value.register_forward_hook(regrouped)


def one_base(config):
    config.rope_parameters["sliding_attention"] = config.rope_parameters["full_attention"]


def as_t5(model):
    return transformers.T5ForConditionalGeneration.from_pretrained(model.name_or_path)


def positions_from_zero(table):
    table.weight[2:] = table.weight[:-2].clone()


def raw_probabilities(router):
    def unnormalised(_, __, routed):
        logits, _, chosen = routed
        return logits, logits.softmax(-1).gather(-1, chosen), chosen

    router.register_forward_hook(unnormalised)


def transposed(linear):
    linear.weight.copy_(linear.weight.T.clone())


def gate_for_up(mlp):
    mlp.gate_proj, mlp.up_proj = mlp.up_proj, mlp.gate_proj


def first_rows_doubled(linear):
    linear.weight[:16] *= 2
    linear.bias[:16] *= 2


def zeroed(pattern, name):
    return each(pattern, lambda part: (w := getattr(part, name)) is None or w.zero_())


TILED = rewritten("repeat_kv", lambda _, x, repeats: x.repeat(1, repeats, 1, 1))
NO_WINDOW = configured(lambda config: setattr(config, "sliding_window", None))
NO_HEAD_NORMS = computing("[qk]_norm", lambda _, x: x)
SCALE_BY_HEAD_WIDTH = setting("self_attn", "scaling", lambda part: part.head_dim**-0.5)

# Each with the whole of its diagnosis, so that a wrong place fails too.
NAMED = {
    "cohere, Llama's rotation": (
        rewritten("apply_rotary_pos_emb", rotation_by_halves),
        "The rotary layout is wrong: it pairs the two halves, and should pair neighbouring "
        "channels (interleaved).",
    ),
    "cohere, no logit scale": (
        setting("^", "logit_scale", 1.0),
        "It behaves as if `logit_scale` were 1.",
    ),
    "deepseek_v3, no correction bias": (
        zeroed(r"mlp\.gate", "e_score_correction_bias"),
        "`e_score_correction_bias` is left out.",
    ),
    "deepseek_v3, no shared experts": (
        computing("shared_experts", lambda _, x: 0 * x),
        "Nothing is added in `mlp.shared_experts`.",
    ),
    "deepseek_v3, no routed scale": (
        setting(r"mlp\.gate", "routed_scaling_factor", 1.0),
        "It behaves as if `routed_scaling_factor` were 1.",
    ),
    "distilbert, torch's epsilon": (
        setting("[nN]orm", "eps", 1e-5),
        "The norm's epsilon is 1e-05.",
    ),
    "electra, ReLU in the second layer": (
        computing(r"1\.intermediate.intermediate_act_fn", lambda _, x: x.relu()),
        "The activation is ReLU in the second layer.",
    ),
    "exaone4, gate swapped in one layer": (
        each(r"1\.mlp", gate_for_up),
        "The gate and the up projection are swapped in the second layer.",
    ),
    "falcon, transposed": (
        each(r"self_attention\.dense", transposed),
        "The weight is transposed in `self_attention.dense`.",
    ),
    "gemma, unscaled embeddings": (
        computing("embed_tokens", lambda table, ids: table.weight[ids]),
        "The token embeddings are sqrt(width) times too small.",
    ),
    "gemma, exact GELU": (
        computing("act_fn", lambda _, x: torch.nn.functional.gelu(x)),
        "The activation is erf GELU.",
    ),
    "gemma3_text, Llama's norm": (
        computing("norm", lambda norm, x: rms(x, norm.eps) * norm.weight),
        "The norm multiplies by the weight, and should by 1 + weight.",
    ),
    "gemma3_text, one base": (
        configured(one_base),
        "It behaves as if `rope_parameters.sliding_attention.rope_theta` were 1e+06, not 10000.",
    ),
    "gemma3_text, scale by the head width": (
        SCALE_BY_HEAD_WIDTH,
        "The attention scale is 1/sqrt(head width).",
    ),
    "glm4, no norm after attention": (
        computing("post_self_attn_layernorm", lambda _, x: x),
        "Normalisation is skipped in `post_self_attn_layernorm`.",
    ),
    "gpt_neox, whole heads rotated": (
        configured(lambda config: config.rope_parameters.update(partial_rotary_factor=1.0)),
        "It behaves as if `rope_parameters.partial_rotary_factor` were 1.",
    ),
    "gpt_neox, GPT-2's split": (
        each(r"\.attention", split_in_thirds),
        "The fused projection in `attention.query_key_value` is read as all queries, all keys "
        "and all values; it holds the three head by head.",
    ),
    "gpt_neox, sub-layers in turn": (
        setting(r"layers\.\d", "use_parallel_residual", False),
        "It behaves as if `use_parallel_residual` were false.",
    ),
    "gpt_oss, no sinks": (
        each("self_attn", lambda part: part.sinks.fill_(-torch.inf)),
        "`sinks` is left out.",
    ),
    "gpt_oss, window one too wide": (
        configured(lambda config: setattr(config, "sliding_window", config.sliding_window + 1)),
        "It behaves as if `sliding_window` were 13.",
    ),
    "gptj, no final norm": (
        computing("ln_f", lambda _, x: x),
        "Normalisation is skipped in `transformer.ln_f`.",
    ),
    "granite, no residual multiplier": (
        setting(r"layers\.\d", "residual_multiplier", 1.0),
        "It behaves as if `residual_multiplier` were 1.",
    ),
    "granite, tiled groups": (
        TILED,
        "Heads are mapped to the wrong keys and values: head h reads group h % groups, and "
        "should read h // (heads / groups).",
    ),
    "m2m_100, unscaled embeddings": (
        setting("embed_tokens", "embed_scale", 1.0),
        "It behaves as if `scale_embedding` were false. Or, which these checkpoints can't tell "
        "from it: the token embeddings are sqrt(width) times too small.",
    ),
    "marian, cross-attention unscaled": (
        setting("encoder_attn", "scaling", 1.0),
        "The attention scale is 1 (no scaling) in `encoder_attn`.",
    ),
    "modernbert, every layer global": (
        configured(lambda config: setattr(config, "local_attention", 10**4)),
        "It behaves as if `local_attention` were longer than any row.",
    ),
    "mt5, scaled in the decoder": (
        setting(r"decoder.*Attention", "scaling", lambda part: part.key_value_proj_dim**-0.5),
        "The attention scale is 1/sqrt(head width) in the decoder.",
    ),
    "nemotron, ReLU not squared": (
        computing("act_fn", lambda _, x: x.relu()),
        "The activation is ReLU.",
    ),
    "olmo, no clipping": (
        configured(lambda config: setattr(config, "clip_qkv", None)),
        "It behaves as if `clip_qkv` were null.",
    ),
    "olmo2, another model's base": (
        configured(lambda config: config.rope_parameters.update(rope_theta=500_000.0)),
        "It behaves as if `rope_parameters.rope_theta` were 500000, not 10000.",
    ),
    "olmo2, no key norm in the first layer": (
        computing(r"0\.self_attn.k_norm", lambda _, x: x),
        "Normalisation is skipped in `self_attn.k_norm` of the first layer.",
    ),
    "olmoe, one expert": (
        setting(r"mlp\.gate", "top_k", 1),
        "It behaves as if `num_experts_per_tok` were 1.",
    ),
    "opt, no offset": (
        each("embed_positions", positions_from_zero),
        "The position offset is wrong: positions are off by -2.",
    ),
    "pegasus, epsilon in the encoder": (
        setting(r"encoder\..*norm", "eps", 1e-6),
        "The norm's epsilon is 1e-06 in the encoder.",
    ),
    "phi, no bias in the head": (zeroed("lm_head", "bias"), "`bias` is left out in `lm_head`."),
    "phi3, up before gate": (
        computing("mlp", up_before_gate),
        "The gate and the up projection are swapped.",
    ),
    "phi3, no window": (NO_WINDOW, "It behaves as if `sliding_window` were null."),
    "qwen3_moe, never renormalised": (
        setting(r"mlp\.gate", "norm_topk_prob", False),
        "It behaves as if `norm_topk_prob` were false.",
    ),
    "qwen3_moe, no norms of heads": (
        NO_HEAD_NORMS,
        "Normalisation is skipped in `self_attn.q_norm` and `self_attn.k_norm`.",
    ),
    "smollm3, every layer rotated": (
        setting("self_attn", "use_rope", 1),
        "It behaves as if `no_rope_layers` were [1, 1].",
    ),
    "stablelm, RMS norms": (
        computing("norm", lambda norm, x: rms(x, norm.eps) * norm.weight + norm.bias),
        "This is an RMS norm, which does not subtract the mean; the checkpoint has LayerNorm.",
    ),
    "starcoder2, keys not rotated": (
        rewritten("apply_rotary_pos_emb", lambda plain, q, k, *rest: (plain(q, k, *rest)[0], k)),
        "Only the queries are rotated, and not the keys.",
    ),
    "umt5, loaded as T5": (
        as_t5,
        "Later layers use the first layer's table in "
        "`layer.0.SelfAttention.relative_attention_bias`; each has its own.",
    ),
    # The reference is the oracle of these.
    "gemma2, scale by the head width": (
        SCALE_BY_HEAD_WIDTH,
        "The attention scale is 1/sqrt(head width); the checkpoint asks for "
        "1/sqrt(`query_pre_attn_scalar`).",
    ),
    "gemma2, no cap on scores": (
        setting("self_attn", "attn_logit_softcapping", None),
        "The cap on attention scores is ignored (see `attn_logit_softcapping`).",
    ),
    "llama, Meta's rotation": (
        rewritten("apply_rotary_pos_emb", rotation_by_pairs),
        "The rotary layout is interleaved: it pairs neighbouring features, but the checkpoint "
        "pairs the two halves of a head.",
    ),
    "mistral, no window": (
        NO_WINDOW,
        "The sliding window is ignored: every layer reads the whole past (see `sliding_window`).",
    ),
    "mistral, tiled groups": (
        TILED,
        "Key and value heads are mapped to the wrong query heads: they are tiled (0, 1, 0, 1), "
        "but should be repeated (0, 0, 1, 1).",
    ),
    "mixtral, not renormalised": (
        each(r"mlp\.gate", raw_probabilities),
        "The experts' weights are not renormalised: the softmax is over all experts, and not "
        "the chosen alone.",
    ),
    "qwen2, no biases": (zeroed("[qkv]_proj", "bias"), "The bias is missing in every dense layer."),
    "qwen3, no norms of heads": (
        NO_HEAD_NORMS,
        "Normalisation is skipped in the query and key norms.",
    ),
}
# No known cause is one of these, though several come close.
UNEXPLAINED = {
    "bloom, slopes in reverse": rewritten("build_alibi_tensor", slopes_in_reverse),
    "granite, values damped": computing("v_proj", lambda part, x: 0.97 * x @ part.weight.T),
    "mamba, no skip connection": zeroed("mixer", "D"),
    "modernbert, logits capped": computing(
        "^decoder", lambda part, x: 30 * ((x @ part.weight.T + part.bias) / 30).tanh()
    ),
    "phi, one head's scores doubled": each("q_proj", first_rows_doubled),
    "qwen2_moe, shared expert not gated": computing(
        "shared_expert_gate", lambda _, x: torch.full_like(x[:, :1], torch.inf)
    ),
}
BY_DEFAULT = {
    "cohere, Llama's rotation",
    "deepseek_v3, no correction bias",
    "gpt_neox, GPT-2's split",
    "olmo2, no key norm in the first layer",
    "phi, one head's scores doubled",
    "qwen3_moe, never renormalised",
    "umt5, loaded as T5",
}


def chosen(faults):
    return [name for name in faults if name in BY_DEFAULT or os.environ.get("REDKEY_ALL_FAULTS")]


def failure(name, fault):
    subject = port(name.partition(",")[0], fault)
    results = redkey.check(subject, claims="numerics", profile="quick").results
    (alarm,) = (result for result in results if result.verdict.broken)
    assert alarm.verdict == "fail"
    return alarm.message


@pytest.mark.parametrize("name", chosen(NAMED))
def test_a_known_fault_is_named_and_placed(name):
    fault, diagnosis = NAMED[name]
    assert failure(name, fault).partition(" With that in")[0] == diagnosis


@pytest.mark.slow
def test_longrope_is_tried_past_its_switch():
    def always_short(config):
        if "short_factor" in (parameters := config.rope_parameters):
            parameters["long_factor"] = parameters["short_factor"]

    message = failure("phi3", configured(always_short))
    assert message.startswith("It behaves as if `rope_parameters.long_factor` were its `short_")


@pytest.mark.parametrize("name", chosen(UNEXPLAINED))
def test_an_unknown_fault_is_caught_and_not_named(name):
    message = failure(name, UNEXPLAINED[name])
    assert "This is unexplained" in message
