"""transformers as an oracle. Importing this adds it to the libraries, and does not import torch.

- `suite` designs the checkpoints of a port, from the `family`'s tiny configuration and the
  `options` that it finds among the configuration's `fields`.
- `oracle` runs a `blueprint` with its weights, in the `arithmetic` of any precision.
- `causes` are the known faults, as changes to its settings or to its `parts`.
"""

import sys

from redkey_properties.frameworks.modules import torch_modules
from redkey_properties.ports.harness.checkpoint import CheckpointSuite
from redkey_properties.ports.harness.libraries import LIBRARIES, Library
from redkey_properties.ports.oracles.oracle import Oracle
from redkey_properties.subjects.models import Model
from redkey_properties.subjects.port import Port


def _suite(port: Port, seed: int, thorough: bool) -> CheckpointSuite | None:
    if port.in_reference:
        return None
    from redkey_properties.ports.hf.suite import suite_of_port

    return suite_of_port(port, seed, thorough)


def _oracle_behind(subject: Model) -> Oracle | None:
    if "transformers" not in sys.modules:
        return None
    held = (module for outer in torch_modules(subject.forward) for module in outer.modules())
    pretrained = sys.modules["transformers"].PreTrainedModel
    if (model := next((module for module in held if isinstance(module, pretrained)), None)) is None:
        return None
    from redkey_properties.ports.hf.oracle import TransformersOracle

    try:
        return TransformersOracle.like(model).tried()
    except Exception:  # it is not what its configuration builds: it was quantised or pruned, say
        return None


LIBRARIES["transformers"] = Library(_suite, _oracle_behind)
