"""What `redkey survey` found in transformers, shown without redkey.

    python docs/survey_findings.py [FINDING...]

Each function returns something that is 0 for a model without the behaviour, up to rounding
(1e-5). The first line under each finding is such a model, as a control.
"""

import sys
from functools import partial

import torch
import transformers
from torch.nn.functional import cross_entropy

AUTOS = {
    "causal": transformers.AutoModelForCausalLM,
    "masked": transformers.AutoModelForMaskedLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
}
# Whichever of these a configuration has are set. The rest of it stays as it is.
SMALL = {
    64: "hidden_size d_model embedding_size intermediate_size moe_intermediate_size ffn_dim "
    "encoder_ffn_dim decoder_ffn_dim d_latents",
    4: "num_attention_heads num_key_value_heads encoder_attention_heads decoder_attention_heads",
    2: "num_hidden_layers encoder_layers decoder_layers num_encoder_layers num_decoder_layers",
    0.2: "initializer_range init_std",
}
PART = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
    "intermediate_size": 64,
}
# What else these need in order to be small, or to show the behaviour in 8 tokens.
CHANGES = {
    "bamba": {"mamba_n_heads": 4, "attn_layer_indices": [1]},
    "blt": {
        "encoder_hash_byte_group_vocab": 100,
        "patcher_config": PART,
        "global_config": PART,
        "encoder_config": PART | {"hidden_size_global": 64},
        "decoder_config": PART | {"hidden_size_global": 64},
    },
    "funnel": {"block_sizes": [1, 1, 1]},
    "git": {"vision_config": PART},
    "granitemoehybrid": {"mamba_n_heads": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 2, "n_groups": 1, "chunk_size": 8},
    "mistral": {"sliding_window": 4},
    "moshi": {"sliding_window": 4},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "time_step_min": 0.05},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 64, "head_dim": 16},
    "perceiver": {"num_self_attends_per_block": 1},
    "reformer": {"axial_pos_embds_dim": [32, 32], "attn_layers": ["local", "lsh"], "hash_seed": 0},
    "switch_transformers": {"expert_capacity": 1, "num_experts": 2, "num_sparse_decoder_layers": 1},
    "xlnet": {"attn_type": "uni", "d_head": 16},
    "xmod": {"default_language": "en_XX"},
}
IDS = torch.arange(10, 18)[None]  # [1,8]
KEEP = torch.tensor([[1, 1, 1, 1, 0, 0, 0, 0]])
FINDINGS = {}


def small(architecture):
    head, model_type = architecture.split("/")
    default = transformers.AutoConfig.for_model(model_type)
    sizes = {key: size for size, keys in SMALL.items() for key in keys.split()}
    sizes |= {"is_decoder": True, "causal": True} if head == "causal" else {}
    sizes = {default.attribute_map.get(key, key): size for key, size in sizes.items()}
    sizes = {key: size for key, size in sizes.items() if key in vars(default)}
    torch.manual_seed(0)
    config = type(default)(**sizes | CHANGES.get(model_type, {}))
    return AUTOS[head].from_config(config, attn_implementation="eager").eval()


def finding(head, control, model_types):
    def record(function):
        names = [t if "/" in t else f"{head}/{t}" for t in (control, *model_types.split())]
        FINDINGS[function.__name__] = function, names
        return function

    return record


def logits(model, ids, keep=None, **inputs):
    """An encoder-decoder reads IDS as its source."""
    if model.config.is_encoder_decoder:
        return model(IDS, decoder_input_ids=ids, use_cache=False).logits
    return model(input_ids=ids, attention_mask=keep, use_cache=False, **inputs).logits


def gap(one, other):
    return float((one - other).abs().max() / one.std())


def stepped(model, chunk, keep=None):
    """The logits of IDS, fed in chunks of this size."""
    cache, pieces = None, []
    for start in range(0, 8, chunk):
        mask = None if keep is None else keep[:, : start + chunk]
        ids = IDS[:, start : start + chunk]
        output = model(ids, attention_mask=mask, cache=cache, use_cache=True)
        cache, pieces = output.cache, [*pieces, output.logits]
    return torch.cat(pieces, dim=1)


