"""The six layouts, and the sizes and options that make a model of one."""

from dataclasses import dataclass
from typing import Literal

from redkey_spec.errors import UsageError, suggest


@dataclass(frozen=True)
class Layout:
    """What every model of a family has, whatever its size."""

    stacks: tuple[str, ...]
    # "table": a learned vector for each position is added to the token's, so the length is limited.
    # "relative_bias": a learned number for each bucket of distances is added to the scores.
    positions: Literal["table", "relative_bias"] = "table"
    position_offset: int = 0  # rows of the position table that come before position 0
    # A layer norm subtracts the mean, and has a gain and a bias. An RMS norm has only the gain.
    norm: Literal["layer", "rms"] = "layer"
    pre_norm: bool = False  # a norm opens each sub-layer, and one more closes the stack
    embedding_norm: bool = False
    dense_biases: bool = True


LAYOUTS = {
    "bert": Layout(("encoder",), embedding_norm=True),
    "roberta": Layout(("encoder",), embedding_norm=True, position_offset=2),
    "gpt1": Layout(("decoder",)),
    "gpt2": Layout(("decoder",), pre_norm=True),
    "t5": Layout(
        ("encoder", "decoder"),
        positions="relative_bias",
        norm="rms",
        pre_norm=True,
        dense_biases=False,
    ),
    "bart": Layout(("encoder", "decoder"), embedding_norm=True, position_offset=2),
}

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu")

# What sits on the last layer. "embed" is nothing, and "pretraining" is both "lm" and "nsp".
TASKS = ("embed", "lm", "pretraining", "nsp", "classify", "tag", "answer")

# Far above any published model, so that a damaged file is refused before anything is allocated.
LARGEST_VOCABULARY = 2**24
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
    max_length: int  # without a position table, the length that it was trained on, and no limit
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
