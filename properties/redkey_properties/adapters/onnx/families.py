"""What a `model_type` implies in transformers, and its config.json does not spell out."""

# Encoders whose positions start after the row of the pad id.
ROBERTAS = frozenset(
    {
        *("camembert", "data2vec-text", "esm", "ibert", "longformer", "luke", "markuplm", "mpnet"),
        *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"),
    }
)
# These read both ways, unless a setting such as `is_decoder` says otherwise.
ENCODERS = ROBERTAS | {
    *("albert", "bert", "bert-generation", "convbert", "deberta", "deberta-v2", "distilbert"),
    *("electra", "eurobert", "flaubert", "megatron-bert", "mobilebert", "modernbert", "neobert"),
    *("nomic_bert", "rembert", "roc_bert", "squeezebert", "ultrabert", "xlm"),
}
# These are causal under any head, or none.
DECODERS = frozenset(
    {
        *("biogpt", "ctrl", "gpt-sw3", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox"),
        *("gpt_neox_japanese", "gpt_oss", "gptj", "imagegpt", "modernbert-decoder", "openai-gpt"),
    }
)
# Where no `layer_types` are listed, these have their window in every layer.
ALWAYS_SLIDING = frozenset({"longformer", "mistral", "mixtral", "phi3", "phimoe", "starcoder2"})
# The keys that tell these families' windows. The other ENCODERS and DECODERS have no window.
WINDOW_KEYS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((*ALWAYS_SLIDING, "gpt_oss", "ultrabert"), ("sliding_window", "layer_types")),
    **dict.fromkeys(
        ("modernbert", "modernbert-decoder"), ("sliding_window", "layer_types", "local_attention")
    ),
    "gpt_neo": ("attention_layers",),
    "longformer": ("attention_window",),
}
# For a setting that chooses the mask, the families that obey it whatever their head.
OBEYED_BY = {
    "is_decoder": {
        *("bert", "bert-generation", "big_bird", "camembert", "data2vec-text", "electra", "ernie"),
        *("esm", "megatron-bert", "rembert", "roberta", "roberta-prelayernorm", "roc_bert"),
        *("roformer", "xlm-roberta", "xlm-roberta-xl", "xmod"),
    },
    "causal": {"flaubert", "xlm"},
    "use_bidirectional_attention": {
        *("gemma", "gemma2", "gemma3", "gemma3_text", "gemma4", "gemma4_text"),
        *("gemma4_unified", "gemma4_unified_text"),
    },
}
