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

# Each with its causes, and its value or place up to the punctuation, so that a wrong one fails.
NAMED = {
    "cohere, Llama's rotation": (
        rewritten("apply_rotary_pos_emb", rotation_by_halves),
        "rotary.layout",
        "in halves:",
    ),
    "cohere, no logit scale": (
        setting("^", "logit_scale", 1.0),
        "config.setting",
        "`logit_scale` were 1.",
    ),
    "deepseek_v3, no correction bias": (
        zeroed(r"mlp\.gate", "e_score_correction_bias"),
        "weights.no_bias",
        "`e_score_correction_bias` is left out.",
    ),
    "deepseek_v3, no shared experts": (
        computing("shared_experts", lambda _, x: 0 * x),
        "weights.not_added",
        " in `mlp.shared_experts`.",
    ),
    "deepseek_v3, no routed scale": (
        setting(r"mlp\.gate", "routed_scaling_factor", 1.0),
        "config.setting",
        "`routed_scaling_factor` were 1.",
    ),
    "distilbert, torch's epsilon": (
        setting("[nN]orm", "eps", 1e-5),
        "norm.epsilon",
        "1e-05.",
    ),
    "electra, ReLU in the second layer": (
        computing(r"1\.intermediate.intermediate_act_fn", lambda _, x: x.relu()),
        "activation.other",
        "in the second layer is ReLU.",
    ),
    "exaone4, gate swapped in one layer": (
        each(r"1\.mlp", gate_for_up),
        "activation.gate_swapped",
        " in the second layer.",
    ),
    "falcon, transposed": (
        each(r"self_attention\.dense", transposed),
        "weights.transposed",
        " in `self_attention.dense`.",
    ),
    "gemma, unscaled embeddings": (
        computing("embed_tokens", lambda table, ids: table.weight[ids]),
        "embedding.scale_rule",
        "not scaled by sqrt(width).",
    ),
    "gemma, exact GELU": (
        computing("act_fn", lambda _, x: torch.nn.functional.gelu(x)),
        "activation.other",
        "activation is erf GELU.",
    ),
    "gemma3_text, Llama's norm": (
        computing("norm", lambda norm, x: rms(x, norm.eps) * norm.weight),
        "norm.no_gain_offset",
        "weight;",
    ),
    "gemma3_text, one base": (
        configured(one_base),
        "config.setting",
        "`rope_parameters.sliding_attention.rope_theta` were 1e+06,",
    ),
    "gemma3_text, scale by the head width": (
        SCALE_BY_HEAD_WIDTH,
        "attention.scale_rule",
        "1/sqrt(head width).",
    ),
    "glm4, no norm after attention": (
        computing("post_self_attn_layernorm", lambda _, x: x),
        "norm.skipped",
        " in `post_self_attn_layernorm`.",
    ),
    "gpt_neox, whole heads rotated": (
        configured(lambda config: config.rope_parameters.update(partial_rotary_factor=1.0)),
        "config.setting",
        "`rope_parameters.partial_rotary_factor` were 1.",
    ),
    "gpt_neox, GPT-2's split": (
        each(r"\.attention", split_in_thirds),
        "attention.fused_layout",
        "`attention.query_key_value` is read as all queries",
    ),
    "gpt_neox, sub-layers in turn": (
        setting(r"layers\.\d", "use_parallel_residual", False),
        "config.setting",
        "`use_parallel_residual` were false.",
    ),
    "gpt_oss, no sinks": (
        each("self_attn", lambda part: part.sinks.fill_(-torch.inf)),
        "weights.no_bias",
        "`sinks` is left out.",
    ),
    "gpt_oss, window one too wide": (
        configured(lambda config: setattr(config, "sliding_window", config.sliding_window + 1)),
        "config.setting",
        "`sliding_window` were one longer.",
    ),
    "gptj, no final norm": (
        computing("ln_f", lambda _, x: x),
        "norm.skipped",
        " in `transformer.ln_f`.",
    ),
    "granite, no residual multiplier": (
        setting(r"layers\.\d", "residual_multiplier", 1.0),
        "config.setting",
        "`residual_multiplier` were 1.",
    ),
    "granite, tiled groups": (
        TILED,
        "attention.grouping",
        "heads:",
    ),
    "m2m_100, unscaled embeddings": (
        setting("embed_tokens", "embed_scale", 1.0),
        "config.setting embedding.scale_rule",
        "`scale_embedding` were false.",
    ),
    "marian, cross-attention unscaled": (
        setting("encoder_attn", "scaling", 1.0),
        "attention.scale_rule",
        "(no scaling) in `encoder_attn`.",
    ),
    "modernbert, every layer global": (
        configured(lambda config: setattr(config, "local_attention", 10**4)),
        "config.setting",
        "`local_attention` were longer",
    ),
    "mt5, scaled in the decoder": (
        setting(r"decoder.*Attention", "scaling", lambda part: part.key_value_proj_dim**-0.5),
        "attention.scale_rule",
        "1/sqrt(head width) in the decoder.",
    ),
    "nemotron, ReLU not squared": (
        computing("act_fn", lambda _, x: x.relu()),
        "activation.other",
        "activation is ReLU.",
    ),
    "olmo, no clipping": (
        configured(lambda config: setattr(config, "clip_qkv", None)),
        "config.setting",
        "`clip_qkv` were null.",
    ),
    "olmo2, another model's base": (
        configured(lambda config: config.rope_parameters.update(rope_theta=500_000.0)),
        "config.setting",
        "`rope_parameters.rope_theta` were 500000,",
    ),
    "olmo2, no key norm in the first layer": (
        computing(r"0\.self_attn.k_norm", lambda _, x: x),
        "norm.skipped",
        " in `self_attn.k_norm` of the first layer.",
    ),
    "olmoe, one expert": (
        setting(r"mlp\.gate", "top_k", 1),
        "config.setting",
        "`num_experts_per_tok` were 1.",
    ),
    "opt, no offset": (
        each("embed_positions", positions_from_zero),
        "positions.offset",
        ": positions are off by -2.",
    ),
    "pegasus, epsilon in the encoder": (
        setting(r"encoder\..*norm", "eps", 1e-6),
        "norm.epsilon",
        "1e-06 in the encoder.",
    ),
    "phi, no bias in the head": (
        zeroed("lm_head", "bias"),
        "weights.no_bias",
        "`bias` is left out in `lm_head`.",
    ),
    "phi3, up before gate": (
        computing("mlp", up_before_gate),
        "activation.gate_swapped",
        "swapped.",
    ),
    "phi3, no window": (NO_WINDOW, "config.setting", "`sliding_window` were null."),
    "qwen3_moe, never renormalised": (
        setting(r"mlp\.gate", "norm_topk_prob", False),
        "config.setting",
        "`norm_topk_prob` were false.",
    ),
    "qwen3_moe, no norms of heads": (
        NO_HEAD_NORMS,
        "norm.skipped",
        " in `self_attn.q_norm` and `self_attn.k_norm`.",
    ),
    "smollm3, every layer rotated": (
        setting("self_attn", "use_rope", 1),
        "config.setting",
        "`no_rope_layers` were [1, 1, 1, 1].",
    ),
    "stablelm, RMS norms": (
        computing("norm", lambda norm, x: rms(x, norm.eps) * norm.weight + norm.bias),
        "norm.mean_kept",
        "RMS norm,",
    ),
    "starcoder2, keys not rotated": (
        rewritten("apply_rotary_pos_emb", lambda plain, q, k, *rest: (plain(q, k, *rest)[0], k)),
        "rotary.missing",
        "queries are rotated;",
    ),
    "umt5, loaded as T5": (
        as_t5,
        "buckets.first_layers_table",
        "`layer.0.SelfAttention.relative_attention_bias`;",
    ),
    # The reference is the oracle of these.
    "gemma2, scale by the head width": (
        SCALE_BY_HEAD_WIDTH,
        "attention.scale_rule",
        "is 1/sqrt(head width);",
    ),
    "gemma2, no cap on scores": (
        setting("self_attn", "attn_logit_softcapping", None),
        "attention.cap_ignored",
        "ignored (see",
    ),
    "llama, Meta's rotation": (
        rewritten("apply_rotary_pos_emb", rotation_by_pairs),
        "rotary.layout",
        "interleaved:",
    ),
    "mistral, no window": (
        NO_WINDOW,
        "window.ignored",
        "`sliding_window`",
    ),
    "mistral, tiled groups": (
        TILED,
        "attention.grouping",
        "heads: they are tiled",
    ),
    "mixtral, not renormalised": (
        each(r"mlp\.gate", raw_probabilities),
        "routing.weights",
        "renormalised:",
    ),
    "qwen2, no biases": (zeroed("[qkv]_proj", "bias"), "weights.no_bias", " in every dense layer."),
    "qwen3, no norms of heads": (
        NO_HEAD_NORMS,
        "norm.skipped",
        " in the query and key norms.",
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
    "gpt_oss, window one too wide",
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
    return alarm


@pytest.mark.parametrize("name", chosen(NAMED))
def test_a_known_fault_is_named_and_placed(name):
    fault, causes, detail = NAMED[name]
    alarm = failure(name, fault)
    assert (alarm.causes, detail in alarm.message) == (tuple(causes.split()), True), alarm.message


@pytest.mark.slow
def test_longrope_is_tried_past_its_switch():
    def always_short(config):
        if "short_factor" in (parameters := config.rope_parameters):
            parameters["long_factor"] = parameters["short_factor"]

    alarm = failure("phi3", configured(always_short))
    assert (alarm.causes, "long_factor`" in alarm.message) == (("config.setting",), True)


@pytest.mark.parametrize("name", chosen(UNEXPLAINED))
def test_an_unknown_fault_is_caught_and_not_named(name):
    assert failure(name, UNEXPLAINED[name]).causes == ()
