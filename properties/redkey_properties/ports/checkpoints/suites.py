"""Which suite of checkpoints a port gets: the reference's, or else transformers'."""

from pathlib import Path

from redkey_properties.ports.checkpoints.checkpoint import CheckpointSuite
from redkey_properties.ports.checkpoints.reference import ReferenceSuite
from redkey_properties.subjects.port import Port


def suite_of(port: Port, seed: int = 0, thorough: bool = False) -> CheckpointSuite:
    if not port.in_reference:
        from redkey_properties.ports.checkpoints.hf.suite import suite_of_port

        return suite_of_port(port, seed, thorough)
    folder = None if port.checkpoint is None else Path(port.checkpoint)
    return ReferenceSuite(port.family, seed, thorough, port.size, folder, port.task, port.precision)
