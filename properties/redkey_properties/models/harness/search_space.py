"""Which cases to try: edge cases that are planned, and any others for Hypothesis to draw."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle

from hypothesis import strategies as st

from redkey_properties.models.harness.cases import ModelCase, Stream
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_spec.claims import batch, padding
from redkey_spec.results import Verdict


@dataclass(frozen=True)
class SearchSpace:
    """The cases that a claim is about, and how much it may spend on them."""

    paddings: tuple[str, ...] = ("none",)
    shortest: int = 1
    up_to: int | None = None  # a bound on the length, below max_length
    min_rows: int = 1
    max_rows: int = 256
    prefixes: tuple[bool, ...] = (False,)  # with a two-way prefix, without, or both
    # Whether a prefix counts the padding on its left is a convention, which most claims avoid.
    prefix_paddings: tuple[str, ...] = ("none", "right")
    packings: tuple[bool, ...] = (False,)
    budget_weight: float = 1  # in shares of the budget
    try_longest: bool = False  # whether the longest row is tried whatever it costs
    try_first: tuple[ModelCase, ...] = ()  # where a gross fault is cheapest to find and to shrink
    always_try: tuple[ModelCase, ...] = ()  # further cases that are tried whatever they cost

    def allows(self, runner: ModelCaller, case: ModelCase) -> bool:
        pads_source = runner.has_source and runner.accepts("source_keep")
        padded_length = case.source if pads_source else case.length
        return (
            self.shortest <= case.length <= min(self.up_to or case.length, runner.model.max_length)
            and runner.has_source <= case.source <= runner.model.max_length * runner.has_source
            and self.min_rows <= case.rows <= self.max_rows
            and case.rows * case.length <= runner.budget.tokens
            and case.padding in self.paddings
            and (case.padding == "none" or padded_length > 1)
            and (case.prefix > 0) in self.prefixes
            and (not case.prefix or case.padding in self.prefix_paddings)
            and (case.padding == "none" or case.prefix < case.length)
            and (case.documents > 1) in self.packings
            and max(case.prefix, case.documents) <= case.length
        )


def every_path(runner: ModelCaller, space: SearchSpace) -> SearchSpace:
    """Widen a search to all that the model offers, except what another claim has found broken."""
    return one_row_if_rows_mix(runner, with_padding(runner, space))


def with_padding(runner: ModelCaller, space: SearchSpace) -> SearchSpace:
    broken = runner.trial.verdict(padding.finite).broken
    return space if broken else replace(space, paddings=(*space.paddings, *runner.sides))


def one_row_if_rows_mix(runner: ModelCaller, space: SearchSpace) -> SearchSpace:
    mixed = runner.trial.verdict(batch.independent) is Verdict.FAIL
    return replace(space, max_rows=1) if mixed else space


def optional_arguments(runner: ModelCaller) -> tuple[str, ...]:
    """The arguments with a default in any of the model's functions."""
    named = (item for extras in runner.model.extras.values() for item in extras.items())
    return tuple(sorted({name for name, needed in named if not needed}))


def _paths(runner: ModelCaller, space: SearchSpace) -> list[ModelCase]:
    """One case for each way through the model's code, the most different first."""
    every = optional_arguments(runner)
    paths = [ModelCase(0, padding=side) for side in space.paddings]
    paths += [replace(path, optional=every) for path in paths]
    paths += [replace(paths[0], optional=(name,)) for name in every]
    plain = paths if False in space.prefixes and False in space.packings else []
    suited = [path for path in paths if path.padding in space.prefix_paddings][:3]
    prefixed = [replace(path, prefix=1) for path in suited if True in space.prefixes]
    packed = [replace(path, documents=2) for path in paths[:6] if True in space.packings]
    return list(dict.fromkeys([*plain[:2], *prefixed[:1], *packed[:1], *plain, *prefixed, *packed]))


