"""GGUF files, run by llama.cpp, as subjects."""

from redkey_properties.adapters.gguf_file.subject import from_gguf

__all__ = ["from_gguf"]
