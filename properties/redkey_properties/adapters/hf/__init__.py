"""Models and collators of transformers, as subjects."""

from redkey_properties.adapters.hf.loading import load

__all__ = ["load"]
