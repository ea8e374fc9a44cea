"""A model's tensors, and the configuration that it declares."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from redkey_impl.checkpoints.inventory import read_config
from redkey_impl.checkpoints.names import is_buffer
from redkey_properties.engine.cases import Caller
from redkey_properties.engine.findings import Stop, skipped
from redkey_properties.engine.shapes import named_shapes
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.subjects.models import Model
from redkey_spec.configs.config import Config
from redkey_spec.configs.config_json import from_json
from redkey_spec.configs.counts import count_parts
from redkey_spec.configs.presets import preset
from redkey_spec.configs.values import Unimplemented
from redkey_spec.errors import UsageError


class CountingCaller(Caller[Model]):
    def __init__(self, trial: Trial[Model]) -> None:
        super().__init__(trial)
        try:
            self.config = _configuration(self.subject.config)
        except Unimplemented as error:
            raise Stop(skipped(f"redkey has no formula for this configuration. {error}")) from None
        listed = named_shapes(self.subject.parameters).items()
        self.tensors = {name: shape for name, shape in listed if not is_buffer(self.config, name)}

    @property
    def gives_logits(self) -> bool:
        """Without its head's weights, a model may be headless, or have a wrong head. This tells."""
        has_one = "language head" in count_parts(self.config)
        return has_one and ModelCaller(self.trial).profile.width == self.config.vocab_size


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
