"""The oracle of a model that is the reference's, or transformers'."""

import sys

from redkey_impl.weights import shapes
from redkey_properties.frameworks.modules import torch_modules
from redkey_properties.ports.oracles.oracle import Oracle
from redkey_properties.ports.oracles.reference import ReferenceOracle
from redkey_properties.subjects.models import Model
from redkey_spec.configs.config import Config


def oracle_behind(subject: Model) -> Oracle | None:
    """The model that a subject seems to run. The caller makes sure of that."""
    return _of_the_reference(subject) or _of_transformers(subject)


def has_the_references_weights(subject: Model) -> bool:
    config, weights = subject.config, subject.parameters or {}
    return isinstance(config, Config) and weights.keys() == shapes(config).keys()


def _of_the_reference(subject: Model) -> Oracle | None:
    config, weights = subject.config, subject.parameters or {}
    return ReferenceOracle(config, lambda: weights) if has_the_references_weights(subject) else None


def _of_transformers(subject: Model) -> Oracle | None:
    if "transformers" not in sys.modules:
        return None
    held = (module for outer in torch_modules(subject.forward) for module in outer.modules())
    pretrained = sys.modules["transformers"].PreTrainedModel
    if (model := next((module for module in held if isinstance(module, pretrained)), None)) is None:
        return None
    from redkey_properties.ports.oracles.hf.oracle import TransformersOracle

    try:
        return TransformersOracle.like(model).tried()
    except Exception:  # it is not what its configuration builds: it was quantised or pruned, say
        return None
