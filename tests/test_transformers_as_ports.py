"""transformers' own models as ports: honest, and with faults planted in their modules."""

import re

import pytest

import redkey
from redkey_spec.configs.presets import FAMILIES, tiny

pytestmark = pytest.mark.peer

ROTARY = [family for family in FAMILIES if tiny(family).layout.positions == "rotary"]
HEADS = {"bert": "MaskedLM", "roberta": "MaskedLM"}
HEADS |= dict.fromkeys(["gpt1", "gpt2", *ROTARY], "CausalLM")


def port(family, *faults, dtype="float32", attention="eager", head=True, **options):
    transformers = pytest.importorskip("transformers")
    transformers.logging.disable_progress_bar()
    loader = getattr(transformers, "AutoModel" + f"For{HEADS.get(family, 'Seq2SeqLM')}" * head)

    def load(folder):
        model = loader.from_pretrained(folder, dtype=dtype, attn_implementation=attention)
        model.requires_grad_(False)
        for fault in faults:
            fault(model)
        if model.config.is_encoder_decoder:
            return lambda source, target, source_keep, keep: model(
                source, source_keep, target, keep, use_cache=False, **options
            )
        if family == "bert":
            return lambda ids, keep, segments: model(ids, keep, segments, **options)
        return lambda ids, keep: model(ids, attention_mask=keep, **options)

    return redkey.Port(load, family=family, arrays="torch")


def alarms(subject, seed=0):
    results = redkey.check(subject, claims="numerics", profile="quick", seed=seed).results
    return [result for result in results if result.verdict.broken]


# Ways to plant a fault in each module whose name ends in `pattern`


def each(pattern, change):
    def plant(model):
        found = [part for name, part in model.named_modules() if re.search(f"({pattern})$", name)]
        assert found, pattern
        for part in found:
            change(part)

    return plant


def setting(pattern, name, value):
    def change(part):
        old = getattr(part, name)
        setattr(part, name, value(old) if callable(value) else value)

    return each(pattern, change)


def computing(pattern, function):
    return each(pattern, lambda part: setattr(part, "forward", lambda x: function(part, x)))


def before(pattern, function):
    def hook(_, given):
        return function(given[0]), *given[1:]

    return each(pattern, lambda part: part.register_forward_pre_hook(hook))


def after(pattern, function):
    return each(pattern, lambda part: part.register_forward_hook(lambda _, __, y: function(y)))


def weight(pattern, function, name="weight"):
    return each(pattern, lambda part: (w := getattr(part, name)).copy_(function(w.clone())))


def masking(pattern, constant):
    def hook(_, given, named):
        if (mask := named.get("attention_mask")) is not None:
            return given, named | {"attention_mask": mask.clamp(min=constant)}
        return None

    return each(pattern, lambda part: part.register_forward_pre_hook(hook, with_kwargs=True))


def bucketing(pattern, change):
    def rule(plain):
        return lambda offsets, **keywords: change(plain, offsets, keywords)

    return setting(f"{pattern}.block.0.layer.0.SelfAttention", "_relative_position_bucket", rule)


def erf_gelu(_, x):
    return x * (1 + (x / 2**0.5).erf()) / 2


def tanh_gelu(_, x):
    return x * (1 + (0.7978845608028654 * (x + 0.044715 * x**3)).tanh()) / 2


def norm(deviation, centre=True):
    def function(part, x):
        wide = x.float() - x.float().mean(-1, keepdim=True) * centre
        return (wide / deviation(part, wide)).to(x.dtype) * part.weight + getattr(part, "bias", 0)

    return function


def root(part, x):
    epsilon = part.eps if hasattr(part, "eps") else part.variance_epsilon
    return (x.square().mean(-1, keepdim=True) + epsilon).sqrt()


def keys_before_queries(fused):
    query, key, value = fused.chunk(3, -1)
    return pytest.importorskip("torch").cat([key, query, value], -1)


def interleaved_heads(model):
    heads = model.config.num_attention_heads
    split = after("query|key|value", lambda y: y.unflatten(-1, (-1, heads)).mT.flatten(-2))
    split(model)


def post_norm(block):
    def forward(x, *given, **named):
        x = block.ln_1(x + block.attn(x, attention_mask=given[1])[0])
        return block.ln_2(x + block.mlp(x))

    block.forward = forward


