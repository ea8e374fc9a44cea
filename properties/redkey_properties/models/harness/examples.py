"""Cases that several properties try, whatever they cost."""

from dataclasses import replace

from redkey_properties.models.harness.caller import ModelCaller
from redkey_properties.models.harness.case import ModelCase

_IN_FULL = 2  # shares of the budget, for the one row in which every token is changed
_LONGEST_IN_FULL = 259


def two_tokens(model: ModelCaller) -> list[ModelCase]:
    """They show a missing dependence in any precision."""
    case = model.small_case(2)
    return [case, replace(case, length=model.first_free + 2), replace(case, prefix=2)]


def every_token(model: ModelCaller) -> list[ModelCase]:
    """Long rows can afford to change only some of their tokens, so in one row all are."""
    budget = model.budget
    lengths = range(min(budget.longest, _LONGEST_IN_FULL), 2, -1)
    length = next((n for n in lengths if n * budget.cost(1, n) <= _IN_FULL * budget.share), 2)
    return [replace(model.small_case(length), every_slot=True)]


def wide_batches(model: ModelCaller, side: str = "none") -> list[ModelCase]:
    """Short rows in batches just past a power of two, as wide as can be afforded."""
    length = 2 if side == "none" else 5  # so that masks differ, and leave a token to step to
    wide = (replace(model.small_case(length, n), padding=side, fewest=2) for n in (9, 33, 129))
    return [case for case in wide if model.cost(case) < model.budget.share / 4][-2:]


def wide_padded_batches(model: ModelCaller) -> list[ModelCase]:
    return wide_batches(model, ("none", *model.paddings)[-1])