ROBERTAS = "camembert data2vec-text roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl xmod"
BARTS = "bart bigbird_pegasus blenderbot blenderbot-small marian mbart mvp pegasus plbart trocr"


@finding("causal", "gpt2", "cpmant prophetnet seq2seq/prophetnet")
def reads_future(model):
    """Changing the later tokens moves the first output."""
    other = torch.cat([IDS[:, :1], IDS[:, 1:] + 20], dim=1)
    return gap(logits(model, IDS)[:, 0], logits(model, other)[:, 0])


@finding("masked", "bert", "convbert funnel mobilebert nystromformer yoso causal/cpmant")
def reads_right_padding(model):
    """Changing what the padding holds moves the real tokens' outputs."""
    one, other = (logits(model, ids, KEEP) for ids in (IDS, IDS + 20 * (1 - KEEP)))
    return gap(one[:, :4], other[:, :4])


@finding("causal", "gpt2", "blt recurrent_gemma rwkv xlm")
def reads_left_padding(model):
    """Left padding moves the real tokens' outputs, by what it holds or by being there."""
    padded = logits(model, IDS, KEEP.flip(1), position_ids=(torch.arange(8)[None] - 4).clamp(min=0))
    return gap(padded[:, 4:], logits(model, IDS[:, 4:]))


@finding("causal", "gpt2", "blt")
def reads_future_through_padding(model):
    """After left padding, changing the last token moves earlier outputs."""
    one, other = (logits(model, ids, KEEP.flip(1)) for ids in (IDS, IDS + 20 * (IDS == 17)))
    return gap(one[:, 4:7], other[:, 4:7])


@finding("masked", "bert", "reformer")
def buckets_hold_padding(model):
    """A long row gives other outputs with right padding than alone."""
    ids, keep = torch.randint(10, 50, (1, 256)), (torch.arange(256)[None] < 128).long()
    return gap(logits(model, ids, keep)[:, :128], logits(model, ids[:, :128]))


@finding("causal", "bert", "reformer")
def buckets_read_future(model):
    """In a long row, changing the second half moves the first."""
    ids = torch.randint(10, 50, (1, 256))
    one, other = (logits(model, row) for row in (ids, ids + 50 * (torch.arange(256) >= 128)))
    return gap(one[:, :128], other[:, :128])


@finding("causal", "bert", "reformer masked/reformer")
def positions_raise(model):
    """Position ids raise on a row that is not a whole number of chunks."""
    ids = torch.full((1, 70), 10)
    return gap(logits(model, ids), logits(model, ids, position_ids=torch.arange(70)[None]))


@finding("masked", "bert", "mra")
def reads_nothing(model):
    """1 if changing every other token leaves the first output exactly as it was."""
    return float(reads_future(model) == 0)


@finding("causal", "llama", "granitemoehybrid")
def ignores_positions(model):
    """1 if other position ids give exactly the same outputs."""
    spread = logits(model, IDS, position_ids=2 * torch.arange(8)[None])
    return float(gap(spread, logits(model, IDS)) == 0)


@finding("causal", "mistral", "moshi")
def window_only_in_cache(model):
    """Beyond the sliding window (4 here), the cache forgets what the full pass still reads."""
    return gap(logits(model, IDS), stepped(model, 1))


@finding("causal", "gpt2", "bamba")
def cache_restarts_positions(model):
    """Without position ids, one token at a time differs from the full pass."""
    return gap(logits(model, IDS), stepped(model, 1))


@finding("causal", "mamba2", "zamba2")
def cache_skips_clamp(model):
    """The full pass holds the time step above `time_step_min`, and a cached step does not."""
    return gap(logits(model, IDS), stepped(model, 1))


@finding("causal", "mamba2", "falcon_mamba jamba mamba")
def cache_takes_one_token(model):
    """Several tokens after a cached prefix differ from the full pass."""
    return gap(logits(model, IDS), stepped(model, 4))


@finding("causal", "gpt2", "git")
def cache_misreads_mask(model):
    """After left padding, a cached step differs from the full pass."""
    return gap(logits(model, IDS, KEEP.flip(1))[:, 4:], stepped(model, 7, KEEP.flip(1))[:, 4:])


