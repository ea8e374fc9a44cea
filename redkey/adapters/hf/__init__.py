"""Models and collators of transformers, as subjects."""

from redkey.adapters.hf.loading import load

__all__ = ["load"]
