"""An implementation that loads checkpoints, as a subject."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

from redkey_properties.frameworks import import_optional
from redkey_properties.subjects.base import Call, Function, Subject
from redkey_spec.configs.config import Config
from redkey_spec.configs.config_json import from_json
from redkey_spec.configs.counts import count
from redkey_spec.configs.dialects import DIALECTS
from redkey_spec.configs.presets import FAMILIES, preset, tiny
from redkey_spec.precision import PRECISIONS

LARGEST = 1_000_000_000  # parameters of a checkpoint that redkey designs
LABELS = tuple(f"LABEL_{index}" for index in range(7))
# The heads of designed checkpoints. A score is a classifier's with one label, as a reward model's.
TASKS = ("lm", "classify", "score", "tag", "answer")


@dataclass(frozen=True, eq=False)
class Port(Subject):
    """`load(folder) -> forward`, where the folder is a Hugging Face checkpoint that redkey wrote.

    `forward(ids)` or `forward(source, target)` returns logits or final hidden states.
    The family is one of the reference's, or any other `model_type` of transformers.
    """

    load: Function
    _: KW_ONLY
    family: str
    precision: str | None = None
    # A port of one size names it: a preset, a `Config`, or the contents of a config.json.
    config: str | Config | Mapping[str, Any] | None = None
    # A port of one checkpoint names its folder, and is handed nothing else.
    checkpoint: str | PathLike[str] | None = None
    task: str = "lm"  # one of TASKS
    fixed_start: bool = False  # its decoder begins with the start token, whatever it is given

    CALLS: ClassVar = {"load": Call(("folder",))}

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_family()
        self.require_choice("task", TASKS)
        if self.in_reference:
            two_stacks = len(tiny(self.family).stacks) == 2
            self.require(two_stacks or not self.fixed_start, "fixed_start is an encoder-decoder's.")
            self.require(
                not two_stacks or self.task == "lm", f"the reference's {self.family} has no labels."
            )
            answers = "answer" in DIALECTS[tiny(self.family).family].architectures
            self.require(
                answers or self.task != "answer", f"the reference's {self.family} has no spans."
            )
        if self.precision is not None:
            self.require_choice("precision", PRECISIONS)
        self.require(
            self.config is None or self.checkpoint is None,
            "a checkpoint has its own configuration. Give config or checkpoint, not both.",
        )
        if self.checkpoint is not None:
            self.require(
                isinstance(self.checkpoint, str | PathLike)
                and (Path(self.checkpoint) / "config.json").is_file(),
                f"checkpoint must be a folder with a config.json, not {self.checkpoint!r}.",
            )
        if size := self.size:
            self.require(
                size.family == tiny(self.family).family,
                f"family is {self.family!r}, but config is of a {size.family} model.",
            )
            self.require(
                count(size) <= LARGEST,
                f"config has {count(size):,} parameters; the limit is {LARGEST:,}. "
                "Build the port at a smaller size, and name that.",
            )
            self.require(
                size.vocab_size != size.width,
                "config's vocabulary and width are equal, so logits look like hidden states. "
                "Change one of them.",
            )
            self.require(size.max_length >= 2, "config must have at least 2 positions.")
            ids = size.pad_id or 0, size.eos_id, size.start_id
            reserved = {size.token(i) for i in (*self.special_ids, *ids)} - {None}
            self.require(
                size.vocab_size - len(reserved) >= 2,
                "config leaves fewer than 2 ids for ordinary tokens. Raise its vocabulary's size.",
            )

    def _require_family(self) -> None:
        """A near name is never offered: UMT5's weights load as T5's, and give other numbers."""
        self.require(isinstance(self.family, str), f"family must be text, not {self.family!r}.")
        if self.in_reference:
            return
        unknown = f"there is no family {self.family!r}. The reference has: {', '.join(FAMILIES)}."
        self.require(
            find_spec("transformers") is not None,
            f'{unknown} For any other model_type, run in a clone of redkey: pip install ".[hf]"',
        )
        transformers = import_optional("transformers", "hf")
        self.require(
            self.family in transformers.CONFIG_MAPPING,
            f"{unknown} Any other must be the model_type of the checkpoint's config.json, "
            f"and transformers {transformers.__version__} must have it.",
        )
        self.require(
            self.config is None or isinstance(self.config, Mapping),
            f"config must be the contents of a config.json, not {self.config!r:.60}.",
        )

    @property
    def in_reference(self) -> bool:
        """Whether its oracle is the reference, and not transformers."""
        return self.family in FAMILIES

    @property
    def size(self) -> Config | None:
        """The one configuration of the reference that this port takes, if it names one."""
        size = self._named_size() if self.in_reference else None
        return size and with_task(size, self.task)

    def _named_size(self) -> Config | None:
        if isinstance(self.config, str):
            usual = tiny(self.family)  # a preset may be a body alone, and the port wants a head
            return replace(preset(self.config), task=usual.task, pooler=usual.pooler)
        if isinstance(self.config, Mapping):
            return from_json(self.config)
        self.require(
            self.config is None or isinstance(self.config, Config),
            f"config must be a preset's name or a configuration, not {self.config!r:.60}.",
        )
        return self.config


def with_task(config: Config, task: str) -> Config:
    """With a head for labels in place of its own, unless the task is "lm"."""
    if task in ("lm", config.task):
        return config
    labels = {"score": LABELS[:1], "answer": ()}.get(task, LABELS)
    task = "classify" if task == "score" else task
    pooler = task == "classify" and "encoder" in config.stacks
    pad_id = config.pad_id or 0  # by which a decoder's classifier finds the last real token
    return replace(config, task=task, labels=labels, pooler=pooler, pad_id=pad_id)
