"""The bodies by which the table's causes alter transformers. None names an architecture."""

from collections.abc import Sequence

from redkey_properties.ports.causes.table import Fault, ModelCause
from redkey_properties.ports.oracles.hf.blueprint import Blueprint, Tensors
from redkey_properties.ports.oracles.hf.causes import attention, norms, settings, wiring
from redkey_properties.ports.oracles.hf.causes.body import TorchBody
from redkey_properties.ports.oracles.hf.sites import Site

_BODIES = [
    each
    for module in (attention, norms, wiring)
    for each in vars(module).values()
    if isinstance(each, TorchBody)
]


def of_model(blueprint: Blueprint, sites: Sequence[Site], weights: Tensors) -> list[ModelCause]:
    in_sites = filter(None, (each.among(sites) for each in _BODIES))
    return [*settings.causes(blueprint, weights), *in_sites]


def telling_faults(sites: Sequence[Site]) -> dict[str, Fault]:
    faults = {
        "an epsilon of 0.0001": (norms.epsilon, 1e-4),
        "an attention scale that is 2% off": (attention.scale_factor, 1.02),
        "an attention scale that is 30% off": (attention.scale_factor, 0.7),
    }
    causes = {words: (each.among(sites), value) for words, (each, value) in faults.items()}
    return {words: cause(value) for words, (cause, value) in causes.items() if cause}
