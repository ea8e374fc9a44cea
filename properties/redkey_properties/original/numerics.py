"""A model's outputs are its original's."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from redkey_properties.engine.diagnose import Cause, because
from redkey_properties.engine.findings import Finding, inconclusive
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import declared, holds
from redkey_properties.engine.search import Search
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.models.harness.cases import model_cases, only_examples
from redkey_properties.models.harness.examples import wide_batches
from redkey_properties.models.harness.noise import measured, order_effect
from redkey_properties.original.explain import of_a_departure
from redkey_properties.original.models import blaming_the_original, heads, left_out, zeros_of_both
from redkey_properties.original.pair import Pair, beside_the_original
from redkey_properties.original.vocabulary import MOST_SUSPECTS, AtOneToken, Vocabulary, contexts
from redkey_properties.ports.checkpoints.checkpoint import whole_tiles
from redkey_properties.subjects.models import Model, Writer
from redkey_spec.claims import numerics
from redkey_spec.relations import Exact, Same

# A logit is wrong if it is usually off by this many bounds, and by this share of its size.
_BOUNDS, _SHARE = 3, 0.25
LOST_TOKEN = Cause(
    "table.row", "a row of the token table is lost or moved, or an id is changed", None
)
LOST_LOGIT = Cause("head.row", "a row of the head, or of its bias, is lost or moved", None)


def _has_an_original(subject: Model) -> str:
    return "" if subject.against else "Name its original: `--against TARGET`, or `against=`."


def suspect_tokens(pair: Pair) -> list[ModelCase]:
    return pair.outer.cached(Vocabulary).suspects


def _name_every_token(pair: Pair, case: ModelCase, failure: Finding) -> Finding:
    search = Search(at_each_token, pair.outer)
    wrong = [str(each.ends_with) for each in suspect_tokens(pair) if search.failure(each)]
    which = f"the id {wrong[0]}" if len(wrong) == 1 else f"the ids {', '.join(wrong)}"
    more = " There may be more." if len(wrong) == MOST_SUSPECTS else ""
    message = f"Outputs depart from the original's at {which}, after any other tokens.{more}"
    return because(replace(failure, message=f"{message} {failure.message}"), LOST_TOKEN)


@holds(
    numerics.original,
    Model,
    needs=_has_an_original,
    zeros=zeros_of_both,
    if_broken=_name_every_token,
)
@given(only_examples(through=AtOneToken), examples=[suspect_tokens])
def at_each_token(pair: Pair, case: ModelCase) -> Iterator[Same]:
    sample = pair.sample(pair.inputs(case))
    yield numerics.original(sample.outputs[:, -1], sample.originals[:, -1])._replace(
        at=np.s_[:, -1]
    )


def block_edges(pair: Pair) -> Iterator[ModelCase]:
    """Full blocks of a kernel, and a ragged one with padding, whatever the model's size."""
    side = ("none", *pair.sides)[-1]
    full = whole_tiles(min(pair.budget.longest, 256 if pair.small else 128)).length
    yield pair.small_case(max(full, 64))
    yield replace(pair.small_case(35, 3), padding=side)
    if pair.small:  # a mask, or an expert's share, may go wrong only in a batch of long rows
        length = min(pair.budget.longest, 259)
        yield ModelCase(length, 3, side, source=length * pair.has_source, fewest=length * 3 // 4)


def _say_how_alike(pair: Pair, held: Finding) -> Finding:
    tally, noise = pair.tally, pair.yardstick.noise
    typical = f"Outputs are typically {np.median(tally.gaps):.1e} from the original's; {noise}."
    figures = f"{typical} {tally.predictions}".rstrip()
    if noise.bound >= pair.yardstick.unrelated:
        return _undecided(pair, figures)
    padded = f"Padded rows had up to {tally.longest_padded:,} tokens." * bool(tally.longest_padded)
    held = held.adding(" ".join(filter(None, (padded, figures, _hidden(pair), _unreached(pair)))))
    coverage = *left_out(pair.outer), pair.outer.cached(Vocabulary).coverage
    return replace(held, coverage=" ".join(filter(None, coverage)))


@holds(numerics.original, Model, if_broken=of_a_departure, if_held=_say_how_alike)
@given(
    model_cases(
        through=Pair,
        padded="also",
        prefixed="also",
        packed="also",
        weight=2.5,
        to_the_limit="always",
    ),
    examples=[block_edges, wide_batches],
)
def in_one_pass(pair: Pair, case: ModelCase) -> Iterator[Same]:
    sample = pair.tallied(pair.inputs(case))
    yield numerics.original(sample.outputs, sample.originals)


def lossy_logits(pair: Pair) -> list[ModelCase]:
    return [contexts(pair)] if pair.are_logits and pair.yardstick.noise.precision.lossy else []


@holds(numerics.original, Model, if_broken=lambda pair, case, failure: because(failure, LOST_LOGIT))
@given(only_examples(through=Pair), examples=[lossy_logits])
def in_each_logit(pair: Pair, case: ModelCase) -> Iterator[Exact]:
    sample, gap = pair.sample(pair.inputs(case)), pair.yardstick.gap
    outputs, originals = np.zeros((2, sample.inputs.ids.size, pair.profile.width), np.float32)
    outputs[:, pair.choices] = np.concatenate(gap.centred(sample.outputs))
    originals[:, pair.choices] = np.concatenate(gap.centred(sample.originals))
    allowed = max(_BOUNDS * pair.yardstick.noise.bound, _SHARE)
    yield numerics.each_logit(
        outputs, originals, gap.signal + gap.slack * gap.size / allowed, allowed
    )


def _say_which_steps(pair: Pair, held: Finding) -> Finding:
    route = "In cached steps" if pair.takes_chunks else "In cached steps of one token only"
    route += ", of one token only in batches" * (pair.takes_chunks and not pair.batched_chunks)
    return replace(held, message=f"{route}: {held.message[0].lower()}{held.message[1:]}")


@holds(
    numerics.original,
    Writer,
    needs=declared("step"),
    if_broken=of_a_departure,
    if_held=_say_which_steps,
)
@given(
    model_cases(
        through=beside_the_original("step"), shortest=2, padded="also", to_the_limit="if small"
    ),
    examples=[lambda pair: [pair.small_case(66)]],  # its steps cross the edge of a block
)
def in_cached_steps(pair: Pair, case: ModelCase) -> Iterator[Same]:
    inputs = pair.inputs(case)
    sample = pair.sample(inputs, pair.starts(inputs))
    yield numerics.original(sample.outputs, sample.originals, "the model in cached steps")


def _both_have_heads(subject: Model) -> str:
    return (
        ""
        if subject.task_head and subject.against and subject.against.task_head
        else "One has none."
    )


def _say_the_head_agrees(pair: Pair, held: Finding) -> Finding:
    if pair.yardstick.noise.bound >= 1:  # outputs that are all zero are as far off
        return _undecided(pair, "That is through the task's head.")
    return replace(held, message="The task's head agrees too.")


def _say_the_body_agrees(pair: Pair, case: ModelCase, failure: Finding) -> Finding:
    return failure.plus(note="That is through the task's head. The hidden states beneath it agree.")


@holds(
    numerics.original,
    Model,
    needs=_both_have_heads,
    if_broken=_say_the_body_agrees,
    if_held=_say_the_head_agrees,
)
@given(
    model_cases(through=beside_the_original(of=heads), padded="also"),
    examples=[lambda pair: pair.outer.cached(Vocabulary).endings],
)
def through_the_task_head(pair: Pair, case: ModelCase) -> Iterator[Same]:
    sample = pair.sample(pair.inputs(case))
    yield numerics.original(sample.outputs, sample.originals)


def _undecided(pair: Pair, figures: str) -> Finding:
    noise = pair.yardstick.noise
    return inconclusive(
        f"Rounding to {noise.precision.name} may move outputs by {noise.bound:.0e}, as far as "
        f"wholly other tokens do, so any fault could hide in it. {figures} Check a finer build."
    )


def _hidden(pair: Pair) -> str:
    noise = pair.yardstick.noise
    if not noise.precision.lossy:
        return ""
    with blaming_the_original():
        effect = measured(pair.original, order_effect)
    seen = "which would show" if effect > noise.bound else "so even that would not show"
    return (
        f"A smaller fault can't be resolved. A token out of place moves outputs by {effect:.0e}, "
        f"{seen}. Check a float32 build for the rest."
    )


def _unreached(pair: Pair) -> str:
    """A window that no row crossed could be dropped unseen."""
    original = pair.original.subject
    reach = min(filter(None, (original.window, original.chunk)), default=0)
    if not pair.budget.longest <= reach < original.max_length:
        return ""
    return f"No row was longer than the original's window of {reach:,}."
