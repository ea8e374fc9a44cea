"""The devices of a subject, with those of the subjects that it holds, such as its original."""

from collections.abc import Iterator

from redkey_properties.frameworks import devices
from redkey_properties.frameworks.modules import torch_modules
from redkey_properties.subjects.base import Subject


def devices_of(subject: Subject) -> tuple[str, ...]:
    """For the run's record."""
    found = (owner.device_for(function) for owner, function in _functions(subject))
    return tuple(dict.fromkeys(map(devices.described, filter(None, found))))


def bring_to_device(subject: Subject) -> None:
    """One process may have loaded several checkpoints, and its accelerator gets one at a time."""
    if devices.is_occupied():
        functions = (getattr(owner, function) for owner, function in _functions(subject))
        devices.take_turn({module for each in functions for module in torch_modules(each)})


def _functions(subject: Subject) -> Iterator[tuple[Subject, str]]:
    yield from ((subject, function) for function in subject.extras)
    for held in vars(subject).values():
        if isinstance(held, Subject):
            yield from _functions(held)
