"""Which scenes to try. Friendly inputs hide faults, so these are chosen to be unfriendly."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle

from hypothesis import strategies as st

from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Scene


@dataclass(frozen=True)
class Plan:
    """The scenes that a claim is about, and how much it may spend on them."""

    paddings: tuple[str, ...] = ("none",)
    shortest: int = 1
    up_to: int | None = None  # a bound on the length, below max_length
    min_rows: int = 1
    max_rows: int = 256
    prefixes: tuple[bool, ...] = (False,)  # with a two-way prefix, without, or both
    # Whether a prefix counts the padding on its left is a convention, which most claims avoid.
    prefix_paddings: tuple[str, ...] = ("none", "right")
    packings: tuple[bool, ...] = (False,)
    shares: float = 1
    longest: bool = False  # whether the longest row is tried whatever it costs
    first: tuple[Scene, ...] = ()  # where a gross fault is cheapest to find and to shrink
    besides: tuple[Scene, ...] = ()  # further scenes that are tried whatever they cost

    def allows(self, rig: Rig, scene: Scene) -> bool:
        padded_length = (
            scene.source if rig.names("source_keep") and rig.has_source else scene.length
        )
        return (
            self.shortest <= scene.length <= min(self.up_to or scene.length, rig.model.max_length)
            and rig.has_source <= scene.source <= rig.model.max_length * rig.has_source
            and self.min_rows <= scene.rows <= self.max_rows
            and scene.rows * scene.length <= rig.budget.tokens
            and scene.padding in self.paddings
            and (scene.padding == "none" or padded_length > 1)
            and (scene.prefix > 0) in self.prefixes
            and (not scene.prefix or scene.padding in self.prefix_paddings)
            and (scene.padding == "none" or scene.prefix < scene.length)
            and (scene.documents > 1) in self.packings
            and max(scene.prefix, scene.documents) <= scene.length
        )


def optional_arguments(rig: Rig) -> tuple[str, ...]:
    """The arguments with a default in any of the model's functions."""
    named = (item for extras in rig.model.extras.values() for item in extras.items())
    return tuple(sorted({name for name, needed in named if not needed}))


def _paths(rig: Rig, plan: Plan) -> list[Scene]:
    """One scene for each way through the model's code, the most different first."""
    every = optional_arguments(rig)
    paths = [Scene(0, padding=padding) for padding in plan.paddings]
    paths += [replace(path, optional=every) for path in paths]
    paths += [replace(paths[0], optional=(name,)) for name in every]
    plain = paths if False in plan.prefixes and False in plan.packings else []
    suited = [path for path in paths if path.padding in plan.prefix_paddings][:3]
    prefixed = [replace(path, prefix=1) for path in suited if True in plan.prefixes]
    packed = [replace(path, documents=2) for path in paths[:6] if True in plan.packings]
    return list(dict.fromkeys([*plain[:2], *prefixed[:1], *packed[:1], *plain, *prefixed, *packed]))


def _sized(rig: Rig, plan: Plan, path: Scene, length: int, rows: int, turn: int) -> Scene:
    length, rows = max(length, plan.shortest), max(rows, plan.min_rows)
    if rig.model.arrays == "jax":  # it compiles for each new shape, so it gets few
        length = next((size for size in (1, 4, 8, 67) if size >= length), rig.budget.longest)
        rows = 4 if rows > 1 else 1
    length = min(length, rig.budget.longest, plan.up_to or length)
    # Source and target are by turns unequal either way, and equal.
    source = (length + 2, length, max(length - 2, 2))[turn % 3]
    return replace(
        path,
        length=length,
        rows=min(rows, plan.max_rows),
        source=min(source, rig.budget.longest) * rig.has_source,
        prefix=path.prefix and max(2, length * (1 + turn % 3) // 4),
        documents=1
        if path.documents == 1
        else max(2, (2, min(length, 3), length * 2 // 3)[turn % 3]),
        layout=turn,
    )


def short_scenes(rig: Rig, plan: Plan) -> Iterator[Scene]:
    """Every path at a few telling shapes, and then every short length."""
    paths = _paths(rig, plan)
    shapes = [(5, 3), (4, 4), (3, 1), (1, 1), (2, 2), (8, 2), (1, 3)]  # (length, rows)
    # Each pass visits every path and every shape; later passes pair them differently.
    span = max(len(paths), len(shapes))
    for shift in range(len(shapes)):
        for turn in range(span):
            length, rows = shapes[(turn + shift) % len(shapes)]
            yield _sized(rig, plan, paths[turn % len(paths)], length, rows, turn + shift // 2)
        for length, path in zip(range(6 + shift, 41, len(shapes)), cycle(paths[shift:] or paths)):
            yield _sized(rig, plan, path, length, 1 + length % 3, length)


def long_scenes(rig: Rig, plan: Plan) -> Iterator[Scene]:
    """Lengths just past a power of two, where kernels have a ragged tail, and the longest."""
    paths = _paths(rig, plan)
    lengths = [131, 67, 259, 35, 515, 128, 19, 1027]
    for shift in range(len(paths)):
        for turn, length in enumerate(lengths):
            path = paths[(turn + shift) % len(paths)]
            yield _sized(rig, plan, path, length, 1 + (path.padding != "none"), turn + shift)


def longest_scenes(rig: Rig, plan: Plan) -> Iterator[Scene]:
    for path in _paths(rig, plan):
        yield _sized(rig, plan, path, rig.budget.longest, 1, turn=1)


def wide_scenes(rig: Rig, padding: str = "none") -> tuple[Scene, ...]:
    """Short rows in batches just past a power of two, as wide as can be afforded."""
    length = 2 if padding == "none" else 5  # so that masks differ, and leave a token to step to
    wide = (replace(rig.small_scene(length, n), padding=padding, fewest=2) for n in (9, 33, 129))
    return tuple(scene for scene in wide if rig.cost(scene) < rig.budget.share / 4)[-2:]


def any_scene(rig: Rig, plan: Plan) -> st.SearchStrategy[Scene]:
    longest = min(rig.budget.longest, 24)

    def build(path: Scene, length: int, rows: int, source: int, layout: int) -> Scene:
        scene = _sized(rig, plan, path, length, rows, layout)
        return replace(scene, source=source * rig.has_source)

    return st.builds(
        build,
        st.sampled_from(_paths(rig, plan)),
        st.integers(1, longest),
        st.integers(1, 6),
        st.integers(1, longest),
        st.integers(0, 2**16),
    )


def aimed_slots(rig: Rig, scene: Scene, first: int, last: int) -> list[int]:
    """The slots from `first` to `last`: the ends, then block edges, then the rest at random."""
    edges = [2**power + step for step in (0, 1, -1) for power in range(last.bit_length(), 1, -1)]
    edges += range(last // 32 * 32, 0, -32)
    rest = rig.generator(2, scene.layout).permutation(last + 1).tolist()
    return [slot for slot in dict.fromkeys([last, first, *edges, *rest]) if first <= slot <= last]
