"""Models and collators of transformers, as subjects."""

from redkey_properties.adapters.hf.loading import load, load_tokenizer

__all__ = ["load", "load_tokenizer"]
