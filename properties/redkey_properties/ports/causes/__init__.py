"""The known mistakes of ports, each defined once, with its body for the reference.

They make up the `table` that a diagnosis searches, and the catalogue plants them.
"""

from redkey_properties.ports.causes import (
    attention,
    caps,
    norms,
    positions,
    rotary,
    routing,
    windows,
    wiring,
)
from redkey_properties.ports.causes.altering import altered
from redkey_properties.ports.causes.table import CAUSES

__all__ = [
    "CAUSES",
    "altered",
    "attention",
    "caps",
    "norms",
    "positions",
    "rotary",
    "routing",
    "windows",
    "wiring",
]
