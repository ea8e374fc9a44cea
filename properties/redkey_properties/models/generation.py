"""Probes for greedy generation, alone and in a batch."""

from dataclasses import replace

from redkey_properties.engine.findings import Finding, inconclusive
from redkey_properties.engine.registry import probe
from redkey_properties.engine.slips import naming_slips
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.cases import ModelCase, safe_length
from redkey_properties.models.harness.counterexample import (
    FEWEST_TOKENS,
    find_counterexample,
)
from redkey_properties.models.harness.generation import (
    GenerationChecker,
    declared_with_start,
    generation_checker,
)
from redkey_properties.models.harness.mends import generate_mends, writes_new_ids
from redkey_properties.models.harness.model_runner import ModelCaller
from redkey_properties.models.harness.search_space import SearchSpace
from redkey_spec.claims import generation
from redkey_spec.inputs import ModelInputs
from redkey_spec.subjects.models import Writer

_REPEATS = 12  # of a failing call, to see whether it writes something else
_SAMPLES = (
    "Likely cause: generate samples, since the same prompt gave different texts. Turn sampling "
    "off here, and check the function that draws a token with `redkey.Sampler`."
)


def _writes_greedily(checker: GenerationChecker, space: SearchSpace) -> Finding:
    runner = checker.runner
    # The text must stay as clear of a known failure as its prompt is.
    # Its last token is never fed in. A failure that needs padding or rows is left out as it is.
    failing = (smallest for smallest in runner.trial.avoided.values() if smallest.length > 1)
    plain = runner.small_case(checker.model.max_length, space.min_rows)
    limits = (safe_length(x.length) + 1 for x in failing if x.length > 4 or plain.may_trigger(x))
    longest = min([checker.model.max_length, *limits])

    def task(case: ModelCase) -> tuple[ModelInputs, int]:
        prompts = checker.prompts(case)
        room = longest - prompts.ids.shape[1]
        return prompts, min(max(runner.rounds(replace(case, length=1, source=0)), 3), room)

    def test(case: ModelCase) -> Finding | None:
        prompts, count = task(case)
        rows = checker.write(prompts, count)
        faults = (checker.fault(prompts, row, text, count) for row, text in enumerate(rows))
        return next(filter(None, faults), None)

    def explain(_: ModelCaller, case: ModelCase, finding: Finding) -> Finding:
        first = checker.write(*task(case))
        if any(checker.write(*task(case)) != first for _ in range(_REPEATS)):
            return replace(finding, notes=(_SAMPLES,))
        return finding

    space = replace(space, up_to=longest if runner.has_source else longest - 1)
    finding = find_counterexample(runner, space, test, explain)
    if longest < min(FEWEST_TOKENS, checker.model.max_length) and not finding.verdict.broken:
        return inconclusive(f"It rests on {next(iter(runner.trial.avoided)).id}, which failed.")
    return finding


@probe(generation.greedy, Writer, needs=declared_with_start("generate"))
@naming_slips(generate_mends, proof=writes_new_ids)
def greedy(trial: Trial[Writer]) -> Finding:
    checker = generation_checker(trial)
    prefixes = (
        False,
        checker.runner.accepts("prefix") and checker.model.accepts("generate", "prefix"),
    )
    space = SearchSpace(max_rows=1, prefixes=prefixes, budget_weight=1.5)
    return _writes_greedily(checker, space).unless(lambda: _avoids_repeats(checker))


def _avoids_repeats(checker: GenerationChecker) -> Finding | None:
    """Try prompts `a b c x a b c` that go on with x: a penalty or a ban on repeats forbids it."""
    runner = checker.runner
    if runner.has_source or checker.model.max_length < 8:
        return None
    case = runner.small_case(7)
    for draw in range(min(runner.rounds(case, least=0), 4)):
        prompt = checker.prompts(case.redrawn(draw))
        prompt.ids[0, 4:] = prompt.ids[0, :3]
        for _ in range(2):  # x changes what follows, but seldom twice
            if (best := checker.logits(prompt, [])[0].argmax()) in runner.trial.ordinary_ids:
                prompt.ids[0, 3] = best
        if fault := checker.fault(prompt, 0, checker.write(prompt, 1)[0], 1):
            return fault
    return None


@probe(generation.batch, Writer, needs=declared_with_start("generate"))
def solo(trial: Trial[Writer]) -> Finding:
    checker = generation_checker(trial)
    runner = checker.runner
    told = {"keep", "source_keep"} & trial.subject.extras["generate"].keys()
    sides = runner.writing_sides if told else []
    many = (runner.small_case(3, rows=24),) if runner.small else ()  # for what few prompts show
    space = SearchSpace((*sides, "none"), min_rows=2, always_try=many, budget_weight=1.5)
    return _writes_greedily(checker, space)
