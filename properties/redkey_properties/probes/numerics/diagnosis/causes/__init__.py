"""The known faults of ports, each defined once, as an alteration of the reference.

They are the diagnosis's candidates, and the catalogue plants them.
"""

from redkey_properties.probes.numerics.diagnosis.causes import attention, norms, positions, wiring
from redkey_properties.probes.numerics.diagnosis.causes.cause import CAUSES, Cause, Suspect, altered

__all__ = ["CAUSES", "Cause", "Suspect", "altered", "attention", "norms", "positions", "wiring"]
