"""The known faults of ports, each defined once, as an alteration of the reference.

They are the diagnosis's candidates, and the catalogue plants them.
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
from redkey_properties.ports.causes.cause import CAUSES, altered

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