def residual_after_norm(part):
    part.forward = lambda x: (normed := part.layer_norm(x)) + part.DenseReluDense(normed)


def encoders_bias_twice(model):
    first = (stack.block[0].layer[0].SelfAttention for stack in (model.encoder, model.decoder))
    encoder, decoder = first
    decoder.relative_attention_bias = encoder.relative_attention_bias


def bias_in_first_layer_only(part):
    part.register_forward_hook(lambda _, __, out: (out[0], out[1] * 0, *out[2:]))


def token_table_as_head(model):
    model.get_output_embeddings().weight = model.get_input_embeddings().weight


BERT_TANH = computing("intermediate_act_fn|transform_act_fn", tanh_gelu)
BERT_EPSILON = setting("LayerNorm", "eps", 1e-5)
GPT2_ERF = computing("mlp.act", erf_gelu)
GPT2_UNSCALED = setting(r"\.attn", "scaling", 1.0)
GPT2_TRANSPOSED = weight("attn.c_proj", lambda w: w.T)
T5_SCALED = each("Attention", lambda a: setattr(a, "scaling", a.key_value_proj_dim**-0.5))
T5_NO_RESCALE = each("^", lambda model: setattr(model.config, "scale_decoder_outputs", False))
T5_REACH = setting("SelfAttention", "relative_attention_max_distance", 64)

