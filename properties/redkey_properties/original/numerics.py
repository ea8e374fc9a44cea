"""A model's outputs are its original's."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from redkey_properties.engine.diagnose import Cause, because
from redkey_properties.engine.findings import Finding, blaming_the_original, inconclusive
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import declared, has_an_original, holds
from redkey_properties.engine.search import Search
from redkey_properties.inside.looking import UNMATCHED
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.models.harness.cases import model_cases, only_examples
from redkey_properties.models.harness.examples import far_positions, wide_batches
from redkey_properties.models.harness.noise import order_effect
from redkey_properties.original.explain import of_a_departure, of_a_module
from redkey_properties.original.models import heads, left_out, zeros_of_both
from redkey_properties.original.pair import Pair, beside_the_original, inside_of
from redkey_properties.original.quality import accepted_loss, quality_at_the_end, quality_of
from redkey_properties.original.vocabulary import MOST_SUSPECTS, AtOneToken, Vocabulary, contexts
from redkey_properties.ports.checkpoints.checkpoint import whole_tiles
from redkey_properties.subjects.models import Encoder, Model, Writer
from redkey_spec.claims import numerics
from redkey_spec.inputs import Floats, Mask
from redkey_spec.relations import Exact, Same

# A logit is wrong if it is usually off by this many bounds, and by this share of its size.
_BOUNDS, _SHARE = 3, 0.25
_LONG = 515  # tokens, in the row at whose end quality is measured too
LOST_TOKEN = Cause(
    "table.row", "a row of the token table is lost or moved, or an id is changed", None
)
LOST_LOGIT = Cause("head.row", "a row of the head, or of its bias, is lost or moved", None)


def where_a_limit_is_given(pair: Pair) -> list[ModelCase]:
    """One case stands for the short rows, and one is past the farthest edge."""
    if not accepted_loss(pair):
        return []
    crossings = filter(None, map(pair.budget.crossing, pair.subject.all_edges))
    length = max([min(pair.budget.longest, _LONG), *crossings])
    return [
        pair.small_case(n)
        for n in (1, length)
        if n == 1 or (n >= _LONG // 4 and not pair.subject.IS_POOLED)
    ]


def _accept_its_gap(pair: Pair, held: Finding) -> Finding:
    if not (accepted := accepted_loss(pair)):
        return held
    quality = pair.outer.cached(quality_of)
    pair.tally.accepted = quality.gap
    return accepted.unless_too_close(quality, held)


@holds(
    numerics.original,
    Model,
    needs=has_an_original,
    zeros=zeros_of_both,
    if_held=_accept_its_gap,
    if_broken=lambda pair, case, failure: replace(failure, evidence=()),
)
@given(only_examples(through=Pair), examples=[where_a_limit_is_given])
def within_the_accepted_loss(pair: Pair, case: ModelCase) -> Iterator[Exact]:
    quality = quality_at_the_end(pair, case) if case.length > 1 else pair.outer.cached(quality_of)
    accepted, limit = accepted_loss(pair) or (0, "")
    yield numerics.quality(quality.loss.low, accepted, str(quality), limit)


def _judged_inside(pair: Pair) -> bool:
    return not accepted_loss(pair) and pair.outer.cached(inside_of).decides


def rows_to_look_inside(pair: Pair) -> list[ModelCase]:
    """A short one, one at far positions, and one past the farthest edge."""
    if not _judged_inside(pair):
        return []
    inside, budget = pair.outer.cached(inside_of), pair.budget
    crossings = [length for edge in pair.subject.all_edges if (length := budget.crossing(edge))]
    long = [pair.small_case(length) for length in crossings if budget.affords(1, length)][-1:]
    far = [
        replace(case, start=max(case.start - inside.short_row.length, 0))
        for case in far_positions(pair)[-1:]
    ]
    return list(dict.fromkeys([inside.short_row, *map(inside.fitted, (*far, *long))]))


@holds(numerics.original, Model, if_broken=of_a_module)
@given(only_examples(through=Pair), examples=[rows_to_look_inside])
def module_by_module(pair: Pair, case: ModelCase) -> Iterator[Exact]:
    for match in pair.outer.cached(inside_of).look(case).matches:
        yield match.relation


def suspect_tokens(pair: Pair) -> list[ModelCase]:
    return pair.outer.cached(Vocabulary).suspects


def _name_every_token(pair: Pair, case: ModelCase, failure: Finding) -> Finding:
    search = Search(at_each_token, pair.outer)
    wrong = [str(each.ends_with) for each in suspect_tokens(pair) if search.failure(each)]
    which = f"the id {wrong[0]}" if len(wrong) == 1 else f"the ids {', '.join(wrong)}"
    more = " There may be more." if len(wrong) == MOST_SUSPECTS else ""
    message = f"Outputs depart from the original's at {which}, after any other tokens.{more}"
    failure = replace(failure, message=f"{message} {failure.message}")
    emulation, odd = pair.yardstick.emulation, pair.outer.cached(Vocabulary).odd
    shows_in_the_table = odd is not None and len(odd)
    if not shows_in_the_table and emulation and emulation.routed:
        inside = pair.outer.cached(inside_of)  # a wrong expert strikes its own tokens too
        return inside.placed(failure, inside.short_row)
    is_lost = shows_in_the_table or _is_like_another_token(pair, case)
    return because(failure, LOST_TOKEN) if is_lost else failure


def _is_like_another_token(pair: Pair, case: ModelCase) -> bool:
    """A fault that is near the bound, such as another epsilon, also shows only at some tokens."""
    own, other = (pair.sample(pair.inputs(each)) for each in (case, contexts(pair)))
    between_tokens = np.median(pair.gap(own.originals[:1, -1:], other.originals[:1, -1:]))
    return bool(own.gaps[:, -1].max() > between_tokens / 10)


@holds(numerics.original, Encoder, Writer, if_broken=_name_every_token)
@given(only_examples(through=AtOneToken), examples=[suspect_tokens])
def at_each_token(pair: Pair, case: ModelCase) -> Iterator[Same]:
    sample = pair.sample(pair.inputs(case))
    yield numerics.original(sample.outputs[:, -1], sample.originals[:, -1])._replace(
        at=np.s_[:, -1]
    )


def whole_and_ragged_blocks(pair: Pair) -> Iterator[ModelCase]:
    """Full blocks of a kernel, and a ragged one with padding, whatever the model's size."""
    side = ("none", *pair.sides)[-1]
    full = whole_tiles(min(pair.budget.longest, 256 if pair.small else 128)).length
    yield pair.small_case(max(full, 64))
    yield replace(pair.small_case(35, 3), padding=side)
    if pair.small:  # a mask, or an expert's share, may go wrong only in a batch of long rows
        length = min(pair.budget.longest, 259)
        yield ModelCase(length, 3, side, source=length * pair.has_source, fewest=length * 3 // 4)


def short_rows(pair: Pair) -> list[ModelCase]:
    """A trained model magnifies rounding at some first tokens, and each of those costs redraws."""
    return wide_batches(pair)[: None if pair.small else 1]


def _say_how_alike(pair: Pair, held: Finding) -> Finding:
    tally, noise = pair.tally, pair.yardstick.noise
    figures = f"Outputs are typically {np.median(tally.gaps):.1e} from the original's; {noise}."
    is_lossy = noise.precision.lossy or accepted_loss(pair)
    quality = str(pair.outer.cached(quality_of)) if is_lossy else ""
    unwatched = pair.outer.cached(inside_of).unwatched
    coverage = held.coverage, quality, unwatched, *left_out(pair.outer), _tokens_left_out(pair)
    padded = f"Padded rows had up to {tally.longest_padded:,} tokens." * bool(tally.longest_padded)
    how, doubt = _how_finely(pair)
    held = inconclusive(f"{doubt} {held.message}") if doubt else held
    held = held.adding(" ".join(filter(None, (padded, figures, how))))
    return replace(held, coverage=" ".join(filter(None, coverage)))


def _tokens_left_out(pair: Pair) -> str:
    return "" if pair.subject.IS_POOLED else pair.outer.cached(Vocabulary).coverage


def _how_finely(pair: Pair) -> tuple[str, str]:
    """What a pass in a lossy format can resolve, or else why it is none."""
    noise, inside = pair.yardstick.noise, pair.outer.cached(inside_of)
    if not noise.precision.lossy or accepted_loss(pair):
        return "", ""
    if _judged_inside(pair) and (agreement := inside.agreement(pair.original.subject.layers or 0)):
        return agreement, ""
    with blaming_the_original():
        effect = min(order_effect(pair.original, pair.yardstick.gap), pair.yardstick.unrelated)
    unmatched = f"{UNMATCHED} " * _judged_inside(pair)
    moves = f"{unmatched}A token out of place moves outputs by {effect:.0e}"
    if effect > min(noise.bound, 2 * max(pair.tally.gaps)):  # it would fail, or would stand out
        return f"{moves}, which would show. For smaller faults, check a float32 build.", ""
    keyword = "max_kl" if pair.are_logits else "min_cosine"
    advice = f"Check a finer build, or say what loss you accept with `{keyword}=`."
    return "", f"{moves}, so even that would not show in {noise.precision.name}. {advice}"


@holds(numerics.original, Model, if_broken=of_a_departure, if_held=_say_how_alike)
@given(
    model_cases(
        through=Pair,
        padded="also",
        prefixed="also",
        packed="also",
        weight=2.5,
        to_the_limit="always",
        across_edges=True,
    ),
    examples=[whole_and_ragged_blocks, short_rows, far_positions],
)
def in_one_pass(pair: Pair, case: ModelCase) -> Iterator[Same]:
    sample = pair.tallied(pair.inputs(case))
    yield numerics.original(sample.outputs, sample.originals)


def _centred(logits: Floats, choices: Mask) -> Floats:
    """[B,T,V] -> [B*T,V], with banned ones at 0."""
    offsets = logits.mean(axis=-1, keepdims=True, where=choices)
    return np.where(choices, logits - offsets, 0).reshape(-1, len(choices))


def lossy_logits(pair: Pair) -> list[ModelCase]:
    are_many = pair.are_logits and not pair.subject.IS_POOLED
    return [contexts(pair)] if are_many and pair.yardstick.noise.precision.lossy else []


@holds(numerics.original, Model, if_broken=lambda pair, case, failure: because(failure, LOST_LOGIT))
@given(only_examples(through=Pair), examples=[lossy_logits])
def in_each_logit(pair: Pair, case: ModelCase) -> Iterator[Exact]:
    inputs, gap = pair.understood_alike(pair.inputs(case)), pair.yardstick.gap
    with blaming_the_original():
        originals = _centred(pair.original.raw(inputs), pair.choices)
    outputs = _centred(pair.raw(inputs), pair.choices)
    allowed = max(_BOUNDS * pair.bound(inputs), _SHARE)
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
        through=beside_the_original("step"),
        shortest=2,
        padded="also",
        to_the_limit="if small",
        across_edges=True,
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
        noise = pair.yardstick.noise
        return inconclusive(f"Through the task's head {noise}, so any fault could hide in it.")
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
