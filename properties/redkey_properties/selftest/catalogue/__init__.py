"""Planted faults and honest variations: what the suite is itself measured on."""

from collections.abc import Callable
from dataclasses import dataclass

from redkey_properties.engine.registry import import_all
from redkey_properties.subjects.base import Subject

Build = Callable[[], Subject]


@dataclass(frozen=True)
class Specimen:
    name: str
    description: str
    build: Build
    # The claim that must fail, and no claim outside its topic may; empty for an honest subject.
    breaks: str = ""
    # Further topics that this fault truly breaks too.
    also: tuple[str, ...] = ()


_SPECIMENS: dict[str, Specimen] = {}


def add(specimen: Specimen) -> None:
    if _SPECIMENS.setdefault(specimen.name, specimen) is not specimen:
        other = _SPECIMENS[specimen.name]
        raise ValueError(f"Two specimens are named {other.name}. The first: {other.description}")


def fault(breaks: str, *also: str) -> Callable[[Build], Build]:
    """Enter the decorated builder as a fault. Its docstring says what is wrong."""

    def register(build: Build) -> Build:
        add(Specimen(build.__name__, build.__doc__ or "", build, breaks, also))
        return build

    return register


def faults(breaks: str, **rows: tuple[str, Build]) -> None:
    """Enter a table of faults of one line each: by name, what is wrong and its builder."""
    for name, (description, build) in rows.items():
        add(Specimen(name, description, build, breaks))


def honest(build: Build) -> Build:
    """Enter the decorated builder as a variation that must raise no alarm."""
    return fault("")(build)


def specimens() -> list[Specimen]:
    import_all(__name__)
    return sorted(_SPECIMENS.values(), key=lambda specimen: (specimen.breaks, specimen.name))
