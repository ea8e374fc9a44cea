"""The probe for where generation ends, and its search for prompts that lead there."""

from itertools import product

import numpy as np
from hypothesis import strategies as st

from redkey_properties.engine.findings import Finding, failed, inconclusive, passed
from redkey_properties.engine.registry import declared, probe
from redkey_properties.engine.search import falsify
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.generation import (
    GenerationChecker,
    declared_with_start,
    generation_checker,
    show_text,
)
from redkey_spec.claims import generation
from redkey_spec.inputs import ModelInputs
from redkey_spec.subjects.models import Writer


def _needs_an_end(model: Writer) -> str:
    return declared_with_start("generate")(model) or declared("eos_id")(model)


@probe(generation.stops, Writer, needs=_needs_an_end)
def stops(trial: Trial[Writer]) -> Finding:
    checker = generation_checker(trial)
    count = min(checker.runner.patience // 4 + 2, trial.subject.max_length // 2)
    pairs = list(filter(None, (_found_endings(checker, count), _climbed_endings(checker, count))))
    if not pairs:
        doubt = inconclusive("No prompt that was tried leads the model to its end token.")
        return _ends_in_the_prompt(checker) or doubt

    def test(case: tuple[int, list[int]]) -> Finding | None:
        """A case is one of the pairs, and which of its two prompts each row holds."""
        prompts = pairs[case[0]].part(case[1])
        for row, text in enumerate(checker.write(prompts, count)):
            if fault := checker.fault(prompts, row, text, count):
                return fault
            if _goes_on(checker, prompts.alone(row), text):
                message = f"It went on writing after the end token {trial.subject.eos_id}."
                return failed(message, show_text(prompts.alone(row), text))
        return None

    indexes, examples = range(len(pairs)), trial.effort(1, 3, 30)
    cases = st.tuples(st.sampled_from(indexes), st.lists(st.integers(0, 1), min_size=2, max_size=4))
    explicit = product(indexes, [[0], [0, 1]])
    found = falsify(trial, cases, test, examples, shrinks=0, explicit=explicit, skip_simplest=True)
    held = passed("A row ended at its end token, alone and in a batch.")
    return found[1] if found else _ends_in_the_prompt(checker) or held


def _ends_in_the_prompt(checker: GenerationChecker) -> Finding | None:
    """An end token that was given, as between the turns of a chat, ends nothing."""
    runner, model = checker.runner, checker.model
    # Where the end token may serve as padding, a prompt that holds one is ambiguous.
    if runner.has_source or model.pad_id in (None, model.eos_id) or model.max_length < 8:
        return None
    for draw in range(runner.patience // 6):
        prompt = checker.prompts(runner.small_case(4, draw=draw))
        prompt.ids[0, 1] = np.array(model.eos_id)
        (text,) = checker.write(prompt, 3)
        if fault := checker.fault(prompt, 0, text, 3):
            ended = set(text) <= {model.eos_id, model.pad_id}
            cause = "Likely cause: an end token in the prompt counts as written."
            return fault.plus(note=cause) if ended else fault
        if len(text) == 3 and model.eos_id not in text:  # a text that ends anyway shows nothing
            break
    return None


def _goes_on(checker: GenerationChecker, prompt: ModelInputs, text: list[int]) -> bool:
    model = checker.model
    assert model.eos_id is not None
    if generation.stops(text, model.eos_id, model.pad_id):
        return False
    tail = text[text.index(model.eos_id) + 1 :]
    if model.pad_id is not None or len(set(tail)) > 1 or tail[0] >= model.vocab_size:
        return True
    # No pad id was declared: one repeated id is padding, unless the model would have chosen it.
    return bool(checker.logits(prompt, text[: -len(tail)])[-1].argmax() == tail[0])


def _found_endings(checker: GenerationChecker, count: int) -> ModelInputs | None:
    """Two random prompts of one length: one whose text ends early, and one that outlasts it."""
    runner, eos, found = checker.runner, checker.model.eos_id, None
    for length in (3, 2, 9)[: runner.trial.effort(1, 3, 3)]:
        length = min(length, checker.model.max_length - count)
        prompts = checker.prompts(runner.small_case(length, rows=runner.patience // 3))
        if runner.has_source and eos is not None and eos != checker.model.pad_id:
            prompts.source[:4, -1] = eos  # a trained model ends its text where its source ends
        texts = checker.write(prompts, count)
        # A batch may be cut short as a whole, so a row that wrote the end token comes first.
        ends = [text.index(eos) if eos in text else len(text) + 0.5 for text in texts]
        if min(ends) < count - 2:
            found = prompts.part([np.argmin(ends), np.argmax(ends)])
            if max(ends) > min(ends):
                break
    return found


def _climbed_endings(checker: GenerationChecker, count: int) -> ModelInputs | None:
    """A prompt that ends at once, found by mutating the one that comes closest, and another."""
    runner, eos, rng = checker.runner, checker.model.eos_id, checker.runner.trial.rng
    case = runner.small_case(min(4, checker.model.max_length - count), rows=runner.patience // 3)
    prompts = checker.prompts(case)
    for _ in range(int(2 * runner.budget.share / runner.cost(case))):
        logits = runner.raw(prompts)[:, -1]  # [B,V]
        order = np.argsort(logits.max(axis=1) - logits[:, eos])
        if logits[order[0]].argmax() == eos:
            return prompts.part(order[[0, -1]])
        mutations = rng.random((prompts.source if runner.has_source else prompts.ids).shape) < 0.4
        mutations[0] = False
        where = (False, mutations) if runner.has_source else (mutations, False)
        prompts = runner.vary(prompts.part([order[0]] * case.rows), rng, *where)
    return None
