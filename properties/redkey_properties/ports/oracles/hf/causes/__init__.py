"""The known faults, as changes to a model of transformers. None of them names an architecture."""

from collections.abc import Sequence

from redkey_properties.ports.faults import Cause, Fault
from redkey_properties.ports.oracles.hf.blueprint import Blueprint, Tensors
from redkey_properties.ports.oracles.hf.causes import attention, norms, settings, wiring
from redkey_properties.ports.oracles.hf.causes.cause import PartCause
from redkey_properties.ports.oracles.hf.parts import Part

_IN_PARTS = [
    each
    for module in (attention, norms, wiring)
    for each in vars(module).values()
    if isinstance(each, PartCause)
]


def of_model(blueprint: Blueprint, parts: Sequence[Part], weights: Tensors) -> list[Cause]:
    in_parts = filter(None, (each.among(parts) for each in _IN_PARTS))
    return [*settings.causes(blueprint, weights), *in_parts]


def telling_faults(parts: Sequence[Part]) -> dict[str, Fault]:
    faults = {
        "an epsilon of 0.0001": (norms.epsilon, 1e-4),
        "an attention scale that is 2% off": (attention.scale_factor, 1.02),
        "an attention scale that is 30% off": (attention.scale_factor, 0.7),
    }
    causes = {words: (each.among(parts), value) for words, (each, value) in faults.items()}
    return {words: cause(value) for words, (cause, value) in causes.items() if cause}
