"""Greedy generation writes the likeliest token, again and again, until the end token."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from redkey_properties.engine.diagnose import Cause, because, diagnose
from redkey_properties.engine.findings import Finding, inconclusive
from redkey_properties.engine.properties import given
from redkey_properties.engine.registry import declared, holds
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.models.harness.cases import FEWEST_TOKENS, model_cases, only_examples
from redkey_properties.models.harness.endings import Ending, EndingCaller, Endings
from redkey_properties.models.harness.mends import generate_mends, some_prompts
from redkey_properties.models.harness.writing import WritingCaller, declared_with_start
from redkey_properties.subjects.models import Writer
from redkey_spec.claims import generation
from redkey_spec.claims.generation import Writing
from redkey_spec.relations import Exact

_REPEATS = 12  # of a failing call, to see whether it writes something else
_GENERATES = declared_with_start("generate")


def _samples(evidence: tuple[WritingCaller, ModelCase], _: Any) -> bool:
    model, case = evidence
    texts = (model.generate(model.prompts(case), model.count(case)) for _ in range(_REPEATS))
    first = next(texts)
    return any(text != first for text in texts)


SAMPLES = Cause(
    "generation.samples",
    "generate samples, since the same prompt gave different texts. Turn sampling off here, and "
    "check the function that draws a token with `redkey.Sampler`",
    _samples,
)
PENALTY = Cause("generation.penalty", "a penalty or a ban on repeats is left on", None)
PROMPT_ENDS = Cause("generation.prompt_ends", "an end token in the prompt counts as written", None)


def _of_another_token(model: WritingCaller, case: ModelCase, failure: Finding) -> Finding:
    if (sampled := diagnose(failure, [SAMPLES], (model, case))).causes:
        return sampled
    rows, at = failure.relation.rows, failure.at[0]
    if "greedy" in rows and at:
        text = [*rows["prompt"].tolist(), *rows["generated"][: at[0]], rows["greedy"][at[0]]]
        repeats = any(text[start : start + 3] == text[-3:] for start in range(len(text) - 3))
        return because(failure, PENALTY) if repeats else failure
    stopped = "greedy" in rows and model.eos_id is None
    return failure.plus(note="If it stops at an end token, declare `eos_id=`." if stopped else "")


def _with_room_to_write(model: WritingCaller, rows: int = 1) -> int:
    return model.longest_text(rows) - (not model.has_source)


def _on_long_enough_texts(model: WritingCaller, held: Finding) -> Finding:
    if model.longest_text() < min(FEWEST_TOKENS, model.subject.max_length):
        return inconclusive(f"It rests on {next(iter(model.trial.avoided)).id}, which failed.")
    return held


@given(only_examples(through=WritingCaller), examples=[some_prompts])
def writes_new_ids(model: WritingCaller, case: ModelCase) -> Iterator[Exact]:
    """The proof of a mend. Whether the ids are the right ones is for the next run to say."""
    yield generation.only_new_ids(model.generate(model.prompts(case), 2)[0], 2)


@holds(
    generation.greedy,
    Writer,
    needs=_GENERATES,
    mends=generate_mends,
    proof=writes_new_ids,
    if_broken=_of_another_token,
    if_held=_on_long_enough_texts,
)
@given(
    model_cases(
        through=WritingCaller,
        longest=_with_room_to_write,
        max_rows=lambda model: 1,
        prefixed="also",
        weight=1.5,
    )
)
def greedy(model: WritingCaller, case: ModelCase) -> Iterator[Exact]:
    for writing in model.write(model.prompts(case), model.count(case)):
        yield from generation.greedy(writing)


def a_text_to_choose_from(model: WritingCaller) -> list[ModelCase]:
    """A small model writes so much that it meets such a place by itself."""
    fits = not (model.small or model.has_source) and model.longest_text() > 2
    return [model.small_case(min(63, model.longest_text() - 1))] if fits else []


def _of_a_penalty(model: WritingCaller, case: ModelCase, failure: Finding) -> Finding:
    return because(failure, PENALTY)


@holds(generation.greedy, Writer, if_broken=_of_a_penalty)
@given(only_examples(through=WritingCaller), examples=[a_text_to_choose_from])
def where_a_repeat_barely_wins(model: WritingCaller, case: ModelCase) -> Iterator[Exact]:
    """There even a mild penalty on the tokens of the text changes the choice."""
    text = model.prompts(case)
    ids = text.ids[0].tolist()
    logits, rounding = model.predict(text.part(slots=[0]), ids[1:])  # [T,V], [T]
    second, best = np.partition(logits, -2)[:, -2:].T
    repeats = [token in ids[: slot + 1] for slot, token in enumerate(logits.argmax(axis=1))]
    margins = np.where(repeats & (best - second > rounding), (best - second) / abs(best), np.inf)
    if np.isfinite(margins.min()):
        prompt = text.part(slots=slice(int(margins.argmin()) + 1))
        yield from generation.greedy(next(model.write(prompt, 1)))


def seven_tokens(model: WritingCaller) -> list[ModelCase]:
    case = model.small_case(7)
    fits = not model.has_source and model.subject.max_length >= 8
    return [case.redrawn(turn) for turn in range(min(model.rounds(case, least=0), 4)) if fits]


@holds(generation.greedy, Writer, if_broken=_of_a_penalty)
@given(only_examples(through=WritingCaller), examples=[seven_tokens])
def repeats_if_that_is_likeliest(model: WritingCaller, case: ModelCase) -> Iterator[Exact]:
    """On prompts `a b c x a b c` that go on with x."""
    prompt = model.prompts(case)
    prompt = prompt.holding(prompt.ids[0, :3], slice(4, None))
    for _ in range(2):  # x changes what follows, but seldom twice
        if (best := model.predict(prompt, [])[0].argmax()) in model.trial.ordinary_ids:
            prompt = prompt.holding(best, 3)
    yield from generation.greedy(next(model.write(prompt, 1)))


def _has_an_end(subject: Writer) -> str:
    return _GENERATES(subject) or declared("eos_id")(subject)


def _filler(model: WritingCaller, writing: Writing) -> int | None:
    """Where no pad id is declared, one repeated id is padding, unless the model would choose it."""
    written, last = writing.written, writing.written[-1] if writing.written else -1
    if model.subject.pad_id is not None or model.eos_id not in written[:-1]:
        return model.subject.pad_id
    if not 0 <= last < model.subject.vocab_size:
        return None
    text = written[: written.index(model.eos_id) + 1]
    return None if writing.predict(text)[0][-1].argmax() == last else last


@holds(generation.stops, Writer, needs=_has_an_end)
@given(Endings)
def stops(model: EndingCaller, case: Ending) -> Iterator[Exact]:
    for writing in model.write(model.pairs[case.pair].part(list(case.rows)), model.asked):
        yield from generation.stops(writing, _filler(model, writing))


def four_tokens(model: WritingCaller) -> list[ModelCase]:
    """Where the end token may serve as padding, a prompt that holds one is ambiguous."""
    is_clear = model.subject.pad_id not in (None, model.eos_id)
    fits = is_clear and not model.has_source and model.subject.max_length >= 8
    return [model.small_case(4, draw=draw) for draw in range(4 if model.small else 1) if fits]


def _of_an_early_end(model: WritingCaller, case: ModelCase, failure: Finding) -> Finding:
    written = {*failure.relation.rows.get("generated", [-1])}
    ended = written <= {model.eos_id, model.subject.pad_id}
    return because(failure, PROMPT_ENDS) if ended else failure


@holds(generation.stops, Writer, if_broken=_of_an_early_end)
@given(only_examples(through=WritingCaller), examples=[four_tokens])
def not_at_an_end_in_the_prompt(model: WritingCaller, case: ModelCase) -> Iterator[Exact]:
    """An end token that was given, as between the turns of a chat, ends nothing."""
    for turn in range(model.draws // 4):  # a row that soon ends by itself shows nothing
        prompt = model.prompts(replace(case, layout=turn)).holding(model.eos_id, 1)
        first = int(model.predict(prompt, [])[0][0, : model.subject.vocab_size].argmax())
        if model.eos_id not in model.predict(prompt, [first])[0].argmax(axis=1):
            break
    yield from generation.stops(next(model.write(prompt, 3)), model.subject.pad_id)


def many_prompts(model: WritingCaller) -> list[ModelCase]:
    return [model.small_case(3, rows=24)] if model.small else []


@holds(
    generation.batch,
    Writer,
    needs=_GENERATES,
    if_broken=_of_another_token,
    if_held=_on_long_enough_texts,
)
@given(
    model_cases(
        through=WritingCaller,
        longest=partial(_with_room_to_write, rows=2),
        min_rows=2,
        padded="also",
        weight=1.5,
    ),
    examples=[many_prompts],
)
def in_a_batch(model: WritingCaller, case: ModelCase) -> Iterator[Exact]:
    for writing in model.write(model.prompts(case), model.count(case)):
        yield from generation.batch(writing)
