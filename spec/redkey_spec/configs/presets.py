"""The published models, and a tiny one of each family."""

from dataclasses import replace
from typing import Any, NamedTuple

from redkey_spec.configs.config import Config
from redkey_spec.errors import UsageError, suggest


def _sizes(layers: int, width: int, heads: int) -> dict[str, Any]:
    return {"layers": layers, "width": width, "heads": heads, "inner_width": 4 * width}


_BASE = _sizes(12, 768, 12)
BERT = Config(
    family="bert", vocab_size=30522, max_length=512, segments=2, epsilon=1e-12, **_BASE,
    task="embed", pooler=True, pad_id=0,
)  # fmt: skip
ROBERTA = replace(
    BERT, family="roberta", vocab_size=50265, segments=1, epsilon=1e-5, pad_id=1, eos_id=2
)
GPT1 = Config(family="gpt1", vocab_size=40478, max_length=512, activation="gelu_tanh", **_BASE)
GPT2 = replace(GPT1, family="gpt2", vocab_size=50257, max_length=1024, eos_id=50256)
T5 = Config(
    family="t5", vocab_size=32128, max_length=512, activation="relu", epsilon=1e-6,
    **_sizes(6, 512, 8), scale_scores=False, scale_output=True, pad_id=0, eos_id=1, start_id=0,
)  # fmt: skip
FLAN_T5 = replace(
    T5, layers=8, heads=6, head_width=64, inner_width=1024,
    activation="gelu_tanh", gated=True, tied=False, scale_output=False,
)  # fmt: skip
BART = Config(
    family="bart", vocab_size=50265, max_length=1024, **_sizes(6, 768, 12),
    pad_id=1, eos_id=2, start_id=2,
)  # fmt: skip
_T5_LARGE = replace(T5, **_sizes(24, 1024, 16))
LLAMA = Config(
    family="llama", vocab_size=32000, max_length=2048, layers=32, width=4096, heads=32,
    inner_width=11008, activation="silu", gated=True, epsilon=1e-6, tied=False,
    start_id=1, eos_id=2,
)  # fmt: skip
LLAMA3 = replace(
    LLAMA, vocab_size=128256, max_length=8192, key_heads=8, inner_width=14336, epsilon=1e-5,
    rotary_base=5e5, start_id=128000, eos_id=128001,
)  # fmt: skip
SMOLLM2 = replace(
    LLAMA, vocab_size=49152, max_length=8192, layers=30, width=576, heads=9, key_heads=3,
    inner_width=1536, epsilon=1e-5, rotary_base=1e5, tied=True, pad_id=2,
)  # fmt: skip
MISTRAL = replace(
    LLAMA, family="mistral", max_length=32768, key_heads=8, inner_width=14336, epsilon=1e-5,
    window=4096,
)  # fmt: skip
MIXTRAL = replace(MISTRAL, family="mixtral", window=0, rotary_base=1e6, experts=8, chosen_experts=2)
QWEN2 = replace(
    LLAMA, family="qwen2", vocab_size=152064, max_length=131072, layers=28, width=3584, heads=28,
    key_heads=4, inner_width=18944, rotary_base=1e6, start_id=151643, eos_id=151643,
)  # fmt: skip
QWEN3 = replace(
    QWEN2, family="qwen3", vocab_size=151936, max_length=40960, layers=36, width=4096, heads=32,
    key_heads=8, inner_width=12288, eos_id=151645,
)  # fmt: skip
GEMMA2 = Config(
    family="gemma2", vocab_size=256000, max_length=8192, layers=42, width=3584, heads=16,
    key_heads=8, head_width=256, inner_width=14336, activation="gelu_tanh", gated=True,
    epsilon=1e-6, scale_embeddings=True, window=4096, window_pattern=(True, False),
    score_cap=50.0, logit_cap=30.0, pad_id=0, eos_id=1, start_id=2,
)  # fmt: skip


class Preset(NamedTuple):
    config: Config
    published: str  # the rounded count that its authors give


