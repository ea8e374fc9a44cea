"""The layout of each family, and the sizes and options that make a model of one."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from redkey_spec.errors import UsageError, suggest


@dataclass(frozen=True)
class Layout:
    """What every model of a family has, whatever its size."""

    stacks: tuple[str, ...]
    # "table": a learned vector for each position is added to the token's, so the length is limited.
    # "relative_bias": a learned number for each bucket of distances is added to the scores.
    # "rotary": queries and keys are turned by angles that grow with their position.
    positions: Literal["table", "relative_bias", "rotary"] = "table"
    position_offset: int = 0  # rows of the position table that come before position 0
    # A layer norm subtracts the mean, and has a gain and a bias. An RMS norm has only the gain.
    norm: Literal["layer", "rms"] = "layer"
    pre_norm: bool = False  # a norm opens each sub-layer, and one more closes the stack
    embedding_norm: bool = False
    dense_biases: bool = True
    query_key_value_biases: bool = False  # these have biases even if no other dense layer has
    query_key_norms: bool = False  # of each head, before it is turned
    branch_norms: bool = False  # one more norm closes each sub-layer, before the residual sum
    gain_offset: int = 0  # added to each stored gain


_LLAMA = Layout(("decoder",), positions="rotary", norm="rms", pre_norm=True, dense_biases=False)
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
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": replace(_LLAMA, query_key_value_biases=True),
    "qwen3": replace(_LLAMA, query_key_norms=True),
    "gemma2": replace(_LLAMA, branch_norms=True, gain_offset=1),
    "mixtral": _LLAMA,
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
    "key_heads": (0, 2**12),
    "score_width": (0, 2**20),
    "window": (0, 2**24),
    "experts": (0, 2**10),
    "chosen_experts": (0, 2**10),
}

SCALINGS = ("linear", "llama3", "yarn")


@dataclass(frozen=True)
class RotaryScaling:
    """Slower rotary frequencies, for inputs longer than those of the first training.

    "linear" slows every pair of features by `factor`. "llama3" and "yarn" count the turns that a
    pair makes in `original_length` positions: they slow those that make fewer than `slow_turns`,
    leave those that make more than `fast_turns`, and blend the two in between.
    """

    kind: str
    factor: float
    original_length: int = 0
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    magnitude: float = 1.0  # YaRN multiplies the turned queries and keys by this
    whole_pairs: bool = True  # YaRN's blend starts and ends at a whole pair

    def __post_init__(self) -> None:
        if self.kind not in SCALINGS:
            raise UsageError(f"There is no scaling {self.kind!r}. {suggest(self.kind, SCALINGS)}")
        if not (self.factor > 0 and 0 < self.slow_turns <= self.fast_turns):
            raise UsageError(f"{self} needs a factor above 0, and 0 < slow_turns <= fast_turns.")
        if self.kind != "linear" and self.original_length < 1:
            raise UsageError(f"{self.kind} scaling needs the original_length.")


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
    other_eos_ids: tuple[int, ...] = ()  # which end a text too

    # Options of a decoder alone. A 0 means that the model does without.
    key_heads: int = 0  # of keys and of values, if each is shared by a group of query heads
    rotary_base: float = 10_000.0
    rotary_share: float = 1.0  # of each head's features, the first of which are turned
    rotary_scaling: RotaryScaling | None = None
    window: int = 0  # a query reads this many slots, the last of which is its own
    window_pattern: tuple[bool, ...] = (True,)  # which layers have it, repeated along the stack
    score_width: int = 0  # scores are scaled as if a head were this wide
    score_cap: float = 0.0  # a soft cap: cap * tanh(x / cap)
    logit_cap: float = 0.0
    attention_biases: bool = False  # in a layout without dense biases
    feed_forward_biases: bool = False
    experts: int = 0  # feed-forward networks in each layer
    chosen_experts: int = 0  # of those, for each token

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
        self._check_decoder_options()

    def _check_decoder_options(self) -> None:
        if self.layout.stacks != ("decoder",):
            for name in ("key_heads", "window", "score_cap", "logit_cap", "experts"):
                if getattr(self, name):
                    raise UsageError(f"{name} is an option of a GPT decoder, not of {self.family}.")
        if self.key_heads and self.heads % self.key_heads:
            raise UsageError(f"{self.heads} heads can't share {self.key_heads} key heads evenly.")
        if not min(self.experts, 1) <= self.chosen_experts <= self.experts:
            raise UsageError(f"Can't choose {self.chosen_experts} of {self.experts} experts.")
        if not self.window_pattern:
            raise UsageError("window_pattern must have at least one layer.")
        if not (0 <= self.score_cap < math.inf and 0 <= self.logit_cap < math.inf):
            raise UsageError("score_cap and logit_cap must be finite, and at least 0.")
        if self.layout.positions != "rotary":
            return
        if not (1 < self.rotary_base < math.inf and 0 < self.rotary_share <= 1):
            raise UsageError("rotary_base must be above 1, and rotary_share above 0 and at most 1.")
        if self.rotary_width % 2 or not self.rotary_width:
            raise UsageError(f"Rotary positions can't pair {self.rotary_width} features of a head.")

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
    def width_per_head(self) -> int:
        return self.attention_width // self.heads

    @property
    def key_width(self) -> int:
        """Of all heads of keys together, and of all heads of values."""
        return (self.key_heads or self.heads) * self.width_per_head

    @property
    def rotary_width(self) -> int:
        """How many features of a head are turned."""
        return int(self.width_per_head * self.rotary_share)

    @property
    def edges(self) -> list[int]:
        """The lengths at which it begins to work otherwise."""
        scaling = self.rotary_scaling.original_length if self.rotary_scaling else 0
        last_bucket = self.max_distance * (self.layout.positions == "relative_bias")
        return sorted({*self.windows, scaling, last_bucket} - {0})

    @property
    def windows(self) -> tuple[int, ...]:
        """Each layer's window, or 0 where it reads the whole past."""
        pattern = self.window_pattern
        return tuple(self.window * pattern[index % len(pattern)] for index in range(self.layers))

    def has_bias(self, role: str) -> bool:
        """Whether the dense layer with this last word in its name has one."""
        if role in ("query", "key", "value") and self.layout.query_key_value_biases:
            return True
        if role in ("query", "key", "value", "output"):
            return self.layout.dense_biases or self.attention_biases
        if role in ("up", "gate", "down"):
            return self.layout.dense_biases or self.feed_forward_biases
        if role == "task":  # GPT's classifier has none
            return self.task != "classify" or "decoder" not in self.stacks
        return self.layout.dense_biases and role != "router"

    @property
    def has_lm_head(self) -> bool:
        return self.task in ("lm", "pretraining")