# Each with its cause, and any value or place that must be named too.
KNOWN = {
    "bert, tanh GELU": (BERT_TANH, "activation.other", "is tanh GELU"),
    "bert, tanh GELU in the layers": (
        computing("intermediate_act_fn", tanh_gelu),
        "activation.other",
        "in the feed-forward network",
    ),
    "bert, epsilon": (BERT_EPSILON, "norm.epsilon", "1e-05;"),
    "bert, epsilon in one inner norm": (
        setting("layer.1.attention.output.LayerNorm", "eps", 3e-7),
        "norm.epsilon",
        "3e-07 in the self-attention norms of the second layer",
    ),
    "bert, epsilon in the head": (
        setting("transform.LayerNorm", "eps", 1e-6),
        "norm.epsilon",
        "1e-06 in the head's norm",
    ),
    "bert, RMS norm": (computing("LayerNorm", norm(root, centre=False)), "norm.mean_kept"),
    "bert, no embedding norm": (
        computing("embeddings.LayerNorm", lambda _, x: x),
        "norm.skipped",
        "embedding norm",
    ),
    "bert, scale of the width": (
        each("self", lambda part: setattr(part, "scaling", part.all_head_size**-0.5)),
        "attention.scale_rule",
        "1/sqrt(width)",
    ),
    "bert, weak mask": (masking("self", -12.0), "mask.constant_added", "-12,"),
    "bert, one segment": (
        before("token_type_embeddings", lambda s: s * 0),
        "embedding.segments",
        "segment 0",
    ),
    "bert, transposed": (
        weight("value", lambda w: w.T),
        "weights.transposed",
        "the value projection",
    ),
    "bert, interleaved heads": (
        interleaved_heads,
        "attention.head_split",
        "split as [head width, heads]",
    ),
    "bert, no query bias": (
        weight("query", lambda b: b * 0, "bias"),
        "weights.no_bias",
        "the query projection",
    ),
    "roberta, no offset": (
        before("position_embeddings", lambda rows: (rows - 2).clamp(min=0)),
        "positions.offset",
        "-2",
    ),
    "roberta, BERT's epsilon": (setting("Norm|_norm", "eps", 1e-12), "norm.epsilon", " 0,"),
    "gpt1, ReLU": (computing("mlp.act", lambda _, x: x.relu()), "activation.other", "is ReLU"),
    "gpt2, erf GELU": (GPT2_ERF, "activation.other", "is erf GELU"),
    "gpt2, quick GELU": (
        computing("mlp.act", lambda _, x: x * (1.702 * x).sigmoid()),
        "activation.other",
        "quick",
    ),
    "gpt2, epsilon in the final norm": (
        setting("ln_f", "eps", 1e-6),
        "norm.epsilon",
        "1e-06 in the final norm",
    ),
    "gpt2, epsilon outside": (
        computing("ln_.", norm(lambda part, x: x.std(-1, False, keepdim=True) + part.eps)),
        "norm.epsilon_outside",
    ),
    "gpt2, unbiased variance": (
        computing("ln_.", norm(lambda part, x: (x.var(-1, keepdim=True) + part.eps).sqrt())),
        "norm.unbiased_variance",
    ),
    "gpt2, post-norm": (each(r"h\.\d", post_norm), "norm.placement", "post-norm"),
    "gpt2, unscaled": (GPT2_UNSCALED, "attention.scale_rule", "no scaling"),
    "gpt2, scale 3% off": (
        setting(r"\.attn", "scaling", lambda scale: scale * 1.03),
        "attention.scale_factor",
        "1.03 ",
    ),
    "gpt2, mask of -100": (masking(r"\.attn", -100.0), "mask.constant_added", "-100,"),
    "gpt2, offset": (before("wpe", lambda rows: rows + 1), "positions.offset", "+1"),
    "gpt2, K before Q": (after("c_attn", keys_before_queries), "attention.role_order", "K, Q, V"),
    "gpt2, transposed": (GPT2_TRANSPOSED, "weights.transposed", "output projection"),
    "gpt2, always tied": (token_table_as_head, "head.tied"),
    "t5, scaled": (T5_SCALED, "attention.scale_rule", "is 1/sqrt(head width)"),
    "t5, LayerNorm": (computing("layer_norm", norm(root)), "norm.mean_subtracted"),
    "t5, epsilon": (setting("layer_norm", "variance_epsilon", 1e-5), "norm.epsilon", "1e-05;"),
    "t5, residual after the norm": (
        each(r"encoder.block.\d.layer.1|decoder.block.\d.layer.2", residual_after_norm),
        "norm.placement",
        "after the norm in the feed-forward network",
    ),
    "t5, reach": (T5_REACH, "buckets.reach", "64"),
    "t5, bucket sign": (
        bucketing("encoder", lambda plain, offsets, rest: plain(-offsets, **rest)),
        "buckets.sign",
        "in the encoder",
    ),
    "t5, two-way buckets": (
        bucketing("decoder", lambda plain, r, rest: plain(r, **rest | {"bidirectional": True})),
        "buckets.direction",
        "is two-way",
    ),
    "t5, shared bias": (encoders_bias_twice, "buckets.shared_bias", "encoder's"),
    "t5, bias in the first layer only": (
        each("SelfAttention", bias_in_first_layer_only),
        "buckets.no_bias",
        "every layer but the first",
    ),
    "t5, no rescale": (T5_NO_RESCALE, "head.scale_rule", "missing"),
    "t5, erf in the gated form": (
        each(
            "DenseReluDense",
            lambda part: hasattr(part, "wi_0") and computing("act", erf_gelu)(part),
        ),
        "activation.other",
        "is erf GELU",
    ),
    "flan-t5, rescaled": (
        each("^", lambda model: setattr(model.config, "scale_decoder_outputs", True)),
        "head.scale_rule",
        "1/sqrt(width)",
    ),
    "bart, scaled embeddings": (
        each("embed_tokens", lambda part: setattr(part, "embed_scale", part.embedding_dim**0.5)),
        "embedding.scale_rule",
        "are scaled",
    ),
    "bart, cross-attention unscaled": (
        setting("encoder_attn", "scaling", 1.0),
        "attention.scale_rule",
        "in cross-attention",
    ),
    "qwen3, no key norm": (computing("k_norm", lambda _, x: x), "norm.skipped", "in the key norms"),
    "gemma2, no cap": (
        setting("self_attn", "attn_logit_softcapping", None),
        "attention.cap_ignored",
        "`attn_logit_softcapping`",
    ),
    "mixtral, one expert": (setting("mlp.gate", "top_k", 1), "routing.number", " 1;"),
}
PAIRS = {
    "bert": ([BERT_TANH, BERT_EPSILON], {"activation.other", "norm.epsilon"}),
    "gpt2, gross and subtle": (
        [GPT2_TRANSPOSED, GPT2_ERF],
        {"weights.transposed", "activation.other"},
    ),
    "gpt2, both gross": (
        [GPT2_TRANSPOSED, GPT2_UNSCALED],
        {"weights.transposed", "attention.scale_rule"},
    ),
    "t5": ([T5_NO_RESCALE, T5_REACH], {"head.scale_rule", "buckets.reach"}),
}
# Each with the words that must locate it.
UNKNOWN = {
    "bert, GELU clipped": (after("intermediate_act_fn", lambda y: y.clamp(max=10)), "feed-forward"),
    "bert, keys rolled": (
        after("layer.0.attention.self.key", lambda y: y.roll(1, -1)),
        "self-attention, in its scores. The first hidden state that departs is that of the "
        "encoder's layer 0",
    ),
    "gpt2, GELU's constant mistyped": (
        computing("mlp.act", lambda _, x: x * (1 + (0.79788456 * (x + 0.04715 * x**3)).tanh()) / 2),
        "it departs in the feed-forward network",
    ),
    "gpt2, logits capped": (after("lm_head", lambda y: 30 * (y / 30).tanh()), "after the last"),
    "t5, values clipped": (
        after(r"encoder.*\.v", lambda y: y.clamp(max=2)),
        "the encoder's self-attention, even with all queries zero",
    ),
}


