"""An implementation that loads checkpoints, as a subject."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

from redkey_spec.configs.config import Config
from redkey_spec.configs.config_json import from_json
from redkey_spec.configs.counts import count
from redkey_spec.configs.presets import FAMILIES, preset, tiny
from redkey_spec.precision import PRECISIONS
from redkey_spec.subjects.base import Call, Function, Subject

LARGEST = 1_000_000_000  # parameters of a checkpoint that redkey designs


@dataclass(frozen=True, eq=False)
class Port(Subject):
    """`load(folder) -> forward`, where the folder is a Hugging Face checkpoint that redkey wrote.

    `forward(ids)` or `forward(source, target)` returns logits or final hidden states.
    """

    load: Function
    _: KW_ONLY
    family: str
    precision: str | None = None
    # A port of one size names it: a preset, a `Config`, or the contents of a config.json.
    config: str | Config | Mapping[str, Any] | None = None
    # A port of one checkpoint names its folder, and is handed nothing else.
    checkpoint: str | PathLike[str] | None = None

    CALLS: ClassVar = {"load": Call(("folder",))}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_choice("family", FAMILIES)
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
            reserved = {size.token(i) for i in (*self.special_ids, size.pad_id or 0)} - {None}
            self.require(
                size.vocab_size - len(reserved) >= 2,
                "config leaves fewer than 2 ids for ordinary tokens. Raise its vocabulary's size.",
            )

    @property
    def size(self) -> Config | None:
        """The one configuration that this port takes, if it names one."""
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
