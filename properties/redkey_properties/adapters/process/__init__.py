"""Programs in any language, as subjects."""

from redkey_properties.adapters.process.subject import from_process, stop

__all__ = ["from_process", "stop"]