PRESETS = {
    "bert-base": Preset(BERT, "110M"),
    "bert-large": Preset(replace(BERT, **_sizes(24, 1024, 16)), "340M"),
    "roberta-base": Preset(ROBERTA, "125M"),
    "gpt1": Preset(GPT1, "117M"),
    # GPT-2's paper says 117M, 345M, 762M and 1542M; its released code corrects them to these.
    "gpt2": Preset(GPT2, "124M"),
    "gpt2-medium": Preset(replace(GPT2, **_sizes(24, 1024, 16)), "355M"),
    "gpt2-large": Preset(replace(GPT2, **_sizes(36, 1280, 20)), "774M"),
    "gpt2-xl": Preset(replace(GPT2, **_sizes(48, 1600, 25)), "1.5B"),
    # GPT-3 was never released. It is counted on GPT-2's layout.
    "gpt3": Preset(replace(GPT2, **_sizes(96, 12288, 96), max_length=2048), "175B"),
    "t5-small": Preset(T5, "60M"),
    "t5-base": Preset(replace(T5, **_BASE), "220M"),
    "t5-large": Preset(_T5_LARGE, "770M"),
    "t5-3b": Preset(replace(_T5_LARGE, heads=32, head_width=128, inner_width=16384), "3B"),
    "t5-11b": Preset(replace(_T5_LARGE, heads=128, head_width=128, inner_width=65536), "11B"),
    "flan-t5-small": Preset(FLAN_T5, "77M"),
    "bart-base": Preset(BART, "140M"),
    "bart-large": Preset(replace(BART, **_sizes(12, 1024, 16)), "400M"),
    "smollm2-135m": Preset(SMOLLM2, "135M"),
    "llama3-8b": Preset(LLAMA3, "8B"),
    "mistral-7b": Preset(MISTRAL, "7.3B"),
    "qwen2.5-7b": Preset(QWEN2, "7.61B"),
    "qwen3-8b": Preset(QWEN3, "8.2B"),
    "gemma2-9b": Preset(GEMMA2, "9B"),
    "mixtral-8x7b": Preset(MIXTRAL, "46.7B"),
}


def preset(name: str) -> Config:
    if name not in PRESETS:
        raise UsageError(f"There is no preset {name!r}. {suggest(name, PRESETS)}")
    return PRESETS[name].config


_TINY = {
    "bert": replace(BERT, task="pretraining"),
    "roberta": replace(ROBERTA, task="lm", pooler=False),
    "gpt1": GPT1,
    "gpt2": replace(GPT2, eos_id=1),
    "t5": T5,
    "flan-t5": replace(FLAN_T5, head_width=6),
    "bart": BART,
    "llama": LLAMA,
    # The windows are far shorter than a row, and the caps low enough for small models to reach.
    "mistral": replace(MISTRAL, window=12),
    "qwen2": replace(QWEN2, start_id=1, eos_id=2),
    "qwen3": replace(QWEN3, head_width=16, start_id=1, eos_id=2),
    "gemma2": replace(
        GEMMA2, head_width=16, score_width=24, window=12, score_cap=5.0, logit_cap=10.0
    ),
    "mixtral": replace(MIXTRAL, experts=4),
}
FAMILIES = tuple(_TINY)


def tiny(family: str, **changes: Any) -> Config:
    """A family's model at a size that runs in well under a millisecond, with its language head."""
    if family not in _TINY:
        raise UsageError(f"There is no family {family!r}. {suggest(str(family), _TINY)}")
    base = _TINY[family]
    # Relative buckets saturate near a distance of 128, so inputs must be able to go further.
    max_length = 160 if base.layout.positions == "relative_bias" else 64
    sizes = _sizes(2, changes.get("width", 32), 4)
    heads = changes.get("heads", sizes["heads"])
    if base.layout.positions == "rotary":  # two heads of queries for each of keys
        sizes["key_heads"] = heads // 2 if heads in range(2, 2**12, 2) else 0
    sizes |= {"vocab_size": 96, "max_length": max_length}
    return replace(base, **sizes | changes)
