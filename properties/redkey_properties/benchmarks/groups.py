"""Which groups of benchmarks make up a run of `redkey bench`."""

from functools import partial
from pathlib import Path

from redkey_properties.benchmarks import sides
from redkey_properties.benchmarks.floor import floor
from redkey_properties.benchmarks.start import start
from redkey_properties.benchmarks.work import Group, Side, Sizes, calls, verdicts
from redkey_properties.reference.objectives import masker
from redkey_properties.reference.operations import reference_norm
from redkey_properties.reference.samplers import reference_sampler
from redkey_properties.reference.texts import reference_texts
from redkey_properties.selftest.catalogue import ports
from redkey_properties.selftest.catalogue.attention.kernel import Kernel
from redkey_properties.subjects.attention import Attention


def tiny_groups() -> list[Group]:
    """Offline, and over in seconds."""
    tiny = {
        family: Side("reference", f"tiny {family}", partial(sides.reference, family))
        for family in ("bert", "gpt2", "t5")
    }
    models = [partial(calls, side, Sizes.USUAL | Sizes.GROWING) for side in tiny.values()]
    floors = [partial(floor, family, side.model) for family, side in tiny.items()]
    checked = [
        tiny["gpt2"],
        Side("reference", "masker", masker),
        Side("reference", "attention, with every feature", _tiled_attention),
        Side("reference", "operation, with gradients", reference_norm),
        Side("reference", "sampler", reference_sampler),
        Side("reference", "texts", reference_texts),
        Side("reference", "tiny bert port, named", ports.port_with_tanh_gelu),
        Side("reference", "tiny llama port, named", ports.port_with_tiled_key_heads),
        # The worst case: every single cause and pair is tried, in vain.
        Side("reference", "tiny t5 port, unexplained", ports.port_with_capped_scores),
    ]
    return [
        Group("tiny models", models, seconds=0.05),
        Group("their floor", floors, seconds=0.05),
        Group("the suite", [partial(verdicts, side) for side in checked]),
    ]


def _tiled_attention() -> Attention:
    return Kernel(window=100, softcap=30.0).subject(max_length=None)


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


def verdict_group(side: Side, alone: bool = False) -> Group:
    return Group(f"{side.model}: the suite", [partial(verdicts, side, alone)])
