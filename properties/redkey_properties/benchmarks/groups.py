"""Which groups of benchmarks make up a run of `redkey bench`."""

from functools import partial
from pathlib import Path

from redkey_properties.benchmarks import sides
from redkey_properties.benchmarks.floor import floor
from redkey_properties.benchmarks.measure import Group
from redkey_properties.benchmarks.ports import diagnoses
from redkey_properties.benchmarks.start import start
from redkey_properties.benchmarks.work import Side, Sizes, calls, verdicts


def tiny_groups() -> list[Group]:
    """Offline, and over in seconds."""
    tiny = {
        family: Side("reference", f"tiny {family}", partial(sides.reference, family))
        for family in ("bert", "gpt2", "t5")
    }
    models = [partial(calls, side, Sizes.USUAL | Sizes.GROWING) for side in tiny.values()]
    floors = [partial(floor, family, side.model) for family, side in tiny.items()]
    masker = Side("reference", "masker", sides.reference_masker)
    return [
        Group("tiny models", models, seconds=0.05),
        Group("their floor", floors, seconds=0.05),
        Group("the suite", [partial(verdicts, tiny["gpt2"]), partial(verdicts, masker), diagnoses]),
    ]


def checkpoint_groups(name: str, folder: Path, peers: bool, growth: bool) -> list[Group]:
    """A checkpoint under the reference, and with `peers` transformers, beside the floor."""
    source = str(folder.resolve())
    compared = [Side("reference", name, partial(sides.reference, source))]
    if peers:
        compared.append(Side("transformers", name, partial(sides.transformers, source)))
    return [
        Group(f"{name}: floor", [partial(floor, source, name)], paired=True),
        *(group for side in compared for group in call_groups(side, growth)),
        Group(f"{name}: start", [partial(start, side) for side in compared], paired=True),
    ]


def call_groups(side: Side, growth: bool) -> list[Group]:
    title = f"{side.model}: {side.name}"
    usual = Group(title, [partial(calls, side, Sizes.USUAL)], paired=True)
    growing = Group(f"{title}, growth", [partial(calls, side, Sizes.GROWING)], seconds=0.3)
    return [usual, growing] if growth else [usual]


def verdict_group(side: Side) -> Group:
    return Group(f"{side.model}: the suite", [partial(verdicts, side)])
