"""Where oracles come from: the reference, and any library that an adapter adds."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from redkey_impl.weights import shapes
from redkey_properties.ports.harness.checkpoint import CheckpointSuite
from redkey_properties.ports.harness.suite import ReferenceSuite
from redkey_properties.ports.oracles.oracle import Oracle
from redkey_properties.ports.oracles.reference import ReferenceOracle
from redkey_properties.subjects.models import Model
from redkey_properties.subjects.port import Port
from redkey_spec.configs.config import Config


class Library(NamedTuple):
    # For a port of one of its families, from a seed and whether the profile is thorough.
    suite: Callable[[Port, int, bool], CheckpointSuite | None]
    # The model of this library that a subject seems to run. The caller makes sure of that.
    oracle_behind: Callable[[Model], Oracle | None]


def _reference_suite(port: Port, seed: int, thorough: bool) -> CheckpointSuite | None:
    if not port.in_reference:
        return None
    folder = None if port.checkpoint is None else Path(port.checkpoint)
    return ReferenceSuite(port.family, seed, thorough, port.size, folder, port.task, port.precision)


def _reference_behind(subject: Model) -> Oracle | None:
    config, weights = subject.config, subject.parameters or {}
    if not isinstance(config, Config) or weights.keys() != shapes(config).keys():
        return None
    return ReferenceOracle(config, lambda: weights)


LIBRARIES = {"reference": Library(_reference_suite, _reference_behind)}


def suite_of(port: Port, seed: int = 0, thorough: bool = False) -> CheckpointSuite:
    return next(filter(None, (each.suite(port, seed, thorough) for each in LIBRARIES.values())))


def oracle_behind(subject: Model) -> Oracle | None:
    return next(filter(None, (each.oracle_behind(subject) for each in LIBRARIES.values())), None)
