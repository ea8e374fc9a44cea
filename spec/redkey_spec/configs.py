"""The six layouts, the sizes that make a model of one, and the published models."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from redkey_spec.errors import UsageError, suggest
from redkey_spec.subject import LARGEST_VOCABULARY


@dataclass(frozen=True)
class Layout:
    """What every model of a family has, whatever its size."""

    stacks: tuple[str, ...]
    pre_norm: bool = False  # a norm opens each sub-layer, and one more closes the stack
    embedding_norm: bool = False
    biases: bool = True  # without them, the norm is an RMS norm
    learned_positions: bool = True  # or else a bias on each score, by relative distance
    position_offset: int = 0  # rows of the position table that come before position 0


LAYOUTS = {
    "bert": Layout(("encoder",), embedding_norm=True),
    "roberta": Layout(("encoder",), embedding_norm=True, position_offset=2),
    "gpt1": Layout(("decoder",)),
    "gpt2": Layout(("decoder",), pre_norm=True),
    "t5": Layout(("encoder", "decoder"), pre_norm=True, biases=False, learned_positions=False),
    "bart": Layout(("encoder", "decoder"), embedding_norm=True, position_offset=2),
}

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu")

# What sits on the last layer. "embed" is nothing, and "pretraining" is both "lm" and "nsp".
TASKS = ("embed", "lm", "pretraining", "nsp", "classify", "tag", "answer")

# Far above any published model, so that a damaged file is refused before anything is allocated.
SIZE_LIMITS = {
    "vocab_size": (1, LARGEST_VOCABULARY),
    "max_length": (1, 2**24),
    "layers": (1, 2**10),
    "decoder_layers": (0, 2**10),
    "width": (1, 2**20),
    "inner_width": (1, 2**22),
    "heads": (1, 2**12),
    "head_width": (0, 2**16),
    "segments": (0, 2**16),
    "buckets": (4, 2**16),
    "max_distance": (3, 2**24),
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """One model: its family, sizes and options."""

    family: str
    vocab_size: int
    max_length: int  # for T5, the length that it was trained on, and no limit
    layers: int
    width: int
    heads: int
    inner_width: int  # of the feed-forward network
    decoder_layers: int = 0  # if an encoder-decoder's stacks differ in depth
    head_width: int = 0  # if it is not width / heads
    segments: int = 0
    activation: str = "gelu"
    gated: bool = False
    epsilon: float = 1e-5
    scale_scores: bool = True  # by 1 / sqrt(head width)
    scale_scores_by_layer: bool = False
    scale_embeddings: bool = False  # by sqrt(width)
    scale_output: bool = False  # by 1 / sqrt(width), before the language head
    buckets: int = 32
    max_distance: int = 128
    task: str = "lm"
    tied: bool = True  # the language head is the token table
    pooler: bool = False
    labels: tuple[str, ...] = ()
    pad_id: int | None = None
    eos_id: int | None = None
    start_id: int | None = None

    def __post_init__(self) -> None:
        for name, known in (("family", LAYOUTS), ("activation", ACTIVATIONS), ("task", TASKS)):
            if (value := getattr(self, name)) not in list(known):
                raise UsageError(f"There is no {name} {value!r}. {suggest(str(value), known)}")
        for name, (least, most) in SIZE_LIMITS.items():
            size = getattr(self, name)
            if type(size) is not int or not least <= size <= most:
                raise UsageError(
                    f"{name} must be a whole number from {least} to {most:,}, not {size!r:.40}."
                )
        if not self.head_width and self.width % self.heads:
            raise UsageError(f"A width of {self.width} can't be split among {self.heads} heads.")
        if self.max_distance <= self.buckets // 2:
            raise UsageError(f"max_distance must exceed half of the {self.buckets} buckets.")
        if not 0 <= self.epsilon < 1:
            raise UsageError(f"epsilon must be at least 0 and below 1, not {self.epsilon!r}.")

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.family]

    def token(self, index: int | None) -> int | None:
        """The id, if the vocabulary has it: a shrunken model often keeps the full one's ids."""
        return index if index is not None and 0 <= index < self.vocab_size else None

    @property
    def stacks(self) -> dict[str, int]:
        """The number of layers in each stack."""
        depths = {"encoder": self.layers, "decoder": self.decoder_layers or self.layers}
        return {stack: depths[stack] for stack in self.layout.stacks}

    @property
    def attention_width(self) -> int:
        """Of all heads together."""
        return self.heads * self.head_width or self.width

    @property
    def has_lm_head(self) -> bool:
        return self.task in ("lm", "pretraining")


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
}
FAMILIES = tuple(_TINY)


def tiny(family: str, **changes: Any) -> Config:
    """A family's model at a size that runs in well under a millisecond, with its language head."""
    if family not in _TINY:
        raise UsageError(f"There is no family {family!r}. {suggest(str(family), _TINY)}")
    base = _TINY[family]
    # T5's buckets saturate near a distance of 128, so its inputs must be able to go further.
    max_length = 64 if base.layout.learned_positions else 160
    sizes = _sizes(2, changes.get("width", 32), 4)
    return replace(replace(base, vocab_size=96, max_length=max_length), **sizes | changes)
