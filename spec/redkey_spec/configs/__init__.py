"""What a model is made of: its configuration, the published ones, and config.json."""

from redkey_spec.configs.config import Config, RotaryScaling
from redkey_spec.configs.presets import PRESETS, preset, tiny

__all__ = ["PRESETS", "Config", "RotaryScaling", "preset", "tiny"]
