"""A model's real tensors, held against the count that its configuration implies."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from redkey_impl.checkpoints.inventory import read_config
from redkey_impl.checkpoints.names import is_buffer
from redkey_properties.engine.findings import (
    Finding,
    failed,
    inconclusive,
    passed,
    skipped,
    variant,
)
from redkey_properties.engine.registry import declared, probe
from redkey_properties.engine.shapes import named_shapes
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.parameters.explain import explain, unmatched_tensors
from redkey_properties.parameters.quantised import beyond_quantising
from redkey_properties.subjects.models import Model
from redkey_spec.claims import parameters
from redkey_spec.configs.config import Config
from redkey_spec.configs.config_json import from_json
from redkey_spec.configs.counts import count, count_parts
from redkey_spec.configs.presets import preset
from redkey_spec.configs.values import Unimplemented
from redkey_spec.errors import UsageError
from redkey_spec.evidence import Parts


@probe(parameters.count, Model, needs=declared("parameters", "config"))
def count_is_as_configured(trial: Trial[Model]) -> Finding:
    subject = trial.subject
    try:
        config = _configuration(subject.config)
    except Unimplemented as error:
        return skipped(f"redkey has no formula for this configuration. {error}")
    tensors = named_shapes(subject.parameters)
    tensors = {name: shape for name, shape in tensors.items() if not is_buffer(config, name)}
    total, expected = sum(map(math.prod, tensors.values())), count_parts(config)
    if parameters.count(tensors.values(), config):
        return passed(f"{total:,} parameters in {len(tensors):,} tensors.", Parts(expected))

    gap = total - count(config)
    # Without its head's weights, a model may be headless, or have a wrong head. Its output tells.
    gives_logits = (
        "language head" in expected and ModelCaller(trial).profile.width == config.vocab_size
    )
    found = explain(config, tensors, gives_logits)
    difference = f"{abs(gap):,} {'more' if gap > 0 else 'fewer'}"
    message = f"{difference}: {found.words}." if found.words else f"{difference} than configured."
    message += f" It has {total:,} parameters, not {count(config):,}."
    parts = Parts(expected, found.parts)
    if found.variant:
        return variant(found.variant, message, parts)
    if (subject.precision or "").startswith("int"):
        if objection := beyond_quantising(config, tensors):
            return failed(message, parts, notes=[f"Quantising does not explain it: {objection}."])
        return inconclusive(f"{message} But quantising may hide matrices, and add scales.", parts)
    return failed(message, parts, notes=unmatched_tensors(found.nearest, tensors))


def _configuration(given: Any) -> Config:
    if isinstance(given, Config):
        return given
    if isinstance(given, Path) or (isinstance(given, str) and given.endswith(".json")):
        return read_config(Path(given, "config.json") if Path(given).is_dir() else Path(given))
    if isinstance(given, str):
        return preset(given)
    settings = given.to_dict() if hasattr(given, "to_dict") else given
    if not isinstance(settings, Mapping):
        raise Unimplemented("Give `config=` a preset's name, or the dict of a config.json.")
    try:
        return from_json(settings)
    except UsageError as error:  # it built a model somewhere, so it only goes beyond ours
        raise Unimplemented(str(error)) from None
