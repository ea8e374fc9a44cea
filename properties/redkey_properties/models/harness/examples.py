"""Cases that several properties try, whatever they cost."""

from dataclasses import replace
from itertools import pairwise

from redkey_properties.models.harness.budget import GPU
from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase

_IN_FULL = 2  # shares of the budget, for the one row in which every token is changed
_LEAST_IN_FULL, _LONGEST_IN_FULL = (2, 33, 67), 259  # its length; the least is by profile
_FAR_ROW = 24


def two_tokens(model: ModelCaller) -> list[ModelCase]:
    """They show a missing dependence in any precision."""
    case = model.small_case(2)
    return [case, replace(case, length=model.first_free + 2), replace(case, prefix=2)]


def every_token(model: ModelCaller) -> list[ModelCase]:
    """Long rows can afford to change only some of their tokens, so in one row all are."""
    budget = model.budget
    lengths = range(min(budget.longest, _LONGEST_IN_FULL), 2, -1)
    length = next((n for n in lengths if n * budget.cost(1, n) <= _IN_FULL * budget.share), 2)
    length = max(length, min(model.trial.effort(*_LEAST_IN_FULL), budget.longest))
    return [replace(model.small_case(length), every_slot=True)]


def wide_batches(model: ModelCaller, side: str = "none") -> list[ModelCase]:
    """Short rows in batches just past a power of two, as wide as can be afforded."""
    length = 2 if side == "none" else 5  # so that masks differ, and leave a token to step to
    # A large model gets few drawn cases, so one batch just overflows a tile of four rows.
    sizes = (9, 33, 129) if model.small else (6, 41, 129)
    wide = [replace(model.small_case(length, n), padding=side, fewest=2) for n in sizes]
    affordable = [case for case in wide if model.cost(case) < model.budget.share / 4][-2:]
    return (
        affordable
        if model.small or model.trial.effort(True, False, False)
        else [*wide[:2], *affordable]
    )


def a_crowd(model: ModelCaller) -> list[ModelCase]:
    """Only so many tokens fill an expert's capacity."""
    crowd = model.small_case(8, rows=33 if model.small else 49)
    is_dear = model.trial.effort(True, False, False) and model.cost(crowd) > model.budget.share
    return [] if is_dear else [replace(crowd, source=crowd.length * model.has_source)]


def crowds(model: ModelCaller) -> list[ModelCase]:
    """An overflow may strike one token in a thousand, and must be met before any other claim."""
    least = 4 if model.precision.name == "float16" else 0
    return [
        crowd.redrawn(turn)
        for crowd in a_crowd(model)
        for turn in range(max(int(model.budget.share / model.cost(crowd)), least))
    ]


def wide_padded_batches(model: ModelCaller) -> list[ModelCase]:
    return wide_batches(model, ("none", *model.paddings)[-1])


def one_large_call(model: ModelCaller) -> list[ModelCase]:
    """A kernel may split it, or overflow an index: where it can, its outputs pass 2^31 bytes."""
    budget, length = model.budget, min(35, model.subject.max_length)
    on_a_gpu = budget.device is GPU  # there, 2^31 entries
    tokens = 2 ** (31 if on_a_gpu else model.trial.effort(24, 29, 29)) // model.profile.width
    tokens = min(tokens, 2**16 if on_a_gpu else model.trial.effort(2**10, 2**13, 2**16))
    rows = tokens // length + 2
    while rows > 2 and not budget.affords(rows, length):
        rows = rows // 2 + 1
    return [model.small_case(length, rows)]


def far_positions(model: ModelCaller) -> list[ModelCase]:
    """Short rows at the end of what it takes, and across each edge that no row may reach."""
    case, limit = model.small_case(_FAR_ROW), model.subject.max_length
    if not model.takes("positions") or model.has_source:
        return []
    ends = {limit - 1, *(edge + _FAR_ROW // 2 for edge in model.subject.all_edges)}
    far = (end for end in sorted(ends) if model.budget.longest < end < limit)
    return [replace(case, start=end - case.length) for end in far if end > case.length]


def block_edges(model: ModelCaller) -> list[ModelCase]:
    """Rows that end past each power of two, cut at the first edges of each size of block."""
    longest = model.budget.longest
    lengths = [2**power + 3 for power in range(6, longest.bit_length()) if 2**power + 3 < longest]
    lengths = lengths[:1] if model.few_shapes else lengths
    sizes = (2**power for power in range(4, longest.bit_length()))
    edges = {
        count * size
        for size in sizes
        for count in range(1, 9 if model.small and size <= 128 else 5)
    }
    edges = {edge for edge in edges if edge <= 64 or not edge % 64} | {*model.subject.all_edges}
    return [
        replace(model.small_case(length), layout=1, cuts=cuts)
        for shorter, length in pairwise([0, *lengths, longest])
        if (cuts := tuple(sorted(edge for edge in edges if shorter <= edge < length)))
    ]