def _sized(
    runner: ModelCaller, space: SearchSpace, path: ModelCase, length: int, rows: int, turn: int
) -> ModelCase:
    length, rows = max(length, space.shortest), max(rows, space.min_rows)
    if runner.few_shapes:
        length = next((size for size in (1, 4, 8, 67) if size >= length), runner.budget.longest)
        rows = 4 if rows > 1 else 1
    length = min(length, runner.budget.longest, space.up_to or length)
    # Source and target are by turns unequal either way, and equal.
    source = (length + 2, length, max(length - 2, 2))[turn % 3]
    documents = (2, min(length, 3), length * 2 // 3)[turn % 3]
    return replace(
        path,
        length=length,
        rows=min(rows, space.max_rows),
        source=min(source, runner.budget.longest) * runner.has_source,
        prefix=path.prefix and max(2, length * (1 + turn % 3) // 4),
        documents=1 if path.documents == 1 else max(documents, 2),
        layout=turn,
    )


def short_cases(runner: ModelCaller, space: SearchSpace) -> Iterator[ModelCase]:
    """Every path at a few edge shapes, and then every short length."""
    paths = _paths(runner, space)
    shapes = [(5, 3), (4, 4), (3, 1), (1, 1), (2, 2), (8, 2), (1, 3)]  # (length, rows)
    # Each pass visits every path and every shape; later passes pair them differently.
    span = max(len(paths), len(shapes))
    for shift in range(len(shapes)):
        for turn in range(span):
            length, rows = shapes[(turn + shift) % len(shapes)]
            yield _sized(runner, space, paths[turn % len(paths)], length, rows, turn + shift // 2)
        for length, path in zip(range(6 + shift, 41, len(shapes)), cycle(paths[shift:] or paths)):
            yield _sized(runner, space, path, length, 1 + length % 3, length)


def long_cases(runner: ModelCaller, space: SearchSpace) -> Iterator[ModelCase]:
    """Lengths just past a power of two, where kernels have a ragged tail, and the longest."""
    paths = _paths(runner, space)
    lengths = [131, 67, 259, 35, 515, 128, 19, 1027]
    for shift in range(len(paths)):
        for turn, length in enumerate(lengths):
            path = paths[(turn + shift) % len(paths)]
            yield _sized(runner, space, path, length, 1 + (path.padding != "none"), turn + shift)


def longest_cases(runner: ModelCaller, space: SearchSpace) -> Iterator[ModelCase]:
    for path in _paths(runner, space):
        yield _sized(runner, space, path, runner.budget.longest, 1, turn=1)


def wide_cases(runner: ModelCaller, side: str = "none") -> tuple[ModelCase, ...]:
    """Short rows in batches just past a power of two, as wide as can be afforded."""
    length = 2 if side == "none" else 5  # so that masks differ, and leave a token to step to
    wide = (replace(runner.small_case(length, n), padding=side, fewest=2) for n in (9, 33, 129))
    return tuple(case for case in wide if runner.cost(case) < runner.budget.share / 4)[-2:]


def any_case(runner: ModelCaller, space: SearchSpace) -> st.SearchStrategy[ModelCase]:
    """Short cases of any shape. A large model's are smaller, so that it can afford some."""
    longest, rows = (24, 6) if runner.small else runner.trial.effort((8, 2), (12, 3), (24, 6))

    def build(path: ModelCase, extra: int, rows: int, source: int, layout: int) -> ModelCase:
        case = _sized(runner, space, path, space.shortest + extra, rows, layout)
        free = runner.has_source and not runner.few_shapes
        return replace(case, source=source) if free else case

    room = min(space.shortest + longest - 1, space.up_to or runner.budget.longest) - space.shortest
    return st.builds(
        build,
        st.sampled_from(_paths(runner, space)),
        st.integers(0, max(room, 0)),
        st.integers(1, rows),
        st.integers(1, min(longest, runner.budget.longest)),
        st.integers(0, 2**16),
    ).filter(partial(space.allows, runner))


def aimed_slots(runner: ModelCaller, case: ModelCase, first: int, last: int) -> list[int]:
    """The slots from `first` to `last`: the ends, then block edges, then the rest at random."""
    edges = [2**power + step for step in (0, 1, -1) for power in range(last.bit_length(), 1, -1)]
    edges += range(last // 32 * 32, 0, -32)
    rest = runner.generator(Stream.SLOTS, case.layout).permutation(last + 1).tolist()
    return [slot for slot in dict.fromkeys([last, first, *edges, *rest]) if first <= slot <= last]