@finding("causal", "gpt2", "blt cpmant granitemoehybrid")
def cache_raises(model):
    """Feeding the new token with the cache of the earlier ones raises."""
    return gap(logits(model, IDS), stepped(model, 7))


@finding("causal", "gpt2", "rwkv")
def cache_mixes_rows(model):
    """One new token for each of two rows gives more than one output a row."""
    name = "state" if hasattr(model.config, "context_length") else "cache"
    rows = IDS.view(2, 4)
    state = model(rows[:, :3], use_cache=True)[name]
    return model(rows[:, 3:], use_cache=True, **{name: state}).logits.shape[1] - 1


@finding("seq2seq", "bart", "fsmt")
def cache_drops_mask(model):
    """`use_cache=True` alone changes the outputs."""
    return gap(logits(model, IDS), model(IDS, decoder_input_ids=IDS, use_cache=True).logits)


@finding("seq2seq", "t5", "switch_transformers")
def cache_skips_capacity(model):
    """The full pass drops tokens beyond an expert's capacity (1 here), and a step does not."""
    run = partial(model, encoder_outputs=model.get_encoder()(IDS), use_cache=True)
    last = run(decoder_input_ids=IDS[:, 7:], cache=run(decoder_input_ids=IDS[:, :7]).cache)
    return gap(run(decoder_input_ids=IDS).logits[:, 7:], last.logits)


@finding("causal", "bert", f"{ROBERTAS} xlnet")
def generate_differs(model):
    """The logits that `generate` starts from are not those of the full pass."""
    output = model.generate(IDS, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
    return gap(logits(model, IDS)[:, -1], output.logits[0])


@finding("causal", "gpt2", f"{BARTS} cpmant whisper xlm xlnet")
def loss_does_not_shift(model):
    """1 if `labels=ids` scores each token at its own position, where it is also the input."""
    unshifted = cross_entropy(logits(model, IDS)[0], IDS[0])
    return float(torch.isclose(model(IDS, labels=IDS).loss, unshifted))


@finding("causal", "gpt2", "git prophetnet")
def loss_of_other_logits(model):
    """The loss raises, or is the cross-entropy of the logits under neither shift."""
    own, scores = model(IDS, labels=IDS).loss, logits(model, IDS)[0]
    return min(abs(float(own - cross_entropy(scores[: 8 - n], IDS[0, n:]))) for n in (0, 1))


@finding("seq2seq", "bart", "fsmt mbart plbart prophetnet")
def loss_of_other_inputs(model):
    """The loss raises, or is not that of a decoder that reads the start token and the labels."""
    labels = IDS[:, :5] + 20
    start = getattr(model.config, "decoder_start_token_id", None) or model.config.bos_token_id
    scores = logits(model, torch.cat([torch.tensor([[start]]), labels[:, :-1]], dim=1))[0]
    return abs(float(model(IDS, labels=labels).loss - cross_entropy(scores, labels[0])))


@finding("causal", "roberta", "prophetnet seq2seq/prophetnet")
def longest_row_raises(model):
    """A row that fills the position table after its padding row raises."""
    length = model.config.max_position_embeddings - model.config.pad_token_id - 1
    return logits(model, torch.full((1, length), 10)).shape[1] - length


@finding("masked", "bert", "funnel perceiver")
def one_token_fails(model):
    """A row of one token raises, or does not give one output."""
    return logits(model, IDS[:, :1]).shape[1] - 1


@finding("causal", "gpt2", "xlnet")
def masked_batch_raises(model):
    """A batch of two with an attention mask raises."""
    rows = IDS.view(2, 4)
    return gap(logits(model, rows), logits(model, rows, torch.ones_like(rows)))


def measure(function, architecture):
    """The function's number, or the error that the model raised."""
    model = small(architecture)
    try:
        with torch.no_grad():
            return function(model)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        return error


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    print(f"transformers {transformers.__version__}")
    for name in sys.argv[1:] or FINDINGS:
        function, architectures = FINDINGS[name]
        print(f"{name}: {function.__doc__}")
        for architecture in architectures:
            print(f"  {architecture:30}{measure(function, architecture)!r:.110}")
