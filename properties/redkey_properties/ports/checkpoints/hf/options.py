"""The options of an architecture: the settings that turn out to move its outputs."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, reduce
from itertools import islice
from operator import getitem
from typing import Any

import numpy as np
import torch

from redkey_impl.arrays import Array
from redkey_properties.adapters.hf.shrink import LENGTH
from redkey_properties.ports.checkpoints.checkpoint import DesignedCheckpoint, InputShape
from redkey_properties.ports.oracles.hf.blueprint import (
    Blueprint,
    SameAs,
    Setting,
    Tensors,
    filled,
    shapes_of,
    stored,
)
from redkey_properties.ports.oracles.hf.fields import OF_TRAINING, Field, fields_of, other_values
from redkey_properties.ports.oracles.hf.oracle import TransformersOracle
from redkey_properties.ports.oracles.oracle import LARGE, gap

Changes = tuple[Setting, ...]

SHAPE = InputShape(40, 40)  # longer than the windows and chunks of a tiny model, even doubled
_MOST_SCALINGS = 3  # so longrope is tried where another kind is refused, or is the default
_ORIGINAL = "original_max_position_embeddings"
# Less than half of SHAPE, so that each row is past it, with its padding or without.
_EARLY_SWITCH = 16
_MOVED = 3e-5  # summing in another order moves float32 outputs less than this
# Published checkpoints differ in these, wherever the family has them, and in its real numbers.
_VARIED = re.compile(
    r"sliding_window|num_(attention|key_value)_heads|head_dim|num_experts_per_tok|local_attention"
)
# What a family's best-known checkpoints have, though its default configuration does not.
_PUBLISHED = {
    "phi3": ("rope_type", "longrope"),
    **dict.fromkeys(("gemma3", "gemma3_text"), ("rope_type", "linear")),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), ("rope_type", "yarn")),
    "qwen3_moe": ("norm_topk_prob", True),
    "granite": ("tie_word_embeddings", True),
}


@dataclass(frozen=True)
class FoundOption:
    changes: Changes  # the option first, and then any that it needs
    undone: Setting  # what ignoring it amounts to
    rare: bool = True
    about: str = ""  # if its changes are too many to list


def with_changes(
    blueprint: Blueprint, changes: Changes, kept: Tensors, seed: int
) -> TransformersOracle:
    """It has the `kept` weights that still fit."""
    blueprint = blueprint.changed(changes)
    model = blueprint.empty()
    if shapes_of(stored(model)).items() <= shapes_of(kept).items():
        return TransformersOracle(blueprint, filled(model, kept), LENGTH)
    return TransformersOracle(blueprint, blueprint.designed(seed, kept), LENGTH)


@cache
def options_of(blueprint: Blueprint, block: int) -> list[FoundOption]:
    """They are the same under every seed."""
    trial, fields = _Trial(blueprint, block), fields_of(blueprint)
    values = {field: other_values(field, blueprint.model_class, block) for field in fields}
    fields = [field for field in fields if values[field]]
    # These seldom matter here, so they are tried all at once.
    training = [field for field in fields if OF_TRAINING.search(field.key)]
    if trial.is_inert(tuple(Setting(field.path, values[field][0]) for field in training)):
        fields = [field for field in fields if field not in training]

    found: list[FoundOption] = []
    inert: dict[Setting, Field] = {}
    for field in fields:
        settings = [Setting(field.path, value) for value in values[field]]
        if moving := next((each for each in settings if trial.moves((each,))), None):
            found.append(FoundOption((moving,), field.as_it_is, rare=_is_rare(field)))
        elif taken := next((each for each in settings if trial.is_inert((each,))), None):
            inert[taken] = field
    scalings = (option for option in _rotary_scalings(trial) if trial.moves(option.changes))
    found += [*_dependent(trial, found, inert), *islice(scalings, _MOST_SCALINGS)]
    found += [*_past_longropes_switch(trial, found), *_nulls(trial, fields)]
    published = _PUBLISHED.get(blueprint.config_class.model_type)

    def is_published(option: FoundOption) -> bool:
        return any((path.rpartition(".")[2], value) == published for path, value in option.changes)

    return [replace(option, rare=False) if is_published(option) else option for option in found]


def _is_rare(field: Field) -> bool:
    has_it = type(field.value) is int and field.value > 0 and field.stated
    return not (field.is_real or (has_it and _VARIED.fullmatch(field.key)))


def _nulls(trial: "_Trial", fields: Sequence[Field]) -> Iterator[FoundOption]:
    """Null does without a cap or a window, where a key that is left out has the default one."""
    for field in fields:
        is_limit = field.is_real or "window" in field.key
        may_be_null = "None" in field.annotation and None not in (field.value, field.default)
        if is_limit and may_be_null and trial.moves(null := (Setting(field.path, None),)):
            yield FoundOption(null, field.as_it_is)


@cache
def default_sizes(blueprint: Blueprint, block: int) -> Changes:
    """Whole numbers back at their defaults, as far as the model stays small and still runs."""
    trial, changes = _Trial(blueprint, block), Changes()
    for field in fields_of(blueprint):
        if type(field.value) is type(field.default) is int and field.value != field.default:
            more = (*changes, Setting(field.path, field.default))
            with suppress(Exception), torch.device("meta"):  # each class refuses in its own way
                if blueprint.changed(more).empty().num_parameters() > LARGE:
                    continue
            changes = changes if trial.outputs(more) is None else more
    return changes


def _dependent(
    trial: "_Trial", found: Sequence[FoundOption], inert: dict[Setting, Field]
) -> Iterator[FoundOption]:
    """Those that matter only once a switch is set, as a window does with `use_sliding_window`."""
    settings = [*inert, *(option.changes[0] for option in found)]
    for switch in (each for each in settings if isinstance(each.value, bool | str | tuple)):
        given: Changes = (switch,)
        while trial.moves((*given, *(rest := [s for s in inert if s not in given])), *given):
            for each in list(rest):
                fewer = [other for other in rest if other != each]
                rest = fewer if trial.moves((*given, *fewer), *given) else rest
            given = (switch, *rest) if len(given) == 1 and switch in inert else (*rest, *given)
            yield FoundOption(given, inert[given[0]].as_it_is)
            for each in rest:
                del inert[each]


def _rotary_scalings(trial: "_Trial") -> Iterator[FoundOption]:
    """Each kind needs keys that a configuration without it does not have."""
    kinds = [field for field in fields_of(trial.base.blueprint) if field.key == "rope_type"]
    if not kinds:
        return
    # Where layers differ, it is those that read the whole row that are scaled.
    field = next((field for field in kinds if "full" in field.path), kinds[0])
    tables = (getattr(site.module, "inv_freq", None) for site in trial.base.sites)
    pairs = next((len(table) for table in tables if table is not None), 0)
    stretched = {"factor": 4.0, _ORIGINAL: 64}
    short, long = (tuple(1 + step * pair for pair in range(pairs)) for step in (0.25, 0.5))
    scalings: dict[str, Mapping[str, Any]] = {
        "linear": {"factor": 4.0},
        "llama3": stretched | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
        "yarn": stretched,
        "longrope": stretched | {"short_factor": short, "long_factor": long},
    }
    owner = field.path.removesuffix(field.key)
    for kind, keys in scalings.items():
        if kind != field.value:
            needed = (Setting(owner + key, value) for key, value in keys.items())
            yield FoundOption((Setting(field.path, kind), *needed), field.as_it_is)


def _past_longropes_switch(trial: "_Trial", found: Sequence[FoundOption]) -> Iterator[FoundOption]:
    """LongRoPE takes `long_factor` only for a row that is longer than its original length."""
    blueprint = trial.base.blueprint
    own = [(field.as_it_is,) for field in fields_of(blueprint)]
    for changes in (*own, *(option.changes for option in found)):
        path, kind = changes[0]
        if not path.endswith("rope_type") or kind != "longrope":
            continue
        owner = path.removesuffix("rope_type")
        settings = json.loads(blueprint.changed(changes).text)
        short = reduce(getitem, f"{owner}short_factor".split("."), settings)
        long = Setting(f"{owner}long_factor", tuple(factor * 4.0 for factor in short))
        undone = Setting(long.path, SameAs("short_factor"))
        # Phi-3 states that length beside its rotary parameters too, and that one counts.
        outer = owner.partition("rope_parameters")[0]
        beside = reduce(getitem, outer.split(".")[:-1], settings)
        places = [owner, outer] if _ORIGINAL in beside else [owner]
        needed = [each for each in changes if each.path != long.path]
        needed += [Setting(place + _ORIGINAL, _EARLY_SWITCH) for place in places]
        if trial.moves((long, *needed), *needed, undone):
            about = f"longrope's `long_factor`, on rows past `{_ORIGINAL}`"
            yield FoundOption((long, *needed), undone, about=about)


class _Trial:
    """One model's outputs under changes to its settings."""

    def __init__(self, blueprint: Blueprint, block: int) -> None:
        self.base, self.block = TransformersOracle(blueprint, blueprint.designed(0), LENGTH), block
        self.logits = bool(self.base.outline.head_width)
        inputs = DesignedCheckpoint("", "", self.base, 0, SHAPE).inputs(self.base.outline.arguments)
        self.inputs = {name: rows[[0, -1]] for name, rows in inputs.items()}  # the last is padded
        self.weights = self.base.weights  # a new one is drawn once, or it would move the outputs
        self.outputs = cache(self._outputs)

    def moves(self, changes: Changes, *others: Setting) -> bool:
        """Whether its outputs differ from those under the other settings."""
        after, before = self.outputs(changes), self.outputs(others)
        if after is None or before is None:
            return False
        return after.shape != before.shape or gap(before, after) > _MOVED

    def is_inert(self, changes: Changes) -> bool:
        return self.outputs(changes) is not None and not self.moves(changes)

    def _outputs(self, changes: Changes) -> Array | None:
        """None if the result is no model that a port could be given."""
        try:
            oracle = with_changes(self.base.blueprint, changes, self.weights, seed=0)
            self.weights = {**oracle.weights, **self.weights}
            outputs = oracle.outputs(self.inputs, self.logits, precision="float32")
            if self.base.blueprint.survives_saving and not oracle.blueprint.survives_saving:
                return None
        except Exception:  # each architecture refuses in its own way
            return None
        fits = self._odd_widths(oracle) <= self._odd_widths(self.base)
        return outputs if fits and np.isfinite(outputs).all() else None

    def _odd_widths(self, oracle: TransformersOracle) -> set[str]:
        """The matrices that a block format would refuse."""
        matrices = {name: weight for name, weight in oracle.weights.items() if weight.dim() == 2}
        return {name for name, matrix in matrices.items() if matrix.shape[1] % self.block}