def family_of(name):
    return name.partition(",")[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_an_honest_model_passes_every_claim(family):
    report = redkey.check(port(family), profile="quick")
    others = {r.claim: r.variant or r.verdict for r in report.results if r.verdict != "pass"}
    others.pop("positions.given", None)  # these forwards do not name `positions`
    # transformers keeps GPT-1's mask of -10,000.
    assert others == ({"numerics.extremes": "finite_mask"} if family == "gpt1" else {})


@pytest.mark.parametrize("family", ROTARY)
def test_an_honest_decoder_of_today_passes_in_bfloat16(family):
    subject = port(family, dtype="bfloat16", attention="eager" if family == "gemma2" else "sdpa")
    results = redkey.check(subject, claims="numerics", profile="quick").results
    assert [result.message for result in results if result.verdict != "pass"] == []
    assert "bfloat16 rounding" in results[0].message


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in ROTARY])
@pytest.mark.parametrize(
    ("dtype", "attention", "head"),
    [
        ("float64", "eager", False),
        ("bfloat16", "sdpa", True),
        ("float16", "eager", True),
        ("float32", "sdpa", False),
    ],
)
def test_an_honest_model_passes_in_any_form(family, dtype, attention, head):
    attention = "eager" if family == "gpt1" else attention  # it has no other
    subject = port(family, dtype=dtype, attention=attention, head=head)
    values, *others = redkey.check(subject, claims="numerics", profile="quick").results
    assert values.verdict == "pass", values.message
    assert f"{dtype} rounding" in values.message
    assert all(result.verdict.held for result in others)


@pytest.mark.parametrize(("faults", "verdict"), [([], "pass"), ([GPT2_UNSCALED], "fail")])
def test_autocast_needs_no_declaration(faults, verdict):
    torch, plain = pytest.importorskip("torch"), port("gpt2", *faults)

    def load(folder):
        forward = torch.autocast("cpu", dtype=torch.bfloat16)(plain.load(folder))
        return lambda ids, keep: forward(ids, keep).logits.float() / 3 * 3.0001  # of full width

    subject = redkey.Port(load, family="gpt2", arrays="torch")
    (result,) = redkey.check(subject, claims="numerics.values", profile="quick").results
    assert result.verdict == verdict


@pytest.mark.parametrize("name", KNOWN)
def test_a_known_fault_is_named(name):
    fault, cause, *details = KNOWN[name]
    *beneath, alarm = alarms(port(family_of(name), fault))
    # An offset also runs off the end of the position table.
    assert [r.claim for r in beneath] == (["output.shape"] if name == "gpt2, offset" else [])
    assert alarm.causes == (cause,)
    assert all(detail in alarm.message for detail in details), alarm.message


@pytest.mark.parametrize("name", PAIRS)
def test_two_faults_are_both_named(name):
    faults, causes = PAIRS[name]
    (alarm,) = alarms(port(family_of(name), *faults))
    assert set(alarm.causes) == causes, alarm.message


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_fault_is_located_and_not_named(name):
    fault, words = UNKNOWN[name]
    (alarm,) = alarms(port(family_of(name), fault, output_hidden_states=True))
    assert alarm.causes == ()
    assert words in alarm.message
